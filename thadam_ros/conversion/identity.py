"""Telling whether two bags are one recording: a grown, cut, reindexed or recompressed copy.

A bag is known again by its first and its last messages, however it has been stored since.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import xxhash

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles, wal_format
from thadam_ros.bags.recordings import bag_still_at
from thadam_ros.bags.split import BagContents, Needs
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.errors import Problem, Warnings, unread
from thadam_ros.model.times import EARLIEST, SECOND, YEAR_2000
from thadam_ros.store.footers import EPOCH_DIGITS
from thadam_ros.store.records import RecordingEntry

log = logging.getLogger(__name__)

_INDEXED_HASHES = 4
_SNAPSHOT_PREFIX = "snapshot_"
_MESSAGES = 256
_COMPARED = 192
"""Reindexing may reorder messages a little, so the last few of the first hashes need not match."""
_MAX_BYTES = 16 * 2**20
_BATCH_BYTES = 2**20
_HASH_DIGITS = 16
NEARBY = SECOND

LastHashes = Mapping[str, tuple[int, str]]
"""The log time and the hash of some topics' last messages."""


@dataclass(eq=False)
class BagIdentity:
    """What a bag is known by. Finding that out reads only the start of each split."""

    files: BagFiles
    entry: RecordingEntry
    problems: list[Problem]
    filled_splits: frozenset[str] = frozenset()
    """The fingerprints of the splits that have messages."""
    is_damaged: bool = False

    @classmethod
    def of(cls, bag: Bag, known: Mapping[str, RecordingEntry], is_compared: bool) -> BagIdentity:
        """A bag's identity. Nothing is read if it is among the `known`, or never `is_compared`."""
        files = bag.files
        splits = tuple(bag.split_fingerprints)
        entry = RecordingEntry(bag.id.epoch.hex(), bag.id.title, files.path, splits)
        identity = cls(files, entry, list(bag.problems))
        if entry.epoch in known and known[entry.epoch].first_hashes:
            stored = known[entry.epoch]
            identity.entry = replace(
                entry, first_hashes=stored.first_hashes, last_hashes=stored.last_hashes
            )
            return identity
        for file in files.files if is_compared else ():
            with Bag(BagFiles(file.path, "", (file,))) as split:
                if hashes := read_first_hashes(split):
                    first_hashes = (*identity.entry.first_hashes, hashes)
                    identity.entry = replace(entry, first_hashes=first_hashes)
                    # With a journal, the database itself may be any other empty one's twin.
                    identity.filled_splits |= {split.split_fingerprints[-1]}
                identity.is_damaged |= bool(split.problems)
        return identity

    @cached_property
    def contents(self) -> BagContents:
        """Its channels and its span, which may take a pass over it."""
        with Bag(self.files) as bag:
            return bag.contents

    @property
    def is_snapshot(self) -> bool:
        """Whether the node made it. Snapshots overlap by design, and each is worth keeping."""
        folder = self.files.files[0].path.parent
        names = (folder.name, folder.parent.name)
        is_named_so = any(name.startswith(_SNAPSHOT_PREFIX) for name in names)
        return is_named_so and wal_format(self.files.files[0].path) is not None

    @cached_property
    def last_hashes(self) -> LastHashes:
        """The last message of each topic in its last second. That is quick to read."""
        with Bag(self.files) as bag:
            return read_last_hashes(bag, (self.contents.end or 0) - NEARBY)

    @cached_property
    def all_last_hashes(self) -> LastHashes:
        """The last message of each topic, which takes a pass over it."""
        with Bag(self.files) as bag:
            return read_last_hashes(bag)

    def lacks(self, last_hashes: LastHashes) -> set[Lack]:
        """The ways in which it lacks the messages that another bag ends with."""
        with Bag(self.files) as bag:
            lacks = look_up(last_hashes, bag)
            return lacks - {Lack.MISSING} | {Lack.UNCOVERED} if bag.problems and lacks else lacks

    def differs_from(self, other: BagIdentity) -> bool:
        """Whether two bags that begin alike disagree where the shorter ends, or on the way."""
        shorter, longer = sorted(
            (self, other), key=lambda bag: (bag.contents.end or 0, bag.contents.counts.total())
        )
        return bool(
            longer.lacks(shorter.last_hashes) - {Lack.UNCOVERED}
            or longer.lacks(shorter.all_last_hashes) - {Lack.UNCOVERED}
            or shorter.differs_within(longer)
        )

    def differs_within(self, longer: BagIdentity) -> bool:
        """Whether a topic has other messages at the very same times, as a simulator's may."""
        start = max(self.contents.start or 0, longer.contents.start or 0)
        window = Needs(start=start, end=(self.contents.end or 0) - NEARBY)
        mine, theirs = (read_sums(own.files, window) for own in (self, longer))
        pairs = ((mine[topic], theirs[topic]) for topic in mine.keys() & theirs.keys())
        return any(a.times == b.times and a.hashes != b.hashes for a, b in pairs)

    def differs_from_converted(self, other: RecordingEntry) -> bool:
        """`differs_from` a recording in the catalog, whose bag may be gone."""
        if bag := bag_still_at(other.path, other.epoch):
            return self.differs_from(BagIdentity(bag.files, other, []))
        is_longer = (self.contents.end or 0) > (other.end or 0)
        telling = {Lack.DIFFERENT, Lack.MISSING} if is_longer else {Lack.DIFFERENT}
        return bool(self.lacks(other.last_hashes) & telling)

    def overlaps(self, other: RecordingEntry) -> bool:
        """Whether its span meets that of another recording."""
        start = self.contents.start
        end = self.contents.end
        if start is None or end is None or other.start is None or other.end is None:
            return False
        return start <= other.end and other.start <= end

    def shares_messages(self, other: RecordingEntry) -> bool:
        """Whether `other` holds some of the same messages, as two runs of a simulator may too."""
        own = self.entry
        if own.epoch[:EPOCH_DIGITS] == other.epoch[:EPOCH_DIGITS]:
            return True
        if any(
            begin_alike(mine, theirs) for mine in own.first_hashes for theirs in other.first_hashes
        ):
            return True
        if other.first_hashes:
            # Damage at the start hides the first messages, but leaves the summary.
            is_in_place = self.is_damaged and own.path == other.path
            return is_in_place and (self.contents.start, self.contents.end) == (
                other.start,
                other.end,
            )
        if not self.filled_splits.isdisjoint(other.splits):
            return True
        if own.path == other.path:
            return self.overlaps(other)
        return own.title == other.title and self.contents.start == other.start


