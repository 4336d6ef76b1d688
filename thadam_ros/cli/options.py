"""The options that several commands share, and passing them on to a question."""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import thadam_ros
from thadam_ros.model.errors import INCOMPLETE, UsageError

ACCESS_KEYS = ("endpoint", "region", "allow_http")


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


def add_access_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how a URL is reached."""
    group = parser.add_argument_group("reaching a URL")
    group.add_argument(
        "--endpoint", metavar="URL", help="the server; the default is $AWS_ENDPOINT_URL, or AWS"
    )
    group.add_argument(
        "--region", help="the bucket's region; the default is $AWS_REGION, or us-east-1"
    )
    group.add_argument(
        "--allow-http", action="store_true", help="allow an http endpoint on another machine"
    )


def add_filter_option(options: argparse._ActionsContainer, name: str, what: str) -> None:
    """Add an option that takes topic filters, to a parser or to one of its groups."""
    about = f"{what}; + stands for one level, and a final # for the rest"
    options.add_argument(
        name, nargs="+", type=_filters, action=_ExtendFilters, metavar="FILTER", help=about
    )


def add_namespace_option(parser: argparse.ArgumentParser) -> None:
    """Add `--namespace`."""
    parser.add_argument("--namespace", help="for TF, read this namespace's tf and tf_static")


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose the topics and the columns of generated datasets."""
    add_filter_option(parser, "--topics", "only these topics")
    add_filter_option(parser, "--exclude", "all but these topics")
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


def add_source_options(
    parser: argparse.ArgumentParser, dest: str = "source", is_several: bool = False
) -> None:
    """Add SOURCE, and the options that select from it."""
    about = "a bag, a data folder, a folder of those, or the URL of an upload"
    parser.add_argument(dest, metavar="SOURCE", help=about + "; more may follow it" * is_several)
    add_selection_options(parser, "may be repeated")


def add_more_sources(parser: argparse.ArgumentParser) -> None:
    """Let any number of sources follow the first, where nothing else does."""
    parser.add_argument("more", nargs="*", default=[], metavar="SOURCE", help="more of those")


def split_sources(first: str, rest: Sequence[str], fewest: int = 1) -> tuple[list[str], list[str]]:
    """The sources that the arguments begin with, and the others, of which there are the `fewest`.

    A topic or a table may have the name of a folder, so not every path that exists is a source.
    """
    from thadam_ros.model.options import is_url
    from thadam_ros.source.folders import holds_recordings

    def is_source(text: str) -> bool:
        path = Path(text)
        is_there = os.path.exists(text) and text.rfind("/") != 0
        is_local = is_there and ("/" in text or path.is_file() or holds_recordings(path))
        return is_local or is_url(text)

    if fewest and is_source(rest[-1]) and Path(rest[-1]).parent == Path(first).parent != Path():
        raise UsageError(f"{rest[-1]} is a source too; say what is wanted after the last one")
    candidates = enumerate(rest[: len(rest) - fewest])
    places = [
        n for n, text in candidates if is_source(text) or text.endswith((".mcap", ".db3", ".bag"))
    ]
    count = places[-1] + 1 if places else 0
    return [first, *rest[:count]], list(rest[count:])


def add_selection_options(parser: argparse.ArgumentParser, repeating: str) -> None:
    """Add the options that select from a source."""
    group = parser.add_argument_group("selecting from the source")
    group.add_argument(
        "--recording",
        action="append",
        help=f"only this recording: its name, the first words of that, or its bag; {repeating}",
    )
    group.add_argument(
        "--run",
        type=int,
        action="append",
        metavar="N",
        help="only this run of a recording whose time starts again, from 1; may be repeated",
    )
    add_time_options(group)
    group.add_argument(
        "--last", metavar="DURATION", help="only this much of the end of each recording"
    )
    group.add_argument(
        "--tag",
        action="append",
        metavar="KEY=VALUE",
        help="only what was recorded under this tag; may be repeated",
    )
    add_definition_options(parser)
    add_access_options(parser)


def add_output_options(parser: argparse.ArgumentParser, more: str = "") -> None:
    """Add `-o` and `--raw-text`."""
    formats = f"a .csv, .parquet or .jsonl file{more}"
    otherwise = "without it, a terminal gets a table and a pipe gets CSV"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"{formats}; {otherwise}")
    parser.add_argument(
        "--raw-text",
        action="store_true",
        help="in CSV, leave as it is text that a spreadsheet or a terminal would run",
    )


def add_rules_option(parser: argparse.ArgumentParser) -> None:
    """Add `--rules`."""
    about = "also judge by the expect and ignore lists of this file, which may be a pipeline file"
    parser.add_argument("--rules", type=Path, metavar="FILE", help=about)


def add_join_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how series are matched in time."""
    parser.add_argument(
        "--clock",
        choices=("header", "publish", "log", "event", "sim"),
        help="which time to match on; the default is event time for topics that are on one clock, "
        "and else log time",
    )
    parser.add_argument(
        "--method",
        choices=("previous", "nearest", "linear"),
        default="previous",
        help="which sample a row gets; the default is previous",
    )
    parser.add_argument(
        "--tolerance",
        metavar="DURATION",
        help="a sample further from a row than this gives nulls, and `none` sets no limit; "
        "by default, a steady topic's samples hold until a gap begins",
    )
    parser.add_argument("--rate", type=float, metavar="HZ", help="make rows at this fixed rate")
    parser.add_argument(
        "--drop-bad", action="store_true", help="leave out samples whose quality is bad"
    )


def source_options(args: argparse.Namespace) -> Any:
    """What the command line selects from its source, as the functions' keywords."""
    from thadam_ros.api.sources import SourceOptions

    return {name: getattr(args, name) for name in SourceOptions.__annotations__}


def ask(question: str, args: argparse.Namespace, unused: Collection[str] = ()) -> int:
    """Call the package's function of this name, show its answer, and return the exit status."""
    from thadam_ros.cli.answers import Printer

    output = Printer(args.output, args.raw_text)
    given = {key: own for key, own in vars(args).items() if key not in ("raw_text", *unused)}
    getattr(thadam_ros, question)(**given | {"output": output})
    return INCOMPLETE if output.is_incomplete else 0
