"""The options that choose what is read from a bag, shared by the commands that read one."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any


def _filters(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


class _ExtendFilters(argparse.Action):
    """Gathers the filters from every use of an option, and every comma list, in one list."""

    def __call__(
        self, parser: object, namespace: object, values: Any, option: object = None
    ) -> None:
        earlier = getattr(namespace, self.dest) or []
        added = [name for filters in values for name in filters]
        setattr(namespace, self.dest, earlier + added)


def add_definition_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that supply message definitions which a bag lacks."""
    parser.add_argument(
        "--msg-dir",
        dest="msg_dirs",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a package or workspace with definitions that the bag lacks; may be repeated",
    )
    parser.add_argument("--distro", help="the ROS distro that recorded a bag with no definitions")


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose the topics and the columns of generated datasets."""
    for name, what in (("--topics", "only these topics"), ("--exclude", "all but these topics")):
        help_text = f"{what}; + stands for one level, and a final # for the rest"
        parser.add_argument(
            name, nargs="+", type=_filters, action=_ExtendFilters, metavar="FILTER", help=help_text
        )
    add_definition_options(parser)
    parser.add_argument(
        "--with-blobs", action="store_true", help="keep image and point cloud bytes"
    )
    parser.add_argument("--joints-by-name", action="store_true", help="add columns for each joint")


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    """Add `--overwrite`."""
    parser.add_argument(
        "--overwrite", action="store_true", help="replace rows that were made before"
    )