class RecordingIndex:
    """Finds the recordings that a bag shares messages with, without trying each one."""

    def __init__(self, entries: Iterable[RecordingEntry] = ()) -> None:
        self._by_key: dict[object, list[RecordingEntry]] = defaultdict(list)
        for entry in entries:
            self.add(entry)

    def add(self, entry: RecordingEntry) -> None:
        """Know of one more recording."""
        for key in _keys(entry, _INDEXED_HASHES):
            self._by_key[key].append(entry)

    def sharing_with(self, bag: BagIdentity) -> list[RecordingEntry]:
        """The other recordings that have some of this bag's messages."""
        keys = _keys(bag.entry, None)
        candidates = {entry.epoch: entry for key in keys for entry in self._by_key.get(key, ())}
        candidates.pop(bag.entry.epoch, None)
        return [entry for entry in candidates.values() if bag.shares_messages(entry)]


def _keys(entry: RecordingEntry, count: int | None) -> list[object]:
    firsts = [first for hashes in entry.first_hashes for first in hashes_of(hashes)[:count]]
    return [entry.epoch[:EPOCH_DIGITS], entry.path, entry.title, *entry.splits, *firsts]


class Distinct(NamedTuple):
    """Some bags, less their copies."""

    kept: list[BagIdentity]
    problems: list[Problem]
    originals: dict[BagFiles, BagFiles]
    """For each bag that is left out, the one that it shares messages with."""


