"""Register a data folder's finished files in Iceberg tables, without rewriting them.

The catalog is PyIceberg's: it is set up in ~/.pyiceberg.yaml or by PYICEBERG_CATALOG__* variables.

example:
  thadam iceberg out --catalog lake --namespace robots

rules:
  - Each run adds only new files, in one commit for each table. It follows added, dropped, renamed
    and widened columns, drops the files that are gone, and registers anew those that were
    rewritten.
  - Several data folders can share a namespace if their field ids agree, as they do with one
    pipeline file. A table whose ids clash is not registered, and the exit status is 3.
  - Iceberg cannot widen an integer to a decimal, so a column that becomes u64 needs a new id.
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from thadam_ros.cli.terminal import print_table
from thadam_ros.model.errors import INCOMPLETE

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder")
    parser.add_argument("--catalog", required=True, metavar="NAME", help="a PyIceberg catalog")
    parser.add_argument(
        "--namespace",
        required=True,
        metavar="NS",
        help="the tables' namespace, which is created if it is new",
    )
    parser.add_argument("--sink", help="whose files to register, if several sinks are portable")


def run(args: argparse.Namespace) -> int:
    from thadam_ros.iceberg import register

    result = register(args.data_dir, args.catalog, args.namespace, args.sink)
    print_table(("table", "files added"), list(result.added.items()))
    for problem in result.problems:
        log.warning("%s", problem)
    return INCOMPLETE if result.problems else 0
