"""Which messages have the last word on each static transform.

Several nodes share /tf_static, and some send theirs again and again with a new stamp. The topic's
last few messages may therefore all be about one frame.
"""

from __future__ import annotations

from functools import cache
from operator import itemgetter

import numpy as np

from thadam_ros.messages.cdr import decode_cdr
from thadam_ros.messages.definitions import DISTROS, Definitions
from thadam_ros.messages.types import TF_MESSAGE, MessageType, full_name
from thadam_ros.model.arrays import owners_of, to_numpy
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.times import TimeFormat

MAX_FRAMES = 1000


def last_rows(batch: MessageBatch) -> list[tuple[str, int]]:
    """Each child frame in one channel's batch, and the last row that places it, in row order."""
    if not len(batch) or not has_transforms(batch.channels[batch.channel[0]]):
        return []
    found: list[tuple[str, int]] = []
    for rows, view in decode_cdr(_tf_message(), batch).views:
        counts, transforms, _ = view.explode(("transforms",))
        frames = transforms.read(("child_frame_id",), FieldType("str"), TimeFormat()).values
        coded = frames.dictionary_encode()
        last = np.zeros(len(coded.dictionary), np.int64)
        np.maximum.at(last, to_numpy(coded.indices), rows[owners_of(counts)])
        found += zip(coded.dictionary.to_pylist(), last.tolist(), strict=True)
    return sorted(found, key=itemgetter(1))[-MAX_FRAMES:]


def has_transforms(channel: Channel) -> bool:
    """Whether a channel's messages are TF messages."""
    return channel.encoding == "cdr" and full_name(channel.type_name) == TF_MESSAGE


@cache
def _tf_message() -> MessageType:
    """It is the same in every distro."""
    return Definitions(distro=DISTROS[-1]).of(Channel("", TF_MESSAGE))
