"""Tab completion of commands, options and a source's topics, through argcomplete."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from thadam_ros.model.errors import ThadamError

_TOPIC_ARGUMENTS = ("signals", "condition", "topic", "topics", "exclude", "on", "others")
_SOURCE_ARGUMENTS = ("source", "data_dir", "a", "bags")


def add_commands(
    parser: argparse.ArgumentParser,
    commands: Mapping[str, str],
    add_arguments: Callable[[str, argparse.ArgumentParser], None],
) -> None:
    """Give a parser all the commands, as argcomplete must see them."""
    verbs = parser.add_subparsers()
    for name, summary in commands.items():
        add_arguments(name, verb := verbs.add_parser(name, help=summary))
        for action in (own for own in verb._actions if own.dest in _TOPIC_ARGUMENTS):
            action.completer = _topics  # type: ignore[attr-defined]


def _topics(
    prefix: str, parsed_args: argparse.Namespace, action: argparse.Action, **_: Any
) -> list[str]:
    """A signal may have a name before it, and more sources may come before the first."""
    from argcomplete.completers import FilesCompleter

    from thadam_ros.model.options import listed

    given: Any = next(
        filter(None, (getattr(parsed_args, name, None) for name in _SOURCE_ARGUMENTS)), []
    )
    is_signal = action.dest in ("signals", "condition")
    name = prefix[: prefix.find("=") + 1]
    found = [topic for path in listed(given) for topic in _topics_at(Path(path))]
    topics = [f"{name}{topic}" for topic in sorted(set(found))]
    may_be_a_source = is_signal and prefix and not prefix.startswith("/")
    return topics + (FilesCompleter()(prefix) if may_be_a_source else [])


def _topics_at(path: Path) -> list[str]:
    """Those of its data folders, and of its first bag."""
    from thadam_ros.bags.bag import Bag
    from thadam_ros.source.folders import bags_under, look_under

    logging.disable()
    topics = []
    with suppress(ThadamError, OSError):
        folders, has_bags = look_under(path)
        topics += [t for folder in folders for table in folder.tables() for t in table.first_topics]
        for files in bags_under(path)[:1] if has_bags else ():
            with Bag(files) as bag:
                topics += [channel.topic for channel in bag.contents.counts]
    return [topic for topic in topics if topic.isprintable()]
