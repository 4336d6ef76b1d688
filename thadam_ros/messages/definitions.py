"""Choosing a ROS type's definition: the bag's own, or one from elsewhere that is shown to fit."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Protocol

from thadam_ros.messages.cdr import ENDS_EARLY
from thadam_ros.messages.dialects import ROS1, ROS2, Dialect
from thadam_ros.messages.libraries import DISTROS, Library
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.messages.schemas import type_of
from thadam_ros.messages.types import DefinitionError, MessageType
from thadam_ros.messages.versions import NotFoundError, Version, Versions
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.findings import some_of


class Recorded(Protocol):
    """The bag that definitions are wanted for."""

    @property
    def path(self) -> Path:
        """What a command would be given for it."""

    @property
    def epoch(self) -> str:
        """What tells it from every other."""

    @property
    def channels(self) -> Collection[Channel]:
        """Those that have messages."""

    def first_messages(self, channel: Channel) -> MessageBatch:
        """A few of a channel's."""


class Definitions:
    """Resolves types. With no `distro`, as in live capture, only files on disk are used.

    With a `bag`, what was fetched is used too, and all that is not in the bag is tried on it.
    """

    def __init__(
        self, msg_dirs: Sequence[Path] = (), distro: str | None = None, bag: Recorded | None = None
    ) -> None:
        self.distro = distro
        self._bag = bag
        epoch = bag.epoch if bag else None
        self._versions = {own: Versions(own, msg_dirs, distro, epoch) for own in (ROS1, ROS2)}
        self._trials = {own: _Trial(bag, own, self._versions[own]) for own in (ROS1, ROS2) if bag}
        self._chosen: dict[Channel, Version | DefinitionError] = {}

    def of(self, channel: Channel, dialect: Dialect = ROS2) -> MessageType:
        """The type of a ROS channel. Raises DefinitionError, with the remedy, if it has none."""
        return self.version(channel, dialect).message

    def version(self, channel: Channel, dialect: Dialect) -> Version:
        """The same, with where it came from."""
        if channel not in self._chosen:
            try:
                trial = self._trials.get(dialect)
                found = trial.choose(channel) if trial else self._versions[dialect].of(channel)[0]
                self._chosen[channel] = found
            except NotFoundError as error:
                remedy = self._remedy(error)
                self._chosen[channel] = NotFoundError(f"{error}; {remedy}", error.lacking)
            except DefinitionError as error:
                self._chosen[channel] = error
        if isinstance(chosen := self._chosen[channel], DefinitionError):
            raise chosen.with_traceback(None)
        return chosen

    def _remedy(self, error: NotFoundError) -> str:
        folder = "give its package's folder with --msg-dir (msg_dirs in a pipeline file)"
        if not self._bag:
            return f"source the workspace that has it, or {folder}"
        command = f"thadam definitions {shlex.quote(str(self._bag.path))} --fetch"
        if isinstance(error, _WrongVersionError):
            return f"fetch the robot's version with `{command} --from URL@REF`, or {folder}"
        return f"run `{command}`, or {folder}"


class _WrongVersionError(NotFoundError):
    """There are definitions, and none is known to be the one that was recorded."""


