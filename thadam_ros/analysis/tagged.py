"""When each recording had the tags that `--tag` asks for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from pathlib import Path

import pyarrow as pa

from thadam_ros.analysis.recordings import RecordingInfo
from thadam_ros.model.batch import START
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.times import LATEST
from thadam_ros.store.tags import SCHEMA, TagChange, changes_in, read_tags, tag_files

Stretches = Sequence[tuple[int, int]]
"""Spans of log time that include both their ends, in order and apart."""


def intersection(first: Stretches, second: Stretches) -> list[tuple[int, int]]:
    """The times that are in both."""
    pairs = ((max(a[0], b[0]), min(a[1], b[1])) for a in first for b in second)
    return [(start, end) for start, end in pairs if start <= end]


def tags_table(roots: Sequence[Path]) -> pa.Table:
    """Every change of a tag in these data folders, with each recording's in order.

    A bag's tags are written anew whenever it is labelled, and an uploaded copy keeps the old too.
    """
    newest_of_bags = {}
    parts = []
    for path in (path for root in roots for path in tag_files(root)):
        rows = read_tags([path])
        if START in rows["_position"].to_pylist():
            newest_of_bags[rows["_recording"][0].as_py()] = rows
        else:
            parts.append(rows)
    return pa.concat_tables([SCHEMA.empty_table(), *newest_of_bags.values(), *parts])


def tagged_stretches(
    tags: pa.Table, recordings: Sequence[RecordingInfo], wanted: Sequence[str]
) -> dict[str, Stretches]:
    """For each recording that ever had all the wanted tags, when it did.

    Several values for one key mean any of them. Raises UsageError if no recording did.
    """
    values: dict[str, set[str]] = {}
    for text in wanted:
        key, _, value = text.partition("=")
        values.setdefault(key.strip(), set()).add(value.strip())
    # A node that is renamed keeps its tags, and the end of its recording's name.
    changes: dict[str, list[TagChange]] = {}
    for name, change in zip(tags["_recording"].to_pylist(), changes_in(tags), strict=True):
        changes.setdefault(name[-8:], []).append(change)
    found: dict[str, Stretches] = {}
    for info in recordings:
        own = changes.get(info.name[-8:], [])
        each = [_holding(info, [c for c in own if c.key == key], values[key]) for key in values]
        span = [(info.start or 0, LATEST if info.end is None else info.end)]
        if intersection(stretches := reduce(intersection, each), span):
            found[info.name] = stretches
    if not found:
        known = sorted({f"{c.key}={c.value}" for own in changes.values() for c in own if c.value})
        unknown = next((text for text in wanted if text not in known), None)
        remedy = suggest(unknown, known) if unknown else "no rows have them all at once"
        remedy = remedy if known else "this source has no tags"
        raise UsageError(f"nothing is tagged {' and '.join(wanted)}; {remedy}")
    return found


def _holding(
    info: RecordingInfo, changes: list[TagChange], values: set[str]
) -> list[tuple[int, int]]:
    """When one key had any of these values. An empty one stands for every value."""
    stretches = []
    end = TagChange("", "", LATEST, LATEST)
    # A value that has held since the first message holds whatever the clock did.
    if len({change.value for change in changes}) == 1 and changes[0].position == 0:
        changes = [changes[0]._replace(log_time=min(change.log_time for change in changes))]
    for change, following in pairwise([*changes, end]):
        if following.log_time < change.log_time or following.log_time == 0:
            raise UsageError(
                f"the clock of {info.name} went back, so log times cannot say when it had the tag "
                f"{change.key}; in `thadam sql`, join its rows to the tags by _position"
            )
        start = -LATEST if change.position == START else change.log_time
        if change.value and values & {"", change.value} and start < following.log_time:
            stretches.append((start, following.log_time - (following is not end)))
    return stretches
