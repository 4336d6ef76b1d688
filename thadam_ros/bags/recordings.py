"""Which files make up one recording, where their names alone cannot say."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from thadam_ros.bags.bag import MAX_SPLITS, Bag
from thadam_ros.bags.discovery import (
    ROS1_TIME,
    BagFiles,
    bags_in,
    find_by_name,
    identify,
    split_number,
    stem_of,
)
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import SECOND

_MAX_OVERLAP = SECOND
_MAX_NAMED = 10


def find_bags(path: Path, converted: Collection[Collection[str]] = ()) -> list[BagFiles]:
    """The bag that `path` is, or every bag in and under that folder.

    `converted` has the split fingerprints of recordings whose files are to stay together.
    """
    return [bag for found in find_by_name(path) for bag in _checked(found, converted)]


def find_all_bags(paths: Sequence[Path], converted: Collection[Collection[str]]) -> list[BagFiles]:
    """Those of each path. A ROS 1 bag has no folder to name it by, so its splits stand for it."""
    joined = {bag.path: bag for bag in bags_of_splits(paths, "ros1")}
    later = {own.path for bag in joined.values() for own in bag.files[1:]}
    found = (bag for path in paths for bag in find_bags(path, converted))
    return [joined.get(bag.path, bag) for bag in found if bag.path not in later]


def bags_of_splits(paths: Sequence[Path], storage: str | None = None) -> list[BagFiles]:
    """The bags of which every split is given by itself, as a shell's `my_bag/*.mcap` does."""
    numbered = (
        identify(Path(os.path.abspath(own))) for own in paths if split_number(own) is not None
    )
    given = {own.path for own in numbered if own and storage in (None, own.storage)}
    parents = [
        parent for parent, count in Counter(own.parent for own in given).items() if count > 1
    ]
    beside = (bag for parent in parents for bag in _bags_beside(parent))
    return [bag for bag in beside if bag.files[1:] and given >= {own.path for own in bag.files}]


def _bags_beside(folder: Path) -> Iterator[BagFiles]:
    return (bag for found in bags_in(folder) for bag in _checked(found, ()))


def bag_still_at(path: Path | None, epoch: str) -> Bag | None:
    """The bag that had this epoch, if it is at its path and has not changed."""
    with suppress(ThadamError, OSError):
        for files in _bags_from(path) if path else ():
            with Bag(files) as bag:
                if bag.id.epoch.hex() == epoch:
                    return bag
    return None


def _bags_from(path: Path) -> Iterator[BagFiles]:
    """Those that may have `path` as their own: the bags at it, and one whose first split it is."""
    yield from find_bags(path)
    if path.is_file() and split_number(path) is not None:
        yield from (bag for bag in _bags_beside(path.parent) if bag.path == path and bag.files[1:])


def _checked(bag: BagFiles, converted: Collection[Collection[str]]) -> Iterator[BagFiles]:
    if not bag.is_guessed or len(bag.files) < 2:
        yield bag
        return
    singles = [BagFiles(file.path, stem_of(file.path), (file,)) for file in bag.files]
    if bag.files[0].storage == "ros1":
        yield from _ros1_recordings(singles)
        return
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


def _ros1_recordings(singles: list[BagFiles]) -> Iterator[BagFiles]:
    """No file lists the splits of a ROS 1 bag, and people number their runs just like splits."""
    runs = [singles[:1]]
    for earlier, single in pairwise(singles):
        if not _goes_on(earlier, single):
            runs.append([])
        runs[-1].append(single)
    for first, *others in runs:
        files = tuple(own.files[0] for own in (first, *others))
        joined = BagFiles(first.path, first.title.rpartition("_")[0], files, is_guessed=True)
        yield replace(joined, missing=_missing_splits(joined)) if others else first


def _goes_on(earlier: BagFiles, later: BagFiles) -> bool:
    """Whether a file begins when a later split of another would, to go by their numbers."""
    first = split_number(earlier.path)
    second = split_number(later.path)
    if first is None or second is None or first >= second:
        return False
    with Bag(earlier) as one, Bag(later) as other:
        start, end = one.contents.start, one.contents.end
        if start is None or end is None or other.contents.start is None:
            return second == first + 1
        pause = max(3 * (end - start) // one.contents.counts.total(), SECOND)
        longest = (second - first - 1) * (end - start) * 3 // 2 + pause
        return -_MAX_OVERLAP <= other.contents.start - end <= longest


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
    before = re.sub(ROS1_TIME, "*", before)  # Each split has its own.
    return tuple(f"{before}{number}{after}" for number in skipped[:_MAX_NAMED])
