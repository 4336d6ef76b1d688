"""Running tables over what they need of one recording, from their cursors to its end."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Protocol

import numpy as np

from thadam_ros.bags.split import BATCH_BYTES, HEAD_BYTES, TAIL_BYTES, Needs, Part
from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.incidents.time_range import TimeRange
from thadam_ros.messages.codecs import TYPED, codec_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.glimpses import UnreadArray
from thadam_ros.messages.view import split_dots
from thadam_ros.model.arrays import Mask
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.counts import Control
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.options import MIB
from thadam_ros.model.times import EARLIEST, LATEST
from thadam_ros.store.records import Checkpoint
from thadam_ros.tables.table import Table, TableSetup
from thadam_ros.tables.table_set import FromSource, TableSet

_LEAST_BATCH_BYTES = 5 * MIB
"""A small batch stays in the cache, but each topic in it has a cost however few its messages."""


class Recording(Protocol):
    """A finite run of messages that can be read again from any position."""

    @property
    def progress(self) -> float:
        """How much has been read, from 0 to 1."""

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
        """The messages past position `after`, up to `until`. Any not needed may be left out."""


def run_recording(
    recording: Recording,
    starts: Sequence[tuple[TablePlan, Checkpoint]],
    setup: TableSetup,
    delivers: FromSource,
    times: TimeRange,
    control: Control,
    is_alone: bool = True,
    until: int = LATEST,
    topics: int = 0,
) -> Generator[list[Checkpoint], None, None]:
    """Take each table from its checkpoint to position `until`, unless it is told to stop.

    It yields checkpoints as files fill, and once more at the end. The caller commits each list
    before it asks for the next, and closes the generator if it cannot. Unless it `is_alone`,
    other processes have the other cores, so it uses no threads. Batches are sized for so many
    `topics`, or by default for one in each table.
    """
    running = [Table(plan, setup, start) for plan, start in starts]
    with TableSet(running, delivers, threaded=is_alone) as tables:
        most = BATCH_BYTES if is_alone else BATCH_BYTES * 3 // 4
        batch_bytes = min(_LEAST_BATCH_BYTES + MIB * (topics or len(starts)), most)
        cursor = tables.cursor()
        needs = partial(TableNeeds, tables, setup.context.definitions)
        carried = min(max(times.carried_until, cursor), until)
        batches = recording.batches(carried, needs(times.start, times.end), batch_bytes, until)
        if carried > cursor:
            early = recording.batches(cursor, needs(EARLIEST, times.end), batch_bytes, carried)
            batches = chain(early, batches)
        for batch in batches if running else ():
            setup.output.check_room()
            last = int(batch.position[-1])
            tables.feed(times.select(batch), cursor, last)
            cursor = last
            if full := tables.full():
                yield list(tables.checkpoints(full, everything=False).values())
            control.progress(recording.progress, len(batch))
            if control.stop.is_set():
                yield list(tables.checkpoints(tables).values())
                return
        tables.finish()
        yield list(tables.checkpoints(tables, finished=True).values())


class TableNeeds(Needs):
    """The tables' channels, less the middle of any message that is mostly an unread byte array."""

    def __init__(self, tables: TableSet, definitions: Definitions, start: int, end: int) -> None:
        super().__init__(tables.wants, start, end)
        self._tables = tables
        self._definitions = definitions
        self._unread_array = cache(self._find_unread_array)
        self._unusual: set[Channel] = set()
        """Channels whose large messages have turned out to be large for another reason."""

    def part(self, channel: Channel) -> Part:
        array = (
            self.wanted(channel) and channel not in self._unusual and self._unread_array(channel)
        )
        if not array:
            return super().part(channel)
        return Part.HEAD if array.is_last else Part.ENDS

    def ends_suffice(self, partial: MessageBatch) -> Mask:
        """The array must begin in the head, and be too long to end before the tail."""
        channel = partial.channels[partial.channel[0]]
        array = self._unread_array(channel)
        assert array is not None
        heads = replace(partial, size=np.minimum(partial.size, HEAD_BYTES))
        suffices: Mask = array.lengths(heads) >= partial.size - TAIL_BYTES
        if not suffices.all():
            self._unusual.add(channel)
        return suffices

    def _find_unread_array(self, channel: Channel) -> UnreadArray | None:
        datasets = [plan.dataset.options for plan in self._tables.plans_for(channel)]
        read = {name for dataset in datasets for name in _names_read(dataset)}
        with suppress(UnreadableError):
            if all(dataset.decode == TYPED for dataset in datasets):
                return codec_for(channel).unread_array(channel, self._definitions, read)
        return None


def _names_read(dataset: DatasetOptions) -> Iterator[str]:
    """Every name in any of a dataset's pointers."""
    pointers = [field.pointer for field in dataset.fields]
    pointers += [dataset.time.field] if dataset.time.field else []
    pointers += [dataset.explode.path] if dataset.explode else []
    for pointer in pointers:
        yield from split_dots(pointer.tokens)
