"""Choosing a ROS type's definition: the bag's own, or one from elsewhere that is shown to fit."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from thadam_ros.messages.cdr import ENDS_EARLY
from thadam_ros.messages.dialects import ROS1, ROS2, Dialect
from thadam_ros.messages.fetched import Fetched
from thadam_ros.messages.libraries import DISTROS, Folders, Library, Standard, Workspace
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.messages.schemas import parse_schema, type_of
from thadam_ros.messages.types import Declarations, Declared, DefinitionError, MessageType, resolve
from thadam_ros.model.batch import Channel, MessageBatch

_UNCHANGING = Standard(DISTROS[-1], ("service_msgs", "unique_identifier_msgs"))
"""Service events name these packages."""


class Recorded(Protocol):
    """The bag that definitions are wanted for."""

    @property
    def path(self) -> Path:
        """What a command would be given for it."""

    @property
    def epoch(self) -> str:
        """What tells it from every other."""

    def first_messages(self, channel: Channel) -> MessageBatch:
        """A few of a channel's."""


class NotFoundError(DefinitionError):
    """There is no definition of `lacking`, or none that fits. A fetch of these may bring one."""

    def __init__(self, message: str, lacking: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.lacking = lacking


@dataclass(frozen=True)
class Found:
    """A type as one order of the libraries defines it."""

    message: MessageType
    sources: dict[str, Library]
    """Where each of its parts came from that is not in the bag."""
    hash: str = ""

    @property
    def not_standard(self) -> list[str]:
        """Its parts that are neither in the bag nor in a distro."""
        return [name for name, own in self.sources.items() if not isinstance(own, Standard)]


class _Libraries(NamedTuple):
    """In their order of precedence. Nothing says that those fetched for `others` suit this bag."""

    own: list[Library]
    others: list[Folders]


class Definitions:
    """Resolves types. With no `distro`, as in live capture, only files on disk are used.

    With a `bag`, what was fetched is used too, and all that is not in the bag is tried on it.
    """

    def __init__(
        self, msg_dirs: Sequence[Path] = (), distro: str | None = None, bag: Recorded | None = None
    ) -> None:
        self._msg_dirs = msg_dirs
        self.distro = distro
        self._bag = bag
        self._libraries = cache(self._list_libraries)
        self._versions = cache(self._list_versions)
        self._chosen: dict[Channel, Found | DefinitionError] = {}

    def of(self, channel: Channel, dialect: Dialect = ROS2) -> MessageType:
        """The type of a ROS channel. Raises DefinitionError, with the remedy, if it has none."""
        return self.found(channel, dialect).message

    def found(self, channel: Channel, dialect: Dialect) -> Found:
        """The same, with where it came from."""
        if channel not in self._chosen:
            try:
                self._chosen[channel] = self._choose(channel, dialect)
            except DefinitionError as error:
                self._chosen[channel] = error
        if isinstance(chosen := self._chosen[channel], DefinitionError):
            raise chosen.with_traceback(None)
        return chosen

    def _choose(self, channel: Channel, dialect: Dialect) -> Found:
        name = type_of(channel)
        versions, errors = self._versions(name, channel.schema, channel.schema_encoding, dialect)
        if not versions:
            if self._bag and dialect is ROS1 and _are_empty(self._bag.first_messages(channel)):
                return Found(MessageType(name, ()), {})
            raise errors[0]
        if not (versions[0].sources and self._bag):
            return versions[0]
        has_hash = bool(dialect.hash_form.fullmatch(channel.type_hash))
        first = None if has_hash else self._bag.first_messages(channel)

        def faults(own: Found) -> int:
            if first is None:
                return own.hash != channel.type_hash
            return misfits(own.message, first, dialect)

        is_standard = not versions[0].not_standard
        if faults(versions[0]) and is_standard and dialect is ROS2:
            versions = [*versions, *_in_other_distros(channel, versions)]
        scores = list(map(faults, versions))
        may_be_damaged = first is not None and len(first) > 2
        if min(scores) <= may_be_damaged:
            fitting = [own for own, n in zip(versions, scores, strict=True) if n == min(scores)]
            self._check_unambiguous(name, fitting[: 1 if has_hash else None], dialect)
            return fitting[0]
        if is_standard and not has_hash:
            return versions[0]  # It has no other version, so each message is judged by itself.
        why = "it does not use exactly the bytes of the messages"
        raise self._wrong_version(name, versions[0], "its hash differs" if has_hash else why)

    def _wrong_version(self, name: str, found: Found, why: str) -> DefinitionError:
        source = found.sources.get(name) or next(iter(found.sources.values()))
        return NotFoundError(
            f"the definition of {name} from {source.label} is not the one that was recorded: "
            f"{why}; {self._remedy(' --from URL@REF')}",
            found.not_standard or [name],
        )

    def _check_unambiguous(self, name: str, fitting: list[Found], dialect: Dialect) -> None:
        """Versions that differ may use the same bytes."""
        others = self._libraries(dialect).others
        if len(fitting) > 1 and any(own in others for own in fitting[0].sources.values()):
            raise NotFoundError(
                f"several versions of {name} have been fetched for other bags, and fit this one; "
                f"{self._remedy(' --from URL@REF')}",
                fitting[0].not_standard,
            )

    def _remedy(self, more: str = "") -> str:
        folder = "give its package's folder with --msg-dir (msg_dirs in a pipeline file)"
        if not self._bag:
            return f"source the workspace that has it, or {folder}"
        command = f"thadam definitions {shlex.quote(str(self._bag.path))} --fetch{more}"
        return f"run `{command}`, or {folder}"

    def _list_libraries(self, dialect: Dialect) -> _Libraries:
        distro = dialect.distro or self.distro
        is_ros1 = dialect is ROS1
        own: list[Library] = [Folders([path], str(path), is_ros1) for path in self._msg_dirs]
        chosen: list[Folders] = []
        others: list[Folders] = []
        if distro and self._bag:
            chosen, others = Fetched(distro).libraries(self._bag.epoch)
        own += [*chosen, Standard(distro)] if distro else []
        own += [] if is_ros1 else [Workspace(), _UNCHANGING]
        return _Libraries(own, others)

    def _list_versions(
        self, name: str, schema: bytes, encoding: str, dialect: Dialect
    ) -> tuple[list[Found], list[DefinitionError]]:
        """The different definitions that can be had, the likeliest first, and why others cannot."""
        versions: dict[tuple[str, str], Found] = {}
        errors = []
        try:
            embedded = [parse_schema(name, schema, encoding)]
        except DefinitionError as error:
            errors.append(error)
            embedded = []
        # A bag's own definition gives way only if it is unusable.
        for own in [*filter(None, embedded), {}]:
            for first in self._firsts(dialect):
                try:
                    found = self._resolve(name, own, first, dialect)
                except DefinitionError as error:
                    errors.append(error)
                    continue
                if not found.sources:
                    return [found], []
                versions.setdefault((found.hash, render_bundle(found.message)), found)
            if versions:
                break
        return list(versions.values()), errors

    def _firsts(self, dialect: Dialect) -> Iterator[Library | None]:
        """None for the usual order, and then for a bag each library that may be put before it."""
        yield None
        for part in self._libraries(dialect) if self._bag else ():
            yield from part

    def _resolve(
        self, name: str, embedded: Declarations, first: Library | None, dialect: Dialect
    ) -> Found:
        sources: dict[str, Library] = {}

        @cache
        def find(part: str) -> Declared:
            for known in (dialect.stamps, embedded):
                if part in known:
                    return known[part]
            own, others = self._libraries(dialect)
            for library in filter(None, (first, *own, *others)):
                if (declared := library.find(part)) is not None:
                    sources[part] = library
                    return declared
            raise NotFoundError(f"there is no definition of {part}; {self._remedy()}", [part])

        message = resolve(name, lambda part: dialect.as_read(part, find(part)))
        return Found(message, sources, dialect.hash_of(name, find) if sources else "")


def misfits(message: MessageType, batch: MessageBatch, dialect: Dialect = ROS2) -> int:
    """How many messages are too short or too long for a type."""
    decoded = dialect.decode(message, batch)
    # A payload of another encoding is refused whatever its type, and so says nothing of this one.
    short = [rows for rows, _, reason in decoded.failures if reason.startswith(ENDS_EARLY)]
    return sum(map(len, (*short, *decoded.inexact)))


def _are_empty(first: MessageBatch) -> bool:
    """ROS 1 gives a type with no fields no bytes, so such messages need no definition."""
    return len(first) > 0 and not first.size.any()


def _in_other_distros(channel: Channel, known: list[Found]) -> Iterator[Found]:
    """The versions of a standard type that are not among those known."""
    hashes = {own.hash for own in known}
    for distro in reversed(DISTROS):
        with suppress(DefinitionError):
            found = standard_definitions(distro).found(channel, ROS2)
            if found.hash not in hashes:
                hashes.add(found.hash)
                yield found


@cache
def standard_definitions(distro: str = DISTROS[-1]) -> Definitions:
    """Those of one distro. Any will do for a type that has never changed, such as TF's."""
    return Definitions(distro=distro)
