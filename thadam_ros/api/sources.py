"""Opening the source of a question, with the keywords that every question takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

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
from thadam_ros.source.places import Places
from thadam_ros.source.selection import Selection, TagsLike
from thadam_ros.source.source import Source

Output = AnyPath | Delivery
"""A file's path. A command gives a `Delivery` of its own."""


class AccessOptions(TypedDict, total=False):
    """How a URL is reached. The keys are those of the AWS library."""

    endpoint: str | None
    region: str | None
    allow_http: bool | None


class SourceOptions(AccessOptions, total=False):
    """The keywords that choose what is read from a source, as the commands' options do.

    A source is a bag, a data folder, a folder of those, the URL of an upload, or a list of any.
    What cannot be read of it is logged as a warning. A function with an `output` writes that file a
    little at a time and returns None, and otherwise it returns a table.

    `endpoint`, `region` and `allow_http` say how a URL is reached, as they do for `thadam upload`.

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


def places_of(given: Paths, options: Mapping[str, Any], form: type) -> Places:
    """Those of a source, whose `options` must be keywords of this form."""
    for name in options.keys() - form.__annotations__.keys():
        raise TypeError(f"there is no keyword {name!r}; {suggest(name, form.__annotations__)}")
    if not (named := listed(given)):
        raise UsageError("name at least one bag or data folder")
    return Places(named, {name: options.get(name) for name in AccessOptions.__annotations__})


@contextmanager
def open_source(
    given: Paths, output: Delivery, options: SourceOptions, warns: bool = True
) -> Iterator[Source]:
    """A source, whose problems are logged once the question is answered."""
    places = places_of(given, options, SourceOptions)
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
    is_usable = (
        beside
        and beside.is_dir()
        and not any(beside.is_relative_to(own.resolve()) for own in places.paths)
    )
    with Source(places, selection, definitions, beside if is_usable else None) as source:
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
