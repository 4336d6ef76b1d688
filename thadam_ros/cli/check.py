"""Say whether a recording is good. The exit status is 4 if it has an error, and else 0.

examples:
  thadam check my_bag
  thadam check good_bag --init > rules.yaml
  thadam check bags/ --rules rules.yaml --junit results.xml

rules:
  - Repeats of one fault on one topic are merged into one finding, which starts at the first.
  - `--json` prints `passed` and `findings`. Each finding has `code`, `severity`, `recording`,
    `topic` and `message`, and its `start` and `end` as log times in nanoseconds.
  - A topic is steady if 90% of its first 50 intervals are within 30% of their median. One that
    arrives unevenly is steady if that holds for its messages in groups of ten, or for its stamps.
    That takes 16 messages, or 51 if they have no stamps or are diagnostics. A camera, a scanner, an
    IMU or a GPS is also steady if it keeps to a beat and misses some of it.
  - Each run and each node run is judged by itself, in the order of its log times, without its
    pauses and without time whose files have been deleted. Timing is not judged in its first and
    last moments, whose length the key `grace` sets.
  - In a simulation, a topic is judged on log time if its rate is steadier there, or if it does
    equally well on both clocks and has wall-clock stamps. So is a rule on /clock itself. A sensor
    that skips ticks evenly, as one of 40 Hz does on ticks of 50 Hz, misses nothing.
  - A /clock that stops before the end is an `early_end`. It is a warning, since a pause looks the
    same as a crash, unless simulated stamps go on without it. With no /clock, the same warning is
    given when every simulated topic stops at once, unless an error is logged then or a sensor with
    wall-clock stamps goes on.
  - A rule that cannot be measured fails: a rate on a table whose steps drop rows, `max_latency` if
    over 1% of the messages have no stamp, `tf` if its frames are ever in separate trees or its
    edges have no stamps in common, and `never` if its condition is never known or one of its topics
    has no messages. Only a log, a command or the like may be listed and empty.
  - If the recording that `--init` is given has errors or late starts, the draft ignores them.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from thadam_ros.cli import options
from thadam_ros.cli.terminal import print_json, say
from thadam_ros.model.errors import FAILED, UsageError

if TYPE_CHECKING:
    from thadam_ros.model.findings import Finding

_NOTE_WORDS = {
    "late_start": ("starts late", "start late"),
    "topic_empty": ("has no messages", "have no messages"),
    "copy_skipped": ("is skipped as a copy", "are skipped as copies"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    options.add_more_sources(parser)
    options.add_rules_option(parser)
    parser.add_argument(
        "--strict", action="store_true", help="fail on warnings too, though not on notes"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--junit",
        type=Path,
        metavar="FILE",
        help="also write the findings as a JUnit file, for a CI job",
    )
    parser.add_argument(
        "--init", action="store_true", help="print rules that this source passes with a margin"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.sources import open_source
    from thadam_ros.api.verdicts import judge_source
    from thadam_ros.checks.junit import fails, junit_file
    from thadam_ros.checks.rules import initial_rules
    from thadam_ros.questions.output import Delivery, check_output, replacing_output

    sources = [args.source, *args.more]
    selected = options.source_options(args)
    if args.init and (args.rules or args.json or args.junit or args.strict):
        raise UsageError("--init only prints rules; check with them in a second command")
    if args.init:
        with open_source(sources, Delivery(None), selected, warns=False) as source:
            say(initial_rules(source).removesuffix("\n"))
        return 0
    if args.junit:
        check_output(args.junit, inputs=[args.rules])
    names, findings = judge_source(sources, args.rules, selected)
    passed = not any(fails(found, args.strict) for found in findings)
    if args.junit:
        with replacing_output(args.junit) as draft:
            draft.write_bytes(junit_file(names, findings, args.strict))
    if args.json:
        plain = [found.plain() for found in findings]
        print_json({"passed": passed, "findings": plain})
    else:
        _show(findings, len(names), passed)
    return 0 if passed else FAILED


def _show(findings: Sequence[Finding], recordings: int, passed: bool) -> None:
    from thadam_ros.model.findings import counted, tally

    for recording, group in groupby(findings, lambda found: found.recording):
        own = list(group)
        if recording and recordings > 1:
            say(recording)
        for found in (found for found in own if found.severity != "note"):
            say(f"{found.severity}: {found.message} [{found.code}]".replace("\n", "\\n"))
        if notes := [found for found in own if found.severity == "note"]:
            say(f"note: {_folded(notes)}".replace("\n", "\\n"))
        say()
    errors, warnings, _ = tally(findings)
    counts = f"{counted(errors, 'error')} and {counted(warnings, 'warning')}"
    say(f"{'passed' if passed else 'FAILED'}: {counts} in {counted(recordings, 'recording')}")


def _folded(notes: Sequence[Finding]) -> str:
    """One line for them all. `--json` and the report have each."""
    from thadam_ros.model.findings import counted, some_of

    parts = []
    for code, (one, many) in _NOTE_WORDS.items():
        own = [found for found in notes if found.code == code]
        topics = list(dict.fromkeys(found.topic for found in own if found.topic))
        if own:
            subject = some_of(topics) or counted(len(own), "bag")
            parts.append(f"{subject} {one if len(topics or own) == 1 else many} [{code}]")
    return "; ".join(parts)