def without_copies(bags: Iterable[BagIdentity], known: Mapping[str, RecordingEntry]) -> Distinct:
    """One bag for each recording, the fullest; and a problem for each that had more to give."""
    originals = {}
    kept: dict[str, BagIdentity] = {}
    index = RecordingIndex()
    problems = []

    def merit(bag: BagIdentity) -> tuple[int, bool, bool]:
        return bag.contents.counts.total(), not bag.is_damaged, bag.entry.epoch in known

    for bag in bags:
        if twin := kept.get(bag.entry.epoch):
            if twin.files.path != bag.files.path:
                _warn_of_copy(bag, twin)
                originals[bag.files] = twin.files
            continue
        rivals = [kept[entry.epoch] for entry in index.sharing_with(bag) if entry.epoch in kept]
        rivals = [rival for rival in rivals if not bag.differs_from(rival)]
        if bag.is_snapshot:
            rivals = [rival for rival in rivals if not rival.is_snapshot]
        best = max([*rivals, bag], key=merit) if rivals else bag
        for loser in rivals if best is bag else [bag]:
            kept.pop(loser.entry.epoch, None)
            originals[loser.files] = best.files
            if _contains(best, loser):
                _warn_of_copy(loser, best)
            else:
                message = (
                    f"{loser.files.path} is not converted, as it shares messages with "
                    f"{best.files.path}; it has others too, so convert it into another folder"
                )
                problems.append(unread(None, message))
        if best is bag:
            kept[bag.entry.epoch] = bag
            index.add(bag.entry)
    return Distinct(list(kept.values()), problems, originals)


def _contains(whole: BagIdentity, part: BagIdentity) -> bool:
    """Whether `part`, which shares messages with `whole`, has none of its own."""
    if set(part.entry.splits) <= set(whole.entry.splits):
        return True
    both = BagContents(start=whole.contents.start, end=whole.contents.end)
    both.add(BagContents(start=part.contents.start, end=part.contents.end))
    if (both.start, both.end) != (whole.contents.start, whole.contents.end):
        return False
    return not whole.lacks(part.all_last_hashes)


def _warn_of_copy(copy: BagIdentity, original: BagIdentity) -> None:
    log.warning(
        "%s is the same recording as %s, and is read once", copy.files.path, original.files.path
    )


def warn_of_shared_ends(new: Iterable[RecordingEntry], known: Iterable[RecordingEntry]) -> None:
    """Name recordings that begin or end in the same nanosecond, as a trimmed copy does."""
    first_with: dict[tuple[bool, int | None], RecordingEntry] = {}
    for entry in known:
        first_with |= {(False, entry.start): entry, (True, entry.end): entry}
    warn = Warnings()
    for entry in new:
        for end in ((False, entry.start), (True, entry.end)):
            other = first_with.setdefault(end, entry)
            is_wall_clock = end[1] is not None and end[1] >= YEAR_2000
            if is_wall_clock and other.epoch != entry.epoch:
                warn(
                    f"{entry.path} begins or ends just as {other.path or other.title} does; "
                    "if it is a partial copy, its messages are stored twice"
                )


def warn_of_overlap(snapshot: BagIdentity, others: Iterable[RecordingEntry]) -> None:
    """Name the recordings of the node that a snapshot repeats messages of."""
    for other in others:
        is_the_nodes = other.path is None or other.title.startswith(_SNAPSHOT_PREFIX)
        if is_the_nodes and other.epoch != snapshot.entry.epoch and snapshot.overlaps(other):
            log.warning(
                "%s overlaps %s, so some messages are stored twice; tell them apart by _recording",
                snapshot.files.path,
                other.path or f"what {other.title} captured here",
            )


