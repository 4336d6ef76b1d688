"""Write one offline HTML page on a recording's rates, gaps, latency, quality, path and joints.

example:
  thadam report out -o report.html
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli import reading
from thadam_ros.cli.terminal import say
from thadam_ros.model.errors import INCOMPLETE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_source_options(parser, "data_dir")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE.html", help="the page"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.analysis.outputs import check_output
    from thadam_ros.analysis.report import render_report
    from thadam_ros.system.disk import replace_file

    check_output(args.output)
    with reading.source_of(args, args.data_dir) as source:
        page = render_report(source).encode(errors="replace")
    if args.output.exists() and not args.output.is_file():  # A pipe or a terminal.
        args.output.write_bytes(page)
    else:
        replace_file(args.output.resolve(), page)
    say(args.output.absolute().as_uri())
    # A folder's problems were reported when it was made, and here they are the page's subject.
    return INCOMPLETE if source.problems and source.root != source.path else 0
