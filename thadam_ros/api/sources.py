"""Opening the source of a question, with the keywords that every question takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from thadam_ros.conversion.sources import bag_config
from thadam_ros.model.errors import IncompleteError, UsageError, Warnings, suggest
from thadam_ros.model.options import (
    AnyPath,
    DurationLike,
    MomentLike,
    Paths,
    listed,
)
from thadam_ros.questions.output import Delivery
from thadam_ros.source.selection import Selection, TagsLike
from thadam_ros.source.source import Source

Output = AnyPath | Delivery
"""A file's path. A command gives a `Delivery` of its own."""


class SourceOptions(TypedDict, total=False):
    """The keywords that choose what is read from a source, as the commands' options do.

    A source is a bag, a data folder, a folder of those, or a list of any. What cannot be read of it
    is logged as a warning. A function with an `output` writes that file a little at a time and
    returns None, and otherwise it returns a table.

    A duration can be text such as `"100ms"`, a number of seconds or a `timedelta`. As `start` or
    `end`, such text and a `timedelta` are offsets into each recording, while a `datetime` or a
    number is a log time. A `tolerance` or a `max_gap` of `"none"` lifts that limit.
    """

    recording: str | Sequence[str] | None
    start: MomentLike | None
    end: MomentLike | None
    last: DurationLike | None
    tag: TagsLike
    run: int | Sequence[int] | None
    msg_dirs: Paths
    distro: str | None


class MatchOptions(SourceOptions, total=False):
    """With those, the keywords that say how series are matched in time."""

    rate: float | None
    clock: str | None
    method: str
    tolerance: DurationLike | None
    drop_bad: bool
    raw_text: bool


@contextmanager
def open_source(
    given: Paths, output: Delivery, options: SourceOptions, warns: bool = True
) -> Iterator[Source]:
    """A source, whose problems are logged once the question is answered."""
    known = SourceOptions.__annotations__
    for name in options.keys() - known.keys():
        raise TypeError(f"there is no keyword {name!r}; {suggest(name, known)}")
    selection = Selection.of(
        options.get("recording"),
        options.get("start"),
        options.get("end"),
        options.get("last"),
        options.get("tag"),
        options.get("run"),
    )
    definitions = bag_config(msg_dirs=options.get("msg_dirs", ()), distro=options.get("distro"))
    # Beside the output, because the default temporary folder is often held in memory.
    beside = output.path and output.path.resolve().parent
    if not (paths := list(map(Path, listed(given)))):
        raise UsageError("name at least one bag or data folder")
    is_usable = (
        beside
        and beside.is_dir()
        and not any(beside.is_relative_to(own.resolve()) for own in paths)
    )
    with Source(paths, selection, definitions, beside if is_usable else None) as source:
        try:
            yield source
        except UsageError as error:
            # What is asked for may be among what is missing.
            if source.unfinished:
                raise IncompleteError(str(error), *source.unfinished) from error
            raise
    output.is_incomplete |= bool(source.problems)
    warn = Warnings(None if warns else lambda _: None)
    for problem in source.problems:
        warn(problem)
