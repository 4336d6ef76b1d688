"""Deciding which files are one recording, where no metadata.yaml says."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from thadam_ros.bags.bag import MAX_SPLITS, Bag
from thadam_ros.bags.discovery import BagFiles, find_by_name, split_number, stem_of
from thadam_ros.model.times import SECOND

_MAX_OVERLAP = SECOND
_MAX_NAMED = 10


def find_bags(path: Path, converted: Collection[Collection[str]] = ()) -> list[BagFiles]:
    """The bag that `path` is, or every bag in and under that folder.

    `converted` has the split fingerprints of recordings whose files are to stay together.
    """
    return [bag for found in find_by_name(path) for bag in _checked(found, converted)]


def _checked(bag: BagFiles, converted: Collection[Collection[str]]) -> Iterator[BagFiles]:
    if not bag.is_guessed or len(bag.files) < 2:
        yield bag
        return
    singles = [BagFiles(file.path, stem_of(file.path), (file,)) for file in bag.files]
    if not _overlap(singles):
        yield replace(bag, missing=_missing_splits(bag))
        return
    groups: dict[object, list[BagFiles]] = {}
    for single in singles:
        fingerprints = Bag(single).split_fingerprints
        owners = (i for i, known in enumerate(converted) if any(f in known for f in fingerprints))
        groups.setdefault(next(owners, single), []).append(single)
    for first, *others in groups.values():
        yield replace(bag, files=tuple(s.files[0] for s in (first, *others))) if others else first


def _overlap(singles: list[BagFiles]) -> bool:
    """Whether any two of these files have one number, or were recorded at the same time."""
    if len({split_number(single.path) for single in singles}) < len(singles):
        return True
    spans = []
    for single in singles:
        with Bag(single) as bag:
            if bag.contents.start is not None and bag.contents.end is not None:
                spans.append((bag.contents.start, bag.contents.end))
    spans.sort()
    reached = 0
    for (_, earlier_end), (start, end) in pairwise(spans):
        reached = max(reached, earlier_end)
        if min(reached, end) - start > _MAX_OVERLAP:
            return True
    return False


def _missing_splits(bag: BagFiles) -> tuple[str, ...]:
    """The names that the numbering skips. Large numbers are dates, and skip nothing."""
    numbers = {n for file in bag.files if (n := split_number(file.path)) is not None}
    if not numbers or max(numbers) >= MAX_SPLITS:
        return ()
    last = bag.files[-1].path.name
    skipped = sorted(set(range(min(numbers), max(numbers))) - numbers)
    before, _, after = last.rpartition(str(max(numbers)))
    if last.startswith(f"{max(numbers)}_"):
        before, _, after = last.partition(str(max(numbers)))
    return tuple(f"{before}{number}{after}" for number in skipped[:_MAX_NAMED])
