"""The definitions that can be had of a ROS type: the bag's own, or else one from each library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from thadam_ros.messages.dialects import ROS1, Dialect
from thadam_ros.messages.fetched import Fetched
from thadam_ros.messages.libraries import DISTROS, Folders, Library, Standard, Workspace
from thadam_ros.messages.schemas import parse_schema, type_of
from thadam_ros.messages.types import Declarations, Declared, DefinitionError, MessageType, resolve
from thadam_ros.model.batch import Channel

_UNCHANGING = Standard(DISTROS[-1], ("service_msgs", "unique_identifier_msgs"))
"""Service events name these packages."""


class NotFoundError(DefinitionError):
    """No definition will do. A fetch of the packages of the types in `lacking` may bring one."""

    def __init__(self, message: str, lacking: Sequence[str]) -> None:
        super().__init__(message)
        self.lacking = lacking


@dataclass(frozen=True)
class Version:
    """A type as one order of the libraries defines it."""

    message: MessageType
    sources: dict[str, Library]
    """Where each of its parts came from that is not in the bag, the outermost first."""
    hash: str = ""
    is_on_trial: bool = False
    """Whether all that speaks for it is that some messages fit, so that every other must too."""

    @property
    def not_standard(self) -> list[str]:
        """Its parts that are neither in the bag nor in a distro."""
        return [name for name, own in self.sources.items() if not isinstance(own, Standard)]

    @property
    def library(self) -> Library:
        """Where it is mainly from, if it has `sources`."""
        return self.sources[next(iter(self.not_standard or self.sources))]


class Versions:
    """Lists those of one dialect. There are several only for a bag, which `epoch` names."""

    def __init__(
        self, dialect: Dialect, msg_dirs: Sequence[Path], distro: str | None, epoch: str | None
    ) -> None:
        self._dialect = dialect
        self._msg_dirs = msg_dirs
        self._distro = dialect.distro or distro
        self._epoch = epoch
        self._listed = cache(self._list)

    def of(self, channel: Channel) -> list[Version]:
        """The likeliest first. Raises DefinitionError if there is none."""
        versions, errors = self._listed(type_of(channel), channel.schema, channel.schema_encoding)
        if not versions:
            raise errors[0].with_traceback(None)
        return versions

    def is_unchosen(self, version: Version) -> bool:
        """Whether a part of it is in the cache, but was not fetched as the one for this bag."""
        return any(own in self._fetched[1] for own in version.sources.values())

    @cached_property
    def _fetched(self) -> tuple[list[Folders], list[Folders]]:
        if self._distro and self._epoch:
            return Fetched(self._distro).libraries(self._epoch)
        return [], []

    @cached_property
    def _libraries(self) -> list[Library]:
        """In their order of precedence."""
        is_ros1 = self._dialect is ROS1
        given = [Folders([path], str(path), is_ros1) for path in self._msg_dirs]
        chosen, others = self._fetched
        standard = [Standard(self._distro)] if self._distro else []
        installed: list[Library] = [] if is_ros1 else [Workspace(), _UNCHANGING]
        return [*given, *chosen, *standard, *installed, *others]

    def _list(
        self, name: str, schema: bytes, encoding: str
    ) -> tuple[list[Version], list[DefinitionError]]:
        versions: dict[tuple[Library, str], Version] = {}
        errors = []
        try:
            embedded = parse_schema(name, schema, encoding)
        except DefinitionError as error:
            errors.append(error)
            embedded = {}
        # A bag's own definition gives way only if it is unusable.
        for own in [embedded, {}] if embedded else [embedded]:
            for first in self._firsts():
                try:
                    version = self._resolve(name, own, first)
                except DefinitionError as error:
                    errors.append(error)
                    continue
                if not version.sources:
                    return [version], []
                versions.setdefault((version.library, version.hash), version)
            if versions:
                break
        return list(versions.values()), errors

    def _firsts(self) -> Iterator[Library | None]:
        """None for the usual order, and then each library that may be put before it."""
        yield None
        yield from self._libraries if self._epoch else ()

    def _resolve(self, name: str, embedded: Declarations, first: Library | None) -> Version:
        dialect = self._dialect
        sources: dict[str, Library] = {}

        @cache
        def find(part: str) -> Declared:
            for known in (dialect.stamps, embedded):
                if part in known:
                    return known[part]
            for library in filter(None, (first, *self._libraries)):
                if (declared := library.find(part)) is not None:
                    sources[part] = library
                    return declared
            raise NotFoundError(f"there is no definition of {part}", [part])

        message = resolve(name, lambda part: dialect.as_read(part, find(part)))
        return Version(message, sources, dialect.hash_of(name, find) if sources else "")
