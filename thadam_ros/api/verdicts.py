"""The questions about whole recordings, as Python functions."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from thadam_ros.api.sources import AccessOptions, Output, SourceOptions, open_source, places_of
from thadam_ros.checks.judging import Judge
from thadam_ros.checks.rules import RulesLike, given_rules
from thadam_ros.conversion.sources import bag_config
from thadam_ros.evaluation.tables import Settings
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import Finding
from thadam_ros.model.options import (
    AnyPath,
    Paths,
    listed,
)
from thadam_ros.questions.export import Exporter, ExportQuestion
from thadam_ros.questions.inspect import summarise
from thadam_ros.questions.output import Delivery, check_output, replacing_output
from thadam_ros.questions.plot import Drawing
from thadam_ros.reports.comparison import compared, compared_signals, comparison_page, describe
from thadam_ros.reports.page import render_report
from thadam_ros.source.source import Source

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check(
    source: Paths, rules: RulesLike = None, **options: Unpack[SourceOptions]
) -> list[Finding]:
    """Find what is wrong with each recording. It is good if no finding has the severity `error`.

    `rules` is a rules file's path, or what such a file holds.

    >>> rules = {"expect": [{"topic": "/odom", "min_rate": 50}]}
    >>> [found.code for found in thadam_ros.check("bags/monday.mcap", rules)]
    ['expect.min_rate']
    """
    return judge_source(source, rules, options)[1]


def judge_source(
    source: Paths, rules: RulesLike, options: SourceOptions
) -> tuple[list[str], list[Finding]]:
    """The names of a source's recordings, and what `check` finds."""
    given = given_rules(rules)
    with open_source(source, Delivery(None), options, warns=False) as opened:
        judge = Judge(opened, given)
        return [info.name for info in judge.recordings], judge.findings()


def report(
    source: Paths, output: Output, rules: RulesLike = None, **options: Unpack[SourceOptions]
) -> None:
    """Write one offline HTML page with the findings of `check`, as `thadam report` does.

    >>> thadam_ros.report("bags", "report.html")
    """
    output = Delivery.of(output)
    assert output.path
    _check_page(output.path, rules)
    given = given_rules(rules)
    with open_source(source, output, options) as opened:
        page = render_report(opened, given)
    with replacing_output(output.path) as draft:
        draft.write_bytes(page)
    # A folder's problems were reported when it was made, and here they are the page's subject.
    output.is_incomplete = bool(opened.unfinished or (opened.problems and opened.has_bags))


def _check_page(path: Path, rules: RulesLike) -> None:
    check_output(path, inputs=[Path(rules)] if isinstance(rules, (str, os.PathLike)) else ())


def inspect(
    path: AnyPath,
    *,
    msg_dirs: Paths = (),
    distro: str | None = None,
    **access: Unpack[AccessOptions],
) -> dict[str, Any]:
    """Describe a data folder, an upload or a bag, with what `thadam inspect --json` prints.

    >>> thadam_ros.inspect("bags/monday.mcap")["bags"][0]["length"]
    20000000000
    """
    config = bag_config(msg_dirs=msg_dirs, distro=distro)
    return summarise(places_of([path], access, AccessOptions), config)


def compare(
    a: AnyPath,
    b: AnyPath,
    signals: str | Sequence[str] = (),
    *,
    rules: RulesLike = None,
    namespace: str | None = None,
    output: Output | None = None,
    **options: Unpack[SourceOptions],
) -> dict[str, Any]:
    """Say what changed between two recordings, with what `thadam compare --json` prints.

    Two names as `recording` choose one of `a` and one of `b`. An `output` is an HTML page.

    >>> change = thadam_ros.compare("bags/monday.mcap", "bags/tuesday.mcap", "/cmd_vel.linear.x")
    >>> [change["signals"][0][side]["max"] for side in "ab"]
    [0.5, 0.8]
    """
    output = Delivery.of(output)
    if output.path:
        _check_page(output.path, rules)
        if output.path.suffix.lower() != ".html":
            raise UsageError(f"{output.path} is to be a page; end it in .html, or use --json")
    given = given_rules(rules)
    question = ExportQuestion(listed(signals), settings=Settings(namespace=namespace))
    names = listed(options.get("recording") or ())
    sources = [
        (path, {**options, "recording": names[number] if len(names) == 2 else names})
        for number, path in enumerate((a, b))
    ]
    drawing = Drawing()
    with ExitStack() as cleanup:

        def opened(warns: bool) -> Iterator[Source]:
            for path, own in sources:
                yield cleanup.enter_context(
                    open_source(path, output, cast(SourceOptions, own), warns)
                )

        exporters = [Exporter(own, question) for own in opened(False)] if question.signals else []
        for exporter in exporters:
            exporter.source.tell = exporters[0].source.tell
        summaries = (
            compared_signals(exporters, drawing if output.path else None) if exporters else []
        )
        sides = [describe(own, given) for own in opened(True)]
    comparison = compared(sides[0], sides[1], summaries)
    if output.path:
        with replacing_output(output.path) as draft:
            draft.write_bytes(comparison_page(comparison, drawing))
    return comparison
