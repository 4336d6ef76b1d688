"""Guessing the ROS distro of a bag that neither names it nor carries its definitions."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.generate.sampling import first_messages
from thadam_ros.messages.cdr import decode_cdr
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError

DEFAULT_DISTRO = "humble"
"""The last distro whose bags carry neither definitions nor, always, its name."""
_CANDIDATES = (DEFAULT_DISTRO, "galactic", "foxy", "eloquent", "dashing", "jazzy")


def guess_distro(bag: Bag, msg_dirs: Sequence[Path]) -> str:
    """The default, unless another distro's definitions fit more of the topics' first messages."""
    bare = [c for c in bag.contents.counts if c.encoding == "cdr" and not c.schema]
    default = Definitions(msg_dirs, DEFAULT_DISTRO)
    candidates = [Definitions(msg_dirs, distro) for distro in _CANDIDATES[1:]]
    telling = [
        channel
        for channel in bare
        if (layout := _layout(channel, default))
        and any(_layout(channel, other) not in (None, layout) for other in candidates)
    ]
    if not telling:
        return DEFAULT_DISTRO
    with Bag(bag.files) as own:
        batches = first_messages(own, telling)

    def fitting(definitions: Definitions) -> int:
        return sum(_fits(channel, batch, definitions) for channel, batch in batches.items())

    return max([default, *candidates], key=fitting).distro or DEFAULT_DISTRO


def _layout(channel: Channel, definitions: Definitions) -> str | None:
    try:
        return render_bundle(definitions.of(channel))
    except UnreadableError:
        return None


def _fits(channel: Channel, batch: MessageBatch, definitions: Definitions) -> bool:
    if _layout(channel, definitions) is None:
        return False
    decoded = decode_cdr(definitions.of(channel), batch)
    return not decoded.failures and not any(map(len, decoded.trailing))
