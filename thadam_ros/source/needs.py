"""What a question needs of its source, so that nothing else is decoded or fetched."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any

import pyarrow as pa

from thadam_ros.conversion.projection import ReadColumns
from thadam_ros.generate.proposals import dataset_stem
from thadam_ros.messages.codecs import has_type
from thadam_ros.messages.types import FOXGLOVE_TRANSFORMS
from thadam_ros.model.batch import Channel
from thadam_ros.model.topics import has_wildcard, may_join_root_tf, tf_topics
from thadam_ros.signals.fixes import is_fix_channel
from thadam_ros.signals.series import needs_earlier_samples
from thadam_ros.signals.statistics import names_source
from thadam_ros.signals.syntax import Expression
from thadam_ros.signals.terms import sample_keys

_ID_SUFFIX = r"(_[0-9a-f]{4}|_[A-Z]\w*)*"
"""What a generated id has after its topic's name, if that name was taken or its type changed."""


class Beyond(IntEnum):
    """Which rows outside its selection can change an answer. Each takes in those before it."""

    NOTHING = auto()
    LATCHED = auto()
    """The earlier ones of a table whose series are seldom sent, such as static transforms."""
    NEIGHBOURS = auto()
    """The last before it and the first after it."""
    ALL = auto()


def _all_columns(_: str, schema: pa.Schema) -> Collection[str]:
    return list(schema.names)


@dataclass(frozen=True)
class Needed:
    """By default, that is every topic without its bulky bytes."""

    is_named: Callable[[str], bool] = lambda _: True
    """Whether the question names a topic, or a table."""
    with_blobs: bool = False
    with_fixes: bool = False
    """Whether it needs the GPS topics too, which give the origin."""
    with_tags: bool = False
    beyond: Beyond = Beyond.NEIGHBOURS
    with_span: bool = True
    """Whether it needs to know when each recording began and ended."""
    with_rows: bool = True
    """Whether it reads the files, and does not only list them for another reader."""
    of_episodes: bool = False
    """Whether a data folder that has episodes stands for those."""
    is_read: Callable[[str], bool] | None = None
    """Which tables' rows it reads, if it needs just the totals of the others that it names."""
    columns: ReadColumns = _all_columns
    only_selected_values: bool = False
    """Whether the floats and blobs of rows that are not selected can have no effect."""
    with_runs: bool = True
    """Whether it needs each recording's timeline, even if all of that is selected."""

    @property
    def in_full(self) -> Needed:
        """The same tables, with all of their columns."""
        return replace(self, columns=_all_columns)

    @property
    def of_uploads(self) -> Needed:
        """What it needs where a manifest has the totals."""
        return replace(self, is_named=self.is_read or self.is_named)

    @classmethod
    def named(cls, names: Collection[str], **options: Any) -> Needed:
        """What these topics and dataset ids name."""
        return cls(lambda topic: any(names_topic(own, topic) for own in names), **options)

    def takes_channel(self, channel: Channel) -> bool:
        """Whether it needs the table that would be generated for a channel."""
        is_tf = has_type(channel, *FOXGLOVE_TRANSFORMS) and may_join_root_tf(channel.topic)
        if is_tf and self.is_named(tf_topics(None)[1]):
            return True
        return self.is_named(channel.topic) or (self.with_fixes and is_fix_channel(channel))

    def takes_table(self, name: str, topic: str, has_fix: bool = True) -> bool:
        """Whether it may need the table `sink/dataset`, which has this topic filter."""
        names = (name, name.partition("/")[2], topic)
        return (
            (self.with_fixes and has_fix) or has_wildcard(topic) or any(map(self.is_named, names))
        )


def beyond_of(expressions: Sequence[Expression], is_matched: bool) -> Beyond:
    """What these need beyond a selection. If it `is_matched`, rows are not at their samples."""
    if any(needs_earlier_samples(own.root) for own in expressions):
        return Beyond.ALL
    signals = [signal for own in expressions for signal in own.signals]
    is_joined = any(own.frames or own.age or names_source(own) for own in signals)
    stands_alone = len(sample_keys(signals)) == 1 and not (is_matched or is_joined)
    return Beyond.NOTHING if stands_alone else Beyond.NEIGHBOURS


def names_topic(name: str, topic: str) -> bool:
    """Whether a name may be a topic's, or that of a dataset generated for it."""
    stem = dataset_stem(topic).lower()
    id = name.lower().removeprefix("parquet/")
    suffix = name.removeprefix("parquet/")[len(stem) :] if id.startswith(stem) else "/"
    return dataset_stem(name).lower() == stem or bool(re.fullmatch(_ID_SUFFIX, suffix))
