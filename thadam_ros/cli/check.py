"""Say whether a recording is good. The exit status is 4 if it has an error, and else 0.

examples:
  thadam check my_bag
  thadam check good_bag --init > rules.yaml
  thadam check bags/ --rules rules.yaml --junit results.xml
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
