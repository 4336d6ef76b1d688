"""The types that bags do not define: where each is found, and fetching those that are not."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.messages.codecs import codec_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.fetched import Fetched
from thadam_ros.messages.repositories import DistroIndex, read_definitions, well_known
from thadam_ros.messages.versions import NotFoundError
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import ThadamError, UnreadableError
from thadam_ros.model.findings import some_of
from thadam_ros.system.git import Repository

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lacking:
    """A type whose definition is not wholly in its bag."""

    type: str
    topics: list[str]
    where: str
    """The places that its definition comes from, or else where it may be had, if that is known."""
    problem: str | None
    """Why its messages cannot be read."""
    is_on_trial: bool
    """Whether the bag has no hash of it, so that only the sizes of messages speak for it."""


def lacking_types(bag: Bag, config: BagConfig) -> list[Lacking]:
    """Those of the topics that have messages."""
    definitions = bag_definitions(bag, config, Path())
    topics: dict[tuple[str, str, str | None, bool], list[str]] = {}
    for channel in sorted(bag.contents.counts, key=lambda own: (own.type_name, own.topic)):
        where, problem, is_on_trial = _whereabouts(channel, definitions)
        if where or problem:
            key = channel.type_name, where, problem, is_on_trial
            topics.setdefault(key, []).append(channel.topic)
    return [Lacking(key[0], own, *key[1:]) for key, own in topics.items()]


def _whereabouts(channel: Channel, definitions: Definitions) -> tuple[str, str | None, bool]:
    codec = codec_for(channel)
    try:
        if codec.dialect is None:
            codec.message_type(channel, definitions)
            return "", None, False
        version = definitions.version(channel, codec.dialect)
        labels = (version.sources[own].label for own in version.not_standard or version.sources)
        return ", ".join(dict.fromkeys(labels)), None, version.is_on_trial
    except NotFoundError as error:
        known = well_known(error.lacking[0].partition("/")[0])
        return str(known or ""), str(error), False
    except UnreadableError as error:
        return "", str(error), False


class Fetcher:
    """Brings definitions into the user's cache. It fetches a repository once for all the bags."""

    def __init__(self, config: BagConfig, own: Sequence[Repository]) -> None:
        self.has_failed = False
        self._config = config
        self._own = own
        self._index = cache(DistroIndex)
        self._version = cache(self._fetch)

    def fetch_for(self, bag: Bag) -> None:
        """The user's own repositories, and then those of all that the bag still lacks."""
        before = {own.type: own for own in lacking_types(bag, self._config) if not own.problem}
        self._fetch_all(bag)
        after = (own for own in lacking_types(bag, self._config) if own.type in before)
        if changed := [own.type for own in after if own.where != before[own.type].where]:
            log.warning(
                "%s had another definition; tables that were made with it need convert --overwrite",
                some_of(changed),
            )

    def _fetch_all(self, bag: Bag) -> None:
        definitions = bag_definitions(bag, self._config, Path())
        dialects = {codec_for(channel).dialect for channel in bag.contents.counts}
        for distro in {own.distro or definitions.distro or "" for own in dialects if own}:
            for repository in reversed(self._own):
                self._choose(bag, distro, repository, is_preferred=True)
        asked: set[tuple[str, str]] = set()
        while wanted := set(self._wanted(bag)) - asked:
            asked |= wanted
            for distro, package in sorted(wanted):
                listed = self._index(distro).repositories_of(package)
                if not listed:
                    log.warning("ROS's index has no %s, so only --from can bring it", package)
                elif len(listed) == 1:
                    self._choose(bag, distro, listed[0], is_preferred=False)
                else:
                    for one in listed:  # The messages must say which it is.
                        self._version(distro, one)

    def _wanted(self, bag: Bag) -> Iterator[tuple[str, str]]:
        """The distro and the name of each package that may make a topic readable."""
        definitions = bag_definitions(bag, self._config, Path())
        for channel in bag.contents.counts:
            if dialect := codec_for(channel).dialect:
                try:
                    definitions.version(channel, dialect)
                except NotFoundError as error:
                    distro = dialect.distro or definitions.distro or ""
                    yield from ((distro, name.partition("/")[0]) for name in error.lacking)
                except UnreadableError:
                    continue

    def _choose(self, bag: Bag, distro: str, repository: Repository, is_preferred: bool) -> None:
        if version := self._version(distro, repository):
            Fetched(distro).choose(bag.id.epoch.hex(), version, is_preferred)

    def _fetch(self, distro: str, repository: Repository) -> str | None:
        try:
            label, files = read_definitions(repository)
            if not files:
                raise ThadamError(f"{label} has no definitions")
        except ThadamError as error:
            log.warning("%s", error)
            self.has_failed = True
            return None
        log.info("fetched %s", label)
        return Fetched(distro).add(label, files)
