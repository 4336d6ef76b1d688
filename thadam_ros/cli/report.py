"""Write one offline HTML page with the findings of `check`, and plots that zoom together.

example:
  thadam report my_bag -o report.html
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli import options
from thadam_ros.cli.terminal import say
from thadam_ros.model.errors import INCOMPLETE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser, "data_dir")
    options.add_rules_option(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE.html", help="the page to write"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.questions import open_source
    from thadam_ros.checks.rules import given_rules
    from thadam_ros.questions.output import Delivery, check_output, replacing_output
    from thadam_ros.report.page import render_report

    check_output(args.output, inputs=[args.rules])
    rules = given_rules(args.rules)
    with open_source(args.data_dir, Delivery(args.output), options.source_options(args)) as source:
        page = render_report(source, rules)
    with replacing_output(args.output) as draft:
        draft.write_bytes(page)
    say(args.output.absolute().as_uri())
    # A folder's problems were reported when it was made, and here they are the page's subject.
    return INCOMPLETE if source.unfinished or (source.problems and source.has_bags) else 0