class Lack(IntEnum):
    """What a bag has in place of some message, from the least telling to the most."""

    UNCOVERED = 1
    """Nothing on its topic around that time."""
    MISSING = 2
    """Other messages on its topic, around that time."""
    DIFFERENT = 3
    """Another message on its topic, at that very time."""


def read_first_hashes(bag: Bag) -> str:
    """The hashes of a bag's first messages, end to end."""
    hashes: list[str] = []
    size = 0
    for batch in bag.batches(batch_bytes=_BATCH_BYTES):
        for row in islice(range(len(batch)), _MESSAGES - len(hashes)):
            hashes.append(_hash(batch, row))
            size += int(batch.size[row])
            if len(hashes) == _MESSAGES or size >= _MAX_BYTES:
                return "".join(hashes)
    return "".join(hashes)


def _hash(batch: MessageBatch, row: int) -> str:
    topic = batch.channels[batch.channel[row]].topic
    label = f"{topic} {batch.log_time[row]} ".encode()
    return xxhash.xxh3_64_hexdigest(label + batch.payload(row))


def read_last_hashes(bag: Bag, since: int = EARLIEST) -> LastHashes:
    """The last message of each topic that has any from this log time on."""
    last = {}
    for batch in bag.batches(needs=Needs(start=since)):
        for index in batch.counts():
            rows = np.flatnonzero((batch.channel == index) & (batch.log_time >= since))
            for row in rows[-1:].tolist():
                last[batch.channels[index].topic] = int(batch.log_time[row]), _hash(batch, row)
    return last


@dataclass
class Sums:
    """Those of a topic's messages, which are the same in whatever order they are stored."""

    times: int = 0
    hashes: int = 0


def read_sums(files: BagFiles, window: Needs) -> dict[str, Sums]:
    """Those of each topic, between two log times."""
    sums: dict[str, Sums] = defaultdict(Sums)
    with Bag(files) as bag:
        for batch in bag.batches(needs=window):
            own = batch.keep((batch.log_time >= window.start) & (batch.log_time <= window.end))
            for index in own.counts():
                rows = np.flatnonzero(own.channel == index)
                total = sums[own.channels[index].topic]
                total.times += sum(own.log_time[rows].tolist())
                total.hashes += sum(map(xxhash.xxh3_64_intdigest, map(own.payload, rows.tolist())))
    return sums


def look_up(last_hashes: LastHashes, bag: Bag) -> set[Lack]:
    """The ways in which a bag lacks the messages that another ends with."""
    times = [time for time, _ in last_hashes.values()]
    lacks = dict.fromkeys(last_hashes, Lack.UNCOVERED)
    needs = Needs(start=min(times, default=0) - NEARBY, end=max(times, default=0) + NEARBY)
    for batch in bag.batches(needs=needs) if last_hashes else ():
        for index in batch.counts():
            topic = batch.channels[index].topic
            if topic in lacks:
                time, digest = last_hashes[topic]
                own = np.flatnonzero(batch.channel == index)
                distances = np.abs(batch.log_time[own] - time)
                hashes = {_hash(batch, row) for row in own[distances == 0].tolist()}
                if digest in hashes:
                    del lacks[topic]
                elif distances.min() <= NEARBY:
                    lacks[topic] = max(lacks[topic], Lack.DIFFERENT if hashes else Lack.MISSING)
    return set(lacks.values())


def hashes_of(hashes: str) -> Sequence[str]:
    """The hash of each message, out of those that are end to end."""
    return [hashes[at : at + _HASH_DIGITS] for at in range(0, len(hashes), _HASH_DIGITS)]


def begin_alike(first: str, second: str) -> bool:
    """Whether two splits begin with the same messages, as far as the shorter goes."""
    shorter, longer = sorted((first, second), key=len)
    return bool(shorter) and set(hashes_of(shorter)[:_COMPARED]) <= set(hashes_of(longer))
