"""Write one offline HTML page on a recording's rates, gaps, latency, quality, path and joints.

example:
  thadam report out -o report.html
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE.html", help="the page"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.analysis.outputs import check_output
    from thadam_ros.analysis.report import render_report
    from thadam_ros.system.disk import replace_file

    check_output(args.output)
    page = render_report(args.data_dir).encode(errors="replace")
    if args.output.exists() and not args.output.is_file():  # A pipe or a terminal.
        args.output.write_bytes(page)
    else:
        replace_file(args.output.resolve(), page)
    say(args.output.absolute().as_uri())
    return 0
