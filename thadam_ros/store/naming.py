"""Which recordings a name that a user has typed stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import identify
from thadam_ros.bags.recordings import find_bags
from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.store.reader import RecordingInfo


def recordings_named(recordings: Sequence[RecordingInfo], name: str) -> list[RecordingInfo]:
    """Those with this name, bag path or title; or else those whose names begin with these words.

    A path means the bag that is there now, as well as any that was converted from there.
    """
    exact = [info for info in recordings if info.is_named(name)]
    if name and (key := _key_of_bag(Path(name))):
        exact += [info for info in recordings if info.id.key == key and info not in exact]
    edge = r"(?![^\W_])" if name[-1:].isalnum() else ""
    begun = [info for info in recordings if name and re.match(re.escape(name) + edge, info.name)]
    if not (exact or begun):
        remedy = suggest(name, (info.name for info in recordings))
        raise UsageError(f"there is no recording {name!r}; {remedy}")
    return exact or begun


def _key_of_bag(path: Path) -> bytes | None:
    with suppress(ThadamError, OSError):
        is_one_bag = path.is_file() or any(map(identify, filter(Path.is_file, path.iterdir())))
        bags = find_bags(path) if is_one_bag else []
        return Bag(bags[0]).id.key if len(bags) == 1 else None
    return None
