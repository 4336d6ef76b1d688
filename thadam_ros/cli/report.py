"""Write one offline HTML page with the findings of `check`, and plots that zoom together.

example:
  thadam report my_bag -o report.html
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli import reading
from thadam_ros.cli.terminal import say
from thadam_ros.model.errors import INCOMPLETE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_source_options(parser, "data_dir")
    reading.add_rules_option(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE.html", help="the page to write"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.questions import given_rules
    from thadam_ros.questions.output import check_output, write_output
    from thadam_ros.report.page import render_report

    check_output(args.output, inputs=[args.rules])
    rules = given_rules(args.rules)
    with reading.source_of(args, args.data_dir) as source:
        page = render_report(source, rules).encode(errors="replace")
    write_output(args.output, page)
    say(args.output.absolute().as_uri())
    # A folder's problems were reported when it was made, and here they are the page's subject.
    return INCOMPLETE if source.unfinished or (source.problems and source.is_bags) else 0
