"""Finding, by their numbers, the files that a manifest counts and an upload lacks.

A bucket may expire its oldest files, so those are missed only while some wait to be sent.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from thadam_ros.source.file_choice import Days, Files
from thadam_ros.store.footers import day_of, numbers_in, recording_in_name
from thadam_ros.store.manifest import Manifest, TableFacts


def missing_files(manifest: Manifest, files: Files, days: Days) -> Counter[str]:
    """How many that may be of these days are not among `files`, for each table that lacks some."""
    oldest_day = min((day_of(own[0]) for own in files.values()), default=Days().last)
    missing = Counter[str]()
    for name, facts in manifest.tables.items():
        for count, own in _holes(files.get(name, []), facts, oldest_day):
            if own.overlap(days):
                missing[name] += count
    return missing


def _holes(paths: Sequence[Path], facts: TableFacts, oldest_day: str) -> Iterator[tuple[int, Days]]:
    """How many of a table's files are missing at each place, and the days that they may be of."""
    expected = 0
    day = Days().first
    for path in paths:
        numbers = numbers_in(path.name)
        if numbers.start > expected and (expected or not facts.is_sent):
            yield numbers.start - expected, Days(day, day_of(path))
        expected = max(expected, numbers.stop)
        day = day_of(path)
    total = facts.checkpoint.counts.files
    may_have_expired = facts.is_sent and not expected and facts.last_day < oldest_day
    if total > expected and not may_have_expired:
        yield total - expected, Days(day, facts.last_day or Days().last)


def has_expired(manifest: Manifest, is_listed: Callable[[str], bool]) -> bool:
    """Whether a recording has lost all its files, if the tables that were listed have none."""
    gone = [
        is_listed(name) and own.is_sent for name, own in manifest.tables.items() if own.last_day
    ]
    return bool(gone) and all(gone)


def lacks_tags(manifest: Manifest, list_tag_files: Callable[[], list[Path]]) -> bool:
    """Whether a file of its tags is missing. A bag's newest one has them all."""
    needed = set(range(manifest.tag_files)[0 if manifest.is_live else -1 :])
    for path in list_tag_files() if needed else ():
        if (id := recording_in_name(path)) and id.key == manifest.recording.id.key:
            needed -= set(numbers_in(path.name))
    return bool(needed)
