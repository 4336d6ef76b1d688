"""Watching the ROS graph, and keeping a capture going for each topic that is wanted."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from thadam_ros.engine.watch.selection import TopicSelection
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.messages.types import full_name
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import SECOND
from thadam_ros.model.topic_counts import TopicCounts
from thadam_ros.model.warnings import Warnings
from thadam_ros.ros.own import DIAGNOSTICS
from thadam_ros.ros.publishers import Publisher, installed_type_hash, publishers_of
from thadam_ros.ros.topic import QUIET_DRAINS, TopicCapture
from thadam_ros.wal.received import Received, Route

log = logging.getLogger(__name__)

_SILENT_SECONDS = 10
_TAKES_PER_LIFESPAN = 4
_SHORTEST_PAUSE_SECONDS = 0.002
_STALL_SECONDS = 0.25
_COUNTS_PER_POLL = 16
"""Asking about publishers is the costly part of a poll, so topics take turns."""


class Graph:
    """Keeps a capture for each wanted topic. One thread may poll while another drains."""

    def __init__(
        self, node: Any, selection: TopicSelection, msg_dirs: Sequence[Path], counts: TopicCounts
    ) -> None:
        self.captures: dict[str, TopicCapture] = {}
        self.warn = Warnings()
        self.left_out: deque[str] = deque()
        """A line for each wanted topic that cannot be captured, for the caller to take."""
        self._node = node
        self._selection = selection
        self._next_selection: deque[tuple[TopicSelection, Sequence[Path]]] = deque(maxlen=1)
        self._published_at = dict.fromkeys(selection.named, time.monotonic())
        """When each topic that is asked for by name last had a publisher."""
        self.keeps_own_diagnostics = DIAGNOSTICS in selection.named
        self._counts = counts
        self._definitions = Definitions(msg_dirs)
        self._type_hash = cache(installed_type_hash)
        """Read once, as the definitions are, since a rebuild may change both."""
        self._seen: set[str] = set()
        self._publisher_counts: dict[str, int] = {}
        self._to_count: deque[str] = deque()
        self._to_review: deque[str] = deque()
        self._left_over: deque[Received] = deque()
        """Messages that were taken between drains."""
        self._all_drained_at = time.monotonic()
        self._refused: set[tuple[str, str]] = set()
        self._failed: set[str] = set()

    def select(self, selection: TopicSelection, msg_dirs: Sequence[Path]) -> None:
        """Want these topics from the next poll on. One that is still wanted loses nothing."""
        self._next_selection.append((selection, msg_dirs))

    def _reselect(self, selection: TopicSelection, msg_dirs: Sequence[Path]) -> None:
        self._selection = selection
        self._definitions = Definitions(msg_dirs)
        self.keeps_own_diagnostics = DIAGNOSTICS in selection.named
        for known in (self._seen, self._refused, self._failed, self._to_count, self._to_review):
            known.clear()
        for topic, capture in list(self.captures.items()):
            with self._guarded(topic):
                type_name = capture.stream.channel.type_name
                settings = selection.settings(topic)
                route = selection.route(topic, type_name)
                is_same_type = full_name(settings.type or type_name) == type_name
                # Latched messages that went elsewhere are sent again only to a new subscription.
                is_missed = capture.stream.latched and route is not capture.stream.route
                if route and is_same_type and not is_missed:
                    capture.configure(self._channel(topic, type_name), settings.qos, route)
                else:
                    self._close(topic)

    def missing(self, seconds: float) -> tuple[list[str], list[str]]:
        """The named topics that have had no publisher for this long, and those not captured."""
        now = time.monotonic()
        named = self._selection.named
        published = set(filter(self._publisher_counts.get, named))
        before = self._published_at
        self._published_at = {t: now if t in published else before.get(t, now) for t in named}
        refused = {topic for topic, _ in self._refused.copy()} | self._failed
        return (
            [topic for topic, at in self._published_at.items() if now - at > seconds],
            sorted((published & refused) - self.captures.keys()),
        )

    def poll(self) -> None:
        """Look for new topics, and for changes among some of the known ones' publishers."""
        if self._next_selection:
            self._reselect(*self._next_selection.pop())
        with self._guarded("the list of topics"):
            for topic, _ in self._node.get_topic_names_and_types():
                if topic not in self._seen:
                    self._seen.add(topic)
                    self._add(topic)
        for _ in range(min(len(self._to_count), _COUNTS_PER_POLL)):
            self._to_count.rotate()
            topic = self._to_count[0]
            with self._guarded(topic):
                if self._node.count_publishers(topic) != self._publisher_counts.get(topic):
                    self._review(topic)
        # One publisher may have replaced another, which leaves the count as it was.
        if self._to_review:
            self._to_review.rotate()
            with self._guarded(self._to_review[0]):
                self._review(self._to_review[0])

    def _add(self, topic: str) -> None:
        if self._selection.may_want(topic):
            self._to_count.append(topic)
            self._to_review.append(topic)
            with self._guarded(topic):
                self._review(topic)

    @contextmanager
    def _guarded(self, subject: str) -> Iterator[None]:
        """Whatever goes wrong with one topic, the others are still captured."""
        try:
            yield
        except Exception as error:
            self._report(subject, error)

    def _report(self, subject: str, error: Exception) -> None:
        if subject not in self._failed:
            self._failed.add(subject)
            self._leave_out(f"{subject} cannot be captured: {' '.join(str(error).split())}")

    def _leave_out(self, line: str) -> None:
        if line not in self.warn.given:
            self.left_out.append(line)
            self.warn(line)

    def _review(self, topic: str) -> None:
        publishers = publishers_of(self._node, topic)
        self._publisher_counts[topic] = len(publishers)
        types = sorted({publisher.type_name for publisher in publishers})
        settings = self._selection.settings(topic)
        chosen = full_name(settings.type) if settings.type else None

        capture = self.captures.get(topic)
        if capture and types and capture.stream.channel.type_name not in types:
            if not chosen:
                self._close(topic)
        elif capture:
            capture.follow(publishers)
        if topic not in self.captures and not self._is_own(topic, publishers):
            for type_name in types:
                if chosen in (None, type_name) and self._start(topic, type_name, publishers):
                    break

        capture = self.captures.get(topic)
        taken = capture.stream.channel.type_name if capture else chosen
        if taken and (others := [name for name in types if name != taken]):
            listed = ", ".join(others)
            self._leave_out(f"{topic} is also published as {listed}; only {taken} is captured")

    def _close(self, topic: str) -> None:
        if last := self.captures.pop(topic).close():
            self._left_over.append(last)

    def _is_own(self, topic: str, publishers: list[Publisher]) -> bool:
        """Whether only this node publishes a topic that nobody has asked for by name."""
        own = self._node.get_fully_qualified_name()
        return not self._selection.names(topic) and all(p.node == own for p in publishers)

    def _start(self, topic: str, type_name: str, publishers: list[Publisher]) -> bool:
        if (topic, type_name) in self._refused:
            return False
        self._refused.add((topic, type_name))
        route = self._selection.route(topic, type_name)
        if route is None:
            log.info(
                "%s is skipped: a %s is bulky; list it under topics to capture it", topic, type_name
            )
            return False
        try:
            channel = self._channel(topic, type_name)
            qos = self._selection.settings(topic).qos
            type_hash = self._type_hash(type_name)
            capture = TopicCapture(self._node, channel, type_hash, qos, self._counts[topic])
            capture.configure(channel, qos, route)
            capture.follow(publishers)
        except (UnreadableError, RuntimeError, ImportError) as error:
            self._leave_out(f"{topic} is not captured: {error}")
            return False
        self._refused.remove((topic, type_name))
        self.captures[topic] = capture
        log.info(
            "%s %s (%s)", "watching" if route is Route.NOWHERE else "capturing", topic, type_name
        )
        return True

    def _channel(self, topic: str, type_name: str) -> Channel:
        schema = render_bundle(self._definitions.of(Channel(topic, type_name))).encode()
        return Channel(topic, type_name, "cdr", "ros2msg", schema)

    def is_quiet(self) -> bool:
        """Whether no topic has been busy lately."""
        return all(c.calm_drains >= QUIET_DRAINS for c in list(self.captures.values()))

    def is_silent(self) -> bool:
        """Whether there are publishers, and yet nothing has ever come from any of them.

        Fast DDS can leave a node so after a crash. It still hears its own log, on /rosout.
        """
        since = [c.silent_since for topic, c in list(self.captures.items()) if topic != "/rosout"]
        if None in since:
            return False
        return any(time.monotonic() - at > _SILENT_SECONDS for at in since if at)

    def drain(self, quiet_too: bool = True) -> Received:
        """Every topic's waiting messages, merged by receive time with each topic's order kept."""
        parts = [self._left_over.popleft() for _ in range(len(self._left_over))]
        parts += self._drain_all() if quiet_too else self._drain_busy()
        # After a stall, a topic that was left behind would look like a clock that went back.
        if time.monotonic() - self._all_drained_at > _STALL_SECONDS:
            parts += self._drain_all()
        return Received.merge(parts)

    def _drain_all(self) -> list[Received]:
        self._all_drained_at = time.monotonic()
        return self._drain_each(list(self.captures.values()))

    def _drain_busy(self) -> list[Received]:
        captures = list(self.captures.values())
        return self._drain_each(own for own in captures if own.calm_drains < QUIET_DRAINS)

    def wait(self, until: float) -> None:
        """Sleep until then on the steady clock, waking to take messages that would expire."""
        brief = [capture for capture in list(self.captures.values()) if capture.lifespan]
        if brief:
            lifespan = min(capture.lifespan for capture in brief) / SECOND
            pause = max(lifespan / _TAKES_PER_LIFESPAN, _SHORTEST_PAUSE_SECONDS)
            while until - time.monotonic() > pause:
                time.sleep(pause)
                self._left_over += self._drain_each(brief)
        time.sleep(max(until - time.monotonic(), 0))

    def _drain_each(self, captures: Iterable[TopicCapture]) -> list[Received]:
        parts = []
        for capture in captures:
            try:
                if messages := capture.drain():
                    parts.append(messages)
            except Exception as error:  # As in `_guarded`, which costs too much for every drain.
                self._counts[capture.stream.channel.topic].loss_unknown += 1
                self._report(capture.stream.channel.topic, error)
        return parts
