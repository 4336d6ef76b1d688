"""Leaving out of a question's scratch tables the values that it does not read.

Every message still gives its rows, with their times, text, integers and quality, since runs, clocks
and series are judged from a whole recording. Only floats, blobs and event IDs are ever left out.
In a ROS message none of those can reject a row or flag it, unless a step checks them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from thadam_ros.config.tables import TablePlan
from thadam_ros.generate.proposals import Proposal
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.codecs import codec_for
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.columns import Column

ReadColumns = Callable[[str, pa.Schema], Collection[str]]
"""Which columns a question reads of the table that has this topic and schema."""
Window = tuple[int, int]
"""A first and a last log time."""


class Projection(NamedTuple):
    """The columns that are left out of each dataset. By default there are none."""

    unread: Mapping[str, frozenset[str]] = {}
    windowed: Mapping[str, frozenset[str]] = {}
    """These are left out of the batches that lie outside the `window`."""
    window: Window | None = None

    @classmethod
    def of(
        cls,
        tables: Sequence[TablePlan],
        proposals: Sequence[Proposal],
        samples: Sequence[TopicSample],
        read: ReadColumns,
    ) -> Projection:
        """For generated tables, each of which comes from one of the `proposals`."""
        plain = _topics_of_one_ros_type(samples)
        unread = {}
        windowed = {}
        for table, proposal in zip(tables, proposals, strict=True):
            if proposal.topic in plain:
                bulky = (own.name for own in table.columns if _is_bulk(own))
                spare = frozenset([*bulky, "_event_id"]).difference(proposal.checked)
                unread[table.id] = spare.difference(read(proposal.topic, table.layout.schema))
                windowed[table.id] = spare
        return cls(unread, windowed)

    def left_out(self, dataset: str, batch: MessageBatch) -> Collection[str]:
        """The columns of a dataset that need no values in the rows of these messages."""
        is_outside = self.window and not len(batch.between(*self.window))
        return (self.windowed if is_outside else self.unread).get(dataset, ())


def _is_bulk(column: Column) -> bool:
    """Other bytes may be keys, as the IDs of an action's goals are."""
    return column.type.is_float or (column.name, column.type.base) == ("data", "bytes")


def _topics_of_one_ros_type(samples: Sequence[TopicSample]) -> set[str]:
    """Where a topic has several types, nulls show which of them a recording has."""
    types = {own.channel.topic: own.message for own in samples}
    return types.keys() - {
        own.channel.topic
        for own in samples
        if not (own.message and codec_for(own.channel).dialect)
        or own.message != types[own.channel.topic]
    }