class _Trial:
    """Chooses among a type's versions by the bag's hash of it, or else by its first messages."""

    def __init__(self, bag: Recorded, dialect: Dialect, versions: Versions) -> None:
        self._bag = bag
        self._dialect = dialect
        self._versions = versions
        self._disproofs = cache(self._find_disproofs)

    def choose(self, channel: Channel) -> Version:
        """Raises DefinitionError."""
        try:
            versions = self._versions.of(channel)
        except NotFoundError:
            if self._dialect is ROS1 and _are_empty(self._bag.first_messages(channel)):
                return Version(MessageType(type_of(channel), ()), {})
            raise
        likeliest = versions[0]
        if not likeliest.sources:
            return likeliest
        if (
            self._dialect is ROS2
            and not likeliest.not_standard
            and self._faults(likeliest, channel)
        ):
            versions = [*versions, *_in_other_distros(channel, versions)]
        fitting = self._fitting(versions, channel)
        if self._has_hash(channel):
            if not fitting:
                raise _wrong(likeliest, "its hash differs")
            return fitting[0]
        if fitting:
            chosen = self._the_only_one(fitting, channel)
            return replace(chosen, is_on_trial=bool(chosen.not_standard))
        if likeliest.not_standard:
            raise _wrong(likeliest, "it does not use exactly the bytes of the messages")
        return likeliest  # No distro has a better one, so each message is judged by itself.

    def _has_hash(self, channel: Channel) -> bool:
        return bool(self._dialect.hash_form.fullmatch(channel.type_hash))

    def _faults(self, version: Version, channel: Channel) -> int:
        if self._has_hash(channel):
            return version.hash != channel.type_hash
        return misfits(version.message, self._bag.first_messages(channel), self._dialect)

    def _fitting(self, versions: list[Version], channel: Channel) -> list[Version]:
        """Those that fit best, if any does. One message of several may be damaged."""
        faults = [self._faults(own, channel) for own in versions]
        allowed = not self._has_hash(channel) and len(self._bag.first_messages(channel)) > 2
        return [own for own, n in zip(versions, faults, strict=True) if n == min(faults) <= allowed]

    def _the_only_one(self, fitting: list[Version], channel: Channel) -> Version:
        """Other fields may take the same bytes, so a fit alone is not enough."""
        if not fitting[0].not_standard:
            return fitting[0]
        disproofs = self._disproofs(_package_of(channel), channel.encoding)
        left = [own for own in fitting if own.library not in disproofs]
        if not left:
            other = disproofs[fitting[0].library]
            raise _wrong(fitting[0], f"{other} from there does not fit its messages")
        if (
            self._versions.is_unchosen(left[0])
            and len({render_bundle(v.message) for v in left}) > 1
        ):
            sources = some_of(list(dict.fromkeys(own.library.label for own in left)))
            message = f"several versions of {type_of(channel)} fit its messages, from {sources}"
            raise _WrongVersionError(message, left[0].not_standard)
        return left[0]

    def _find_disproofs(self, package: str, encoding: str) -> dict[Library, str]:
        """The libraries whose version of a package is wrong, each with a type that shows it."""
        disproofs: dict[Library, str] = {}
        for channel in self._bag.channels:
            if (_package_of(channel), channel.encoding) == (package, encoding):
                with suppress(DefinitionError):
                    versions = [own for own in self._versions.of(channel) if own.not_standard]
                    fitting = self._fitting(versions, channel) if versions else []
                    # The user may have put a right one before it, to mend just this type.
                    tried = versions[: versions.index(fitting[0]) if fitting else None]
                    for own in (*tried, *filter(self._versions.is_unchosen, versions)):
                        if own not in fitting:
                            disproofs.setdefault(own.library, own.message.name)
        return disproofs


def _package_of(channel: Channel) -> str:
    return type_of(channel).partition("/")[0]


def _wrong(version: Version, why: str) -> _WrongVersionError:
    name = version.message.name
    return _WrongVersionError(
        f"the definition of {name} from {version.library.label} is not the one that was recorded: "
        f"{why}",
        version.not_standard or [name],
    )


def misfits(message: MessageType, batch: MessageBatch, dialect: Dialect = ROS2) -> int:
    """How many messages are too short or too long for a type."""
    decoded = dialect.decode(message, batch)
    # A payload of another encoding is refused whatever its type, and so says nothing of this one.
    short = [rows for rows, _, reason in decoded.failures if reason.startswith(ENDS_EARLY)]
    return sum(map(len, (*short, *decoded.inexact)))


def _are_empty(first: MessageBatch) -> bool:
    """ROS 1 gives a type with no fields no bytes, so such messages need no definition."""
    return len(first) > 0 and not first.size.any()


def _in_other_distros(channel: Channel, known: list[Version]) -> Iterator[Version]:
    """The versions of a standard type that are not among those known."""
    hashes = {own.hash for own in known}
    for distro in reversed(DISTROS):
        with suppress(DefinitionError):
            version = standard_definitions(distro).version(channel, ROS2)
            if version.hash not in hashes:
                hashes.add(version.hash)
                yield version


@cache
def standard_definitions(distro: str = DISTROS[-1]) -> Definitions:
    """Those of one distro. Any will do for a type that has never changed, such as TF's."""
    return Definitions(distro=distro)
