"""What a question needs of its source, so that nothing else is decoded or fetched."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from thadam_ros.generate.proposals import dataset_stem
from thadam_ros.model.batch import Channel
from thadam_ros.model.topics import has_wildcard
from thadam_ros.signals.fixes import is_fix_channel
from thadam_ros.signals.shapes import TableShape

_ID_SUFFIX = r"(_[0-9a-f]{4}|_[A-Z]\w*)*"
"""What a generated id has after its topic's name, if that name was taken or its type changed."""


@dataclass(frozen=True)
class Needed:
    """By default, that is every topic without its bulky bytes."""

    is_named: Callable[[str], bool] = lambda _: True
    """Whether the question names a topic, or a table."""
    with_blobs: bool = False
    with_fixes: bool = False
    """Whether it needs the GPS topics too, which give the origin."""

    @classmethod
    def named(cls, names: Collection[str], **options: Any) -> Needed:
        """What these topics and dataset ids name."""
        return cls(lambda topic: any(names_topic(own, topic) for own in names), **options)

    def takes_channel(self, channel: Channel) -> bool:
        """Whether it needs the table that would be generated for a channel."""
        return self.is_named(channel.topic) or (self.with_fixes and is_fix_channel(channel))

    def takes_table(self, name: str, topic: str, schema: pa.Schema | None = None) -> bool:
        """Whether it may need the table `sink/dataset`, which has this topic filter."""
        is_fix = self.with_fixes and (schema is None or bool(TableShape(schema).fix))
        names = (name, name.partition("/")[2], topic)
        return is_fix or has_wildcard(topic) or any(map(self.is_named, names))


def names_topic(name: str, topic: str) -> bool:
    """Whether a name may be a topic's, or that of a dataset generated for it."""
    stem = dataset_stem(topic).lower()
    id = name.lower().removeprefix("parquet/")
    suffix = name.removeprefix("parquet/")[len(stem) :] if id.startswith(stem) else "/"
    return dataset_stem(name).lower() == stem or bool(re.fullmatch(_ID_SUFFIX, suffix))
