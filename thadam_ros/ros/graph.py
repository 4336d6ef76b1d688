"""Watching the ROS graph, and keeping a capture going for each topic that is wanted."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any

from thadam_ros.config.sources import LiveConfig, LiveTopic
from thadam_ros.engine.live.topic_counts import TopicCount
from thadam_ros.generate.proposals import is_bulky
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.messages.types import full_name
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.topics import has_wildcard, matches, matches_any
from thadam_ros.model.warnings import Warnings
from thadam_ros.ros.topic import Publisher, TopicCapture, publishers_of
from thadam_ros.wal.wal_file import Entry

log = logging.getLogger(__name__)

_QUIET_DRAINS = 10
_DEAF_SECONDS = 10
_COUNTS_PER_POLL = 16
"""Asking about publishers is the costly part of a poll, so topics take turns."""


class Graph:
    """One thread may poll while another drains.

    `matched` are the datasets' topic filters, which stand in for the config's if it has none.
    """

    def __init__(
        self,
        node: Any,
        config: LiveConfig,
        matched: Sequence[str],
        msg_dirs: Sequence[Path],
        counts: dict[str, TopicCount],
        with_bulky: bool = False,
    ) -> None:
        self.captures: dict[str, TopicCapture] = {}
        self.warn = Warnings()
        self._node, self._config, self._counts, self._with_bulky = node, config, counts, with_bulky
        self._definitions = Definitions(msg_dirs)
        listed = [topic.name for topic in config.topics or ()]
        self._filters = listed or ["#"] * config.auto_datasets or list(matched)
        self._named = [name for name in (*listed, *matched) if not has_wildcard(name)]
        self._matched = matched
        self._seen: set[str] = set()
        self._publisher_counts: dict[str, int] = {}
        self._to_count: deque[str] = deque()
        self._to_review: deque[str] = deque()
        self._left_over: deque[list[Entry]] = deque()
        self._refused: set[tuple[str, str]] = set()

    def poll(self) -> None:
        for topic, _ in self._node.get_topic_names_and_types():
            if topic not in self._seen:
                self._seen.add(topic)
                if self._wants(topic):
                    self._to_count.append(topic)
                    self._to_review.append(topic)
                    self._review(topic)
        for _ in range(min(len(self._to_count), _COUNTS_PER_POLL)):
            self._to_count.rotate()
            topic = self._to_count[0]
            if self._node.count_publishers(topic) != self._publisher_counts[topic]:
                self._review(topic)
        # One publisher may have replaced another, which leaves the count as it was.
        if self._to_review:
            self._to_review.rotate()
            self._review(self._to_review[0])

    def _wants(self, topic: str) -> bool:
        if not matches_any(self._filters, topic) or matches_any(self._config.exclude, topic):
            return False
        if matches_any(self._named, topic):
            return True
        if "/_" in topic or topic == "/parameter_events":
            log.info(
                "%s is skipped: it is internal to ROS; list it under topics to capture it", topic
            )
            return False
        return True

    def _review(self, topic: str) -> None:
        publishers = publishers_of(self._node, topic)
        self._publisher_counts[topic] = len(publishers)
        types = sorted({publisher.type_name for publisher in publishers})
        capture, settings = self.captures.get(topic), self._settings(topic)
        if (
            capture
            and types
            and capture.stream.channel.type_name not in types
            and not settings.type
        ):
            if last := self.captures.pop(topic).close():
                self._left_over.append(last)
            capture = None
        if capture is None and not self._is_own(topic, publishers):
            for type_name in (
                types if settings.type is None else {full_name(settings.type)} & set(types)
            ):
                if capture := self._start(topic, type_name, settings, publishers):
                    break
        elif capture:
            capture.follow(publishers)
        taken = capture.stream.channel.type_name if capture else settings.type
        if taken and (others := [name for name in types if name != taken]):
            self.warn(f"{topic} is also published as {', '.join(others)}; only {taken} is captured")

    def _settings(self, topic: str) -> LiveTopic:
        """The entry that names the topic, or else the first whose filter covers it."""
        entries = [entry for entry in self._config.topics or () if matches(entry.name, topic)]
        return min(entries, key=lambda entry: has_wildcard(entry.name), default=LiveTopic(name="#"))

    def _is_own(self, topic: str, publishers: list[Publisher]) -> bool:
        own = self._node.get_fully_qualified_name()
        return not matches_any(self._named, topic) and all(p.node == own for p in publishers)

    def _start(
        self, topic: str, type_name: str, settings: LiveTopic, publishers: list[Publisher]
    ) -> TopicCapture | None:
        if (topic, type_name) in self._refused:
            return None
        self._refused.add((topic, type_name))
        asked_for = self._with_bulky or matches_any((*self._named, *self._matched), topic)
        if is_bulky(type_name) and not asked_for:
            log.info(
                "%s is skipped: a %s is bulky; list it under topics to capture it", topic, type_name
            )
            return None
        try:
            schema = render_bundle(self._definitions.of(Channel(topic, type_name))).encode()
            count = self._counts.setdefault(topic, TopicCount())
            capture = TopicCapture(
                self._node, Channel(topic, type_name, "cdr", "ros2msg", schema), settings.qos, count
            )
            capture.follow(publishers)
        except (UnreadableError, RuntimeError, ImportError) as error:
            self.warn(f"{topic} is not captured: {error}")
            return None
        self._refused.remove((topic, type_name))
        self.captures[topic] = capture
        log.info("capturing %s (%s)", topic, type_name)
        return capture

    def is_quiet(self) -> bool:
        return all(c.empty_drains >= _QUIET_DRAINS for c in list(self.captures.values()))

    def seems_deaf(self) -> bool:
        """Whether there are publishers, and yet nothing has ever come from any of them.

        Fast DDS can leave a node so after a crash. It still hears its own log, on /rosout.
        """
        since = [c.silent_since for topic, c in list(self.captures.items()) if topic != "/rosout"]
        return None not in since and any(
            time.monotonic() - at > _DEAF_SECONDS for at in since if at
        )

    def drain(self, quiet_too: bool = True) -> list[Entry]:
        """Every topic's waiting messages, merged by receive time with each topic's order kept."""
        parts = [self._left_over.popleft() for _ in range(len(self._left_over))]
        parts += [
            entries
            for capture in list(self.captures.values())
            if (quiet_too or capture.empty_drains < _QUIET_DRAINS) and (entries := capture.drain())
        ]
        if len(parts) <= 1:
            return parts[0] if parts else []
        keyed: list[tuple[int, Entry]] = []
        for entries in parts:
            keyed += zip(accumulate(map(itemgetter(0), entries), max), entries, strict=True)
        keyed.sort(key=itemgetter(0))
        return list(map(itemgetter(1), keyed))
