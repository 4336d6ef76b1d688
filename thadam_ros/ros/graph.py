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

from thadam_ros.config.topics import TopicSelection
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.messages.types import full_name
from thadam_ros.model.batch import Channel
from thadam_ros.model.counts import TopicCounts
from thadam_ros.model.errors import Code, Problem, UnreadableError, Warnings
from thadam_ros.model.times import SECOND
from thadam_ros.ros.publishers import Publisher, installed_type_hash, publishers_of
from thadam_ros.ros.take import message_class
from thadam_ros.ros.topic import QUIET_DRAINS, TopicCapture
from thadam_ros.wal.received import Received, Route

log = logging.getLogger(__name__)

_ALL_TOPICS = "the list of topics"
_TOO_STRICT = (
    "has a publisher that is not heard, as its qos override asks for more than that offers; "
    "remove the override"
)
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
        self.left_out: dict[str, str] = {}
        """A line on each wanted topic that has publishers now, and is not captured in full."""
        self.reports: deque[Problem] = deque()
        """Each such line as it first comes up, for the caller to take."""
        self._node = node
        self._selection = selection
        self._next_selection: deque[tuple[TopicSelection, Sequence[Path]]] = deque(maxlen=1)
        self._published_at = dict.fromkeys(selection.named, time.monotonic())
        """When each topic that is asked for by name last had a publisher."""
        self.keeps_own_diagnostics = selection.keeps_own_diagnostics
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
        self._all_drained_at = time.time()
        self._refused: dict[tuple[str, str], str | None] = {}
        """The topics and types that are not captured, each with a line unless that is meant."""
        self._others: dict[str, list[Publisher]] = {}
        """Each topic's publishers, other than this node's own."""

    def select(self, selection: TopicSelection, msg_dirs: Sequence[Path]) -> None:
        """Want these topics from the next poll on. One that is still wanted loses nothing."""
        self._next_selection.append((selection, msg_dirs))

    def _reselect(self, selection: TopicSelection, msg_dirs: Sequence[Path]) -> None:
        self._selection = selection
        self._definitions = Definitions(msg_dirs)
        self.keeps_own_diagnostics = selection.keeps_own_diagnostics
        for known in (
            self._seen,
            self._refused,
            self.left_out,
            self._others,
            self._to_count,
            self._to_review,
        ):
            known.clear()
        for topic, capture in list(self.captures.items()):
            with self._guarded(topic):
                type_name = capture.channel.type_name
                settings = selection.settings(topic)
                route = selection.route(topic, type_name)
                is_same_type = full_name(settings.type or type_name) == type_name
                # Latched messages that went elsewhere are sent again only to a new subscription.
                is_missed = capture.is_latched and route is not capture.route
                if route and is_same_type and not is_missed:
                    capture.configure(self._channel(topic, type_name), settings.qos, route)
                else:
                    self._close(topic)

    def unpublished(self, seconds: float) -> list[str]:
        """The named topics that have had no publisher for this long."""
        now = time.monotonic()
        named = self._selection.named
        published = set(filter(self._publisher_counts.get, named))
        before = self._published_at
        self._published_at = {t: now if t in published else before.get(t, now) for t in named}
        return [topic for topic, at in self._published_at.items() if now - at > seconds]

    def publishers(self) -> dict[str, list[Publisher]]:
        """Those of each captured topic, other than this node's own."""
        return {topic: own for topic, own in self._others.copy().items() if topic in self.captures}

    def poll(self) -> None:
        """Look for new topics, and for changes among some of the known ones' publishers."""
        if self._next_selection:
            self._reselect(*self._next_selection.pop())
        with self._guarded(_ALL_TOPICS):
            listed = self._node.get_topic_names_and_types()
            self.left_out.pop(_ALL_TOPICS, None)
            for topic, _ in listed:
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
        if subject not in self.left_out:
            self._leave_out(
                subject, f"{subject} cannot be captured: {' '.join(str(error).split())}"
            )

    def _leave_out(self, topic: str, line: str) -> None:
        self.left_out[topic] = line
        self._announce(topic, line)

    def _announce(self, topic: str, line: str) -> None:
        if line not in self.warn.given:
            about = None if topic == _ALL_TOPICS else topic
            self.reports.append(Problem(Code.NOT_CAPTURED, line, about))
            self.warn(line)

    def _review(self, topic: str) -> None:
        publishers = publishers_of(self._node, topic)
        self._publisher_counts[topic] = len(publishers)
        own = self._node.get_fully_qualified_name()
        self._others[topic] = [publisher for publisher in publishers if publisher.node != own]
        types = sorted({publisher.type_name for publisher in publishers})
        settings = self._selection.settings(topic)
        chosen = full_name(settings.type) if settings.type else None

        capture = self.captures.get(topic)
        if capture and types and capture.channel.type_name not in types:
            if not chosen:
                self._close(topic)
        elif capture:
            capture.follow(publishers)
        if topic not in self.captures and (self._others[topic] or self._selection.names(topic)):
            for type_name in types:
                if chosen in (None, type_name) and self._start(topic, type_name, publishers):
                    break

        if line := self._shortfall(topic, types, chosen):
            self._leave_out(topic, line)
        else:
            self.left_out.pop(topic, None)

    def _shortfall(self, topic: str, types: list[str], chosen: str | None) -> str | None:
        """What is published on a wanted topic and is not captured, with the remedy."""
        capture = self.captures.get(topic)
        taken = capture.channel.type_name if capture else chosen
        others = [name for name in types if name != taken]
        if taken and others:
            line = f"{topic} is also published as {', '.join(others)}; only {taken} is captured"
            if not (chosen and capture):
                return f"{line}; give each type a topic, or choose one with type under topics"
            self._announce(topic, line)
        if capture:
            return f"{topic} {_TOO_STRICT}" if capture.is_too_strict and types else None
        return next(filter(None, (self._refused.get((topic, name)) for name in types)), None)

    def _close(self, topic: str) -> None:
        if last := self.captures.pop(topic).close():
            self._left_over.append(last)

    def _start(self, topic: str, type_name: str, publishers: list[Publisher]) -> bool:
        if (topic, type_name) in self._refused:
            return False
        self._refused[topic, type_name] = None
        route = self._selection.route(topic, type_name)
        if route is None:
            log.info(
                "%s is skipped: a %s is bulky; list it under topics to capture it", topic, type_name
            )
            return False
        try:
            message_class(type_name)  # No folder of definitions can stand in for this.
            channel = self._channel(topic, type_name)
            qos = self._selection.settings(topic).qos
            type_hash = self._type_hash(type_name)
            capture = TopicCapture(self._node, channel, type_hash, qos, self._counts[topic])
            capture.configure(channel, qos, route)
            capture.follow(publishers)
        except (UnreadableError, RuntimeError, ImportError) as error:
            self._refused[topic, type_name] = f"{topic} is not captured: {error}"
            return False
        del self._refused[topic, type_name]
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
        # After a stall or a leap, a topic left behind would look like a clock that went back.
        if abs(time.time() - self._all_drained_at) > _STALL_SECONDS:
            parts += self._drain_all()
        return Received.merge(parts)

    def _drain_all(self) -> list[Received]:
        self._all_drained_at = time.time()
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
                self._counts[capture.channel.topic].loss_unknown += 1
                self._report(capture.channel.topic, error)
        return parts
