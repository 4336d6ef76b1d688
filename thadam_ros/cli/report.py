"""Write one offline HTML page with the findings of `check`, and plots that zoom together.

example:
  thadam report my_bag -o report.html

rules:
  - Message counts include those that gave no rows. Where a data folder cannot give the exact count,
    as for a part of a recording, the page says "at least".
  - Long lines are thinned to the lowest and highest point of each stretch, so spikes stay visible
    and the page stays under 15 MB. The value under the pointer is that of the nearest point kept.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli import options
from thadam_ros.cli.terminal import say
from thadam_ros.model.errors import INCOMPLETE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser, "data_dir")
    options.add_more_sources(parser)
    options.add_rules_option(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE.html", help="the page to write"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.verdicts import report
    from thadam_ros.questions.output import Delivery

    output = Delivery(args.output)
    report([args.data_dir, *args.more], output, args.rules, **options.source_options(args))
    say(args.output.absolute().as_uri())
    return INCOMPLETE if output.is_incomplete else 0
