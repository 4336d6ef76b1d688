"""Telling which messages come from a publisher that has another definition of their type."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from thadam_ros.wal.latched import remember

_MAX_PUBLISHERS = 1000


def publisher_of(info: Mapping[str, Any]) -> bytes | None:
    """The GID of a message's publisher, if the middleware names it. It does from Kilted on."""
    gid = info.get("publisher_gid")
    return None if gid is None else bytes(gid["data"])


class Mismatches:
    """Follows one topic. DDS matches types by name alone, so such a publisher gets through."""

    def __init__(self, type_hash: bytes | None) -> None:
        """`type_hash` is that of our own definition, if it is known."""
        self.is_present = False
        """Whether such a publisher is in the graph."""
        self._type_hash = type_hash
        self._may_be_queued = False
        self._differs: dict[bytes, bool | None] = {}
        """By GID, also of publishers that have left. It is None for one that the graph lacked."""

    def follow(self, publishers: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Learn the GID and the type hash of each publisher that there is now."""
        ours = self._type_hash
        differs = {gid: bool(ours and theirs and theirs != ours) for gid, theirs in publishers}
        remember(self._differs, differs.items(), _MAX_PUBLISHERS)
        self.is_present = any(differs.values())
        self._may_be_queued |= self.is_present

    def meets_strangers(self, infos: Sequence[Mapping[str, Any]]) -> bool:
        """Whether some of these messages name a publisher for the first time."""
        if not (self._type_hash and publisher_of(infos[0])):
            return False
        new = {gid for gid in map(publisher_of, infos) if gid and gid not in self._differs}
        remember(self._differs, dict.fromkeys(new).items(), _MAX_PUBLISHERS)
        return bool(new)

    def judge(self, infos: Sequence[Mapping[str, Any]]) -> list[bool] | None:
        """Which messages are, or may be, from such a publisher. None stands for none of them."""
        if not (self._may_be_queued or any(self._differs.values())):
            return None
        known = (self._differs.get(publisher_of(info) or b"") for info in infos)
        return [self._may_be_queued if differs is None else differs for differs in known]

    def end_drain(self) -> None:
        """Learn that the queue has been emptied."""
        self._may_be_queued = self.is_present
