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
    group = parser.add_argument_group("bags with no message definitions")
    group.add_argument(
        "--msg-dir",
        dest="msg_dirs",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a package or workspace with definitions that the bag lacks; may be repeated",
    )
    group.add_argument("--distro", help="the ROS distro that recorded the bag, such as humble")


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose the topics and the columns of generated datasets."""
    for name, what in (("--topics", "only these topics"), ("--exclude", "all but these topics")):
        help_text = f"{what}; + stands for one level, and a final # for the rest"
        parser.add_argument(
            name, nargs="+", type=_filters, action=_ExtendFilters, metavar="FILTER", help=help_text
        )
    add_definition_options(parser)
    parser.add_argument(
        "--with-blobs", action="store_true", help="keep the bytes of images and point clouds"
    )
    parser.add_argument(
        "--joints-by-name",
        action="store_true",
        help="add a column for each joint, such as position.elbow",
    )


def add_time_options(options: argparse._ActionsContainer) -> None:
    """Add `--start` and `--end`, to a parser or to one of its groups."""
    forms = "an offset such as 10s, or a log time such as 2026-06-01T09:00:00Z"
    options.add_argument("--start", metavar="TIME", help=f"where to begin: {forms}")
    options.add_argument("--end", metavar="TIME", help="where to end, in the same forms")


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    """Add `--overwrite`."""
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the rows that an earlier run made"
    )


def add_strict_option(parser: argparse.ArgumentParser) -> None:
    """Add `--strict`, for the commands that make tables."""
    parser.add_argument(
        "--strict", action="store_true", help="exit with 3 if any message is rejected"
    )
