"""Say what changed between two recordings: topics, rates, gaps, latencies, findings and signals.

examples:
  thadam compare monday_bag tuesday_bag
  thadam compare monday_bag tuesday_bag /odom.twist.twist.linear.x /battery.voltage -o change.html

rules:
  - To compare two recordings of one folder, name it twice and give `--recording` twice.
  - It lists each topic that is `new`, `gone` or of another `type`. Where a table's bag is not at
    hand, another type shows as other `fields`.
  - It lists a `rate` that is over 1.1 times the other, a `coverage` that is also 0.1 more, and a
    `longest_gap` that is over twice the other and 100 ms more. Coverage is the share of the time
    that a topic's messages fill at its rate.
  - It lists a `latency_median` or a `latency_p99` that is over 1.5 times the other, and 5 ms or 20
    ms more. Those are rounded up, by about 2% at most.
  - A topic's timing is compared only if it has ten messages on one side. `--json` has the measures
    in Hz and seconds.
  - An error or a warning of `check` is `new` or `gone` if only one recording has that code about
    that topic, status or field. It is `longer` if it spreads over twice the time and 1 s more.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from thadam_ros.cli import options
from thadam_ros.cli.terminal import print_json, print_table, say
from thadam_ros.model.errors import INCOMPLETE, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a bag or a data folder, as it was")
    parser.add_argument("b", metavar="B", help="another, as it is now")
    parser.add_argument(
        "signals", nargs="*", default=[], metavar="SIGNAL", help="one to summarise in both"
    )
    options.add_selection_options(parser, "give it twice for one of A and then one of B")
    options.add_rules_option(parser)
    options.add_namespace_option(parser)
    parser.add_argument(
        "--json", action="store_true", help="print JSON, with every topic's measures"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE.html",
        help="also write a page that overlays the signals",
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.verdicts import compare
    from thadam_ros.questions.output import Delivery
    from thadam_ros.reports.comparison import sections_of

    if more := options.split_sources(args.b, args.signals, fewest=0)[0][1:]:
        raise UsageError(f"{more[0]} is a third recording; compare two, or use export --summary")
    output = Delivery(args.output)
    given: dict[str, Any] = {
        key: own for key, own in vars(args).items() if key not in ("json", "output")
    }
    comparison = compare(**given, output=output)
    if args.json:
        print_json(comparison)
    else:
        for number, (title, header, rows) in enumerate(sections_of(comparison)):
            say("\n" * bool(number) + title)
            if rows:
                print_table(header, rows, indent="  ")
        if args.output:
            say(f"\n{args.output.absolute().as_uri()}")
    return INCOMPLETE if output.is_incomplete else 0
