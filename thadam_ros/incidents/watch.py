"""A pipeline's triggers and tags, over the messages of one recording."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import xxhash

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.triggers import MANUAL, TriggerOptions, When
from thadam_ros.incidents.conditions import Conditions, changes_of, joined_tags
from thadam_ros.incidents.tags import TagHistory
from thadam_ros.incidents.triggers import (
    Edge,
    EpisodeTurn,
    Firing,
    Window,
    Windows,
    passing_messages,
)
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.errors import describe_failure
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.model.options import digest
from thadam_ros.model.recent import remember
from thadam_ros.signals.follower import BRIEF_ABSENCE
from thadam_ros.signals.parser import parse_expression
from thadam_ros.store.attachments import TagChange
from thadam_ros.tables.following import RawFollower
from thadam_ros.tables.raw import RawSamples, RawSignal
from thadam_ros.timing.gaps import GRACE
from thadam_ros.timing.leaps import Leap, Leaps
from thadam_ros.wal.received import Event, events_in

_REMEMBERED_MESSAGES = 512
_MAX_EDGES = 10_000


class _SignalTrigger:
    """A trigger that tests a signal. It goes on from what was `saved` of the same test."""

    def __init__(
        self,
        options: TriggerOptions,
        when: When,
        definitions: Definitions,
        saved: Mapping[str, Any],
        facts: RecordingFacts,
    ) -> None:
        assert when.signal
        self.options = options
        self.when = when
        self.key = digest(options.id, when.plain(), options.hold)
        is_true, due, memory, *of_owners = saved.get(self.key, (False, None, "[]"))
        self.edges = {
            owner: Edge(options.hold, *state) for owner, *state in [("", is_true, due), *of_owners]
        }
        """By the status or the transform that each follows. One that is false may be left out."""
        self.signal = RawSignal(parse_expression(when.signal).root, definitions, facts, memory)

    def add(self, samples: RawSamples, leaps: Leaps) -> Iterator[int]:
        """Take in the next samples, and give the log times at which it fired."""
        for owner, own in samples.by_owner():
            edge = self.edges.pop(owner, None) or Edge(self.options.hold)
            yield from edge.add(*passing_messages(self.when, own), leaps)
            if edge.is_true:
                remember(self.edges, [(owner, edge)], _MAX_EDGES)

    def holding(self) -> dict[str, Edge]:
        """The edges that will fire if they stay true."""
        return {owner: edge for owner, edge in self.edges.items() if edge.due is not None}

    def save(self) -> list[Any]:
        """Its state, as data that JSON can hold."""
        whole = self.edges.get("", Edge(0))
        of_owners = [(owner, e.is_true, e.due) for owner, e in self.edges.items() if owner]
        return [whole.is_true, whole.due, self.signal.save(), *of_owners]


def describe_unfollowed(name: str, why: str) -> str:
    """The problem with a trigger or a tag."""
    return f"{name} cannot be followed: {why} [signal.unreadable]"


class Watch:
    """Turns messages into incidents' windows and changes of tags.

    A silence is in no message, so the firings of `Silences` come through `fire`, or as events.
    `saved` is what `save` gave, under this pipeline or another.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        definitions: Definitions,
        saved: Mapping[str, Any],
        facts: RecordingFacts,
        is_live: bool = True,
    ) -> None:
        """Unless it `is_live`, the caller finds out what the `Conditions` would."""
        self.triggers = {MANUAL: TriggerOptions(id=MANUAL)}
        self.triggers |= {trigger.id: trigger for trigger in pipeline.options.triggers}
        pending = [Window(**window) for window in saved.get("windows", ())]
        self.leaps = Leaps(saved.get("leaps", ()))
        self.windows = Windows(pending, dict(saved.get("last_fired", {})), self.leaps)
        self.tags: dict[str, str] = dict(saved.get("tags", {}))
        self.tag_history = TagHistory(saved.get("tag_history"), self.tags)
        self._fixed = pipeline.fixed_tags
        unchanged = [
            key for key, value in self._fixed.items() if self.tags.get(key, value) == value
        ]
        self.given: set[str] = set(saved.get("given", [*unchanged, *pipeline.followed_tags]))
        """The tags whose values a pipeline gave, and which end when it no longer has them."""
        self.tag_changes = [TagChange(*change) for change in saved.get("tag_changes", ())]
        """Those that the caller has not taken yet."""
        self.problems: dict[str, str] = {}
        """Why some triggers or tags cannot be followed at present, by their names."""
        self._latest: int = saved.get("latest", 0)
        self._heard = deque[int](saved.get("heard", ()), _REMEMBERED_MESSAGES)
        """Hashes of the last latched messages, which each new subscription is sent again."""
        self._clock_start: int = saved.get("clock_start", START)
        self._listening_since: int | None = saved.get("listening_since")
        """The log time of the first message after a start, a pause or a reset of the clock."""
        like = next((own for own in self.triggers.values() if own.during), self.triggers[MANUAL])
        self._by_hand = like.model_copy(update={"id": MANUAL})
        """What an episode keeps that is begun by hand."""
        self._testing = [
            _SignalTrigger(trigger, trigger.when, definitions, saved.get("tests", {}), facts)
            for trigger in self.triggers.values()
            if trigger.when and trigger.when.signal and not trigger.when.as_condition
        ]
        self._followed = pipeline.followed_tags
        memories = saved.get("tag_memories", {})
        joined = joined_tags(pipeline)
        self._following = {
            key: RawSignal(
                parse_expression(text).root,
                definitions,
                facts,
                memories.get(digest(key, text), "[]"),
            )
            for key, text in self._followed.items()
            if key not in joined
        }
        self._conditions = Conditions(
            pipeline if is_live else None,
            definitions,
            facts,
            self.leaps,
            saved.get("conditions", {}),
        )
        episodes = self._conditions.episodes
        if self._conditions.has_new_episodes:
            self._listening_since = None
        going_on = {MANUAL, *(id for id, own in episodes.items() if own.is_told)}
        for window in (own for own in self.windows.open if own.trigger not in going_on):
            window.cut_off(self._latest)

    @property
    def signals(self) -> dict[str, RawSignal | RawFollower]:
        """Those that it reads, by the names of their triggers and tags."""
        of_triggers = {f"the trigger {own.options.id}": own.signal for own in self._testing}
        of_tags = {f"the tag {key}": signal for key, signal in self._following.items()}
        return {**of_triggers, **of_tags, **self._conditions.followers}

    def feed(self, batch: MessageBatch) -> None:
        """Take in the next messages."""
        events = []
        for position, log_time, event in events_in(batch):
            events.append((position, log_time, event))
            if event.pauses:
                self._feed(batch.keep(batch.position <= position), events)
                self.interrupt(log_time)
                self._note_absence()
                batch = batch.after(position)
                events = []
        self._feed(batch, events)

    def _feed(self, batch: MessageBatch, events: Iterable[tuple[int, int, Event]]) -> None:
        firings: list[Firing] = []
        changes = []
        for position, log_time, event in events:
            firings += event.fired.items()
            # As a node starts, a simulated clock shows 0 until it is heard.
            time = log_time or (self._latest and self._latest + 1)
            changes += [TagChange(*tag, time, position) for tag in self._tags_of(event).items()]
            if event.leap:
                self._set_clock_forward(Leap(log_time, event.leap))
            if event.records and not self._episodes_by_hand():
                self.windows.begin(self._by_hand, log_time, self._clock_start)
            elif event.records is False:
                self.windows.release(self._by_hand, log_time)
        if len(log_times := batch.on(lambda c: not c.origin).log_time):
            self._latest = max(self._latest, int(log_times.max()))
            self._listening_since = self._listening_since or int(log_times[0])
        batch = self._without_repeats(batch)
        for trigger in self._testing:
            name = f"the trigger {trigger.options.id}"
            with self._reporting(name):
                for samples in trigger.signal.samples(batch):
                    times = trigger.add(samples, self.leaps)
                    firings += [(trigger.options.id, time) for time in times]
                    self.problems.pop(name, None)
        for key, signal in self._following.items():
            with self._reporting(f"the tag {key}"):
                for samples in signal.samples(batch):
                    changes += changes_of(key, samples)
                    self.problems.pop(f"the tag {key}", None)
        for follower in self._conditions.followers.values():
            follower.feed(batch)
        self.fire(sorted(firings, key=itemgetter(1)))
        for change in sorted(changes, key=attrgetter("position")):
            self.set_tag(change)

    def _tags_of(self, event: Event) -> dict[str, str]:
        """The values that an event gives, with an empty one for each tag that it ends."""
        if event.given is None:
            self.given -= {
                key for key, value in event.tags.items() if value != self._fixed.get(key)
            }
            return event.tags
        ended = self.given.difference(event.given)
        self.given = (self.given - ended) | event.tags.keys() | self._followed.keys()
        return dict.fromkeys(sorted(ended), "") | event.tags

    def _set_clock_forward(self, leap: Leap) -> None:
        self.leaps.add(leap)
        self.windows.shift(leap)
        for trigger in self._testing:
            for edge in trigger.holding().values():
                edge.due = leap.shifted(edge.due or 0)

    def mismatches(self) -> list[str]:
        """A line on each trigger and tag whose topic arrives, and has nothing that it asks for."""
        found = ((name, signal.mismatch()) for name, signal in self.signals.items())
        return [
            f"{name} has matched nothing: {why} [signal.unmatched]" for name, why in found if why
        ]

    def _without_repeats(self, batch: MessageBatch) -> MessageBatch:
        signals = self.signals.values()
        latched = batch.on(lambda c: c.is_latched and any(own.takes(c) for own in signals))
        latched = latched.keep(latched.publish_time != 0)
        repeats = []
        for position, message in zip(latched.position.tolist(), latched.messages(), strict=True):
            content = message.channel.topic.encode() + message.payload
            mark = xxhash.xxh3_64_intdigest(content, seed=message.publish_time)
            if mark in self._heard:
                repeats.append(position)
            else:
                self._heard.append(mark)
        return batch.keep(~np.isin(batch.position, repeats)) if repeats else batch

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        """Whatever goes wrong with one trigger or tag, the others and the tables go on."""
        try:
            yield
        except Exception as error:
            self._report(name, describe_failure(error))

    def _report(self, name: str, why: str | None) -> None:
        if why is None:
            self.problems.pop(name, None)
        else:
            self.problems[name] = describe_unfollowed(name, why)

    def fire(self, firings: Iterable[Firing]) -> None:
        """Keep the windows of these firings."""
        for id, time in firings:
            if id in self.triggers:
                self.windows.fire(self.triggers[id], time, self._clock_start)

    def turn(self, turns: Iterable[EpisodeTurn]) -> None:
        """Begin and end the episodes of triggers."""
        for id, turn in turns:
            if turn.begins:
                window = self.windows.begin(self.triggers[id], turn.time, self._clock_start)
                window.is_whole = not turn.may_be_late(self._listening_since or turn.time)
            else:
                self.windows.release(self.triggers[id], turn.time, is_sure=not turn.doubt)

    def cut_off_episodes(self, now: int) -> None:
        """End those that are going on. What follows of them will be others, and not complete."""
        for window in self.windows.open:
            window.cut_off(now)
        for lasting in self._conditions.episodes.values():
            lasting.begin_again(self.leaps.steady(now) + 1)

    def label(self, windows: Iterable[Window]) -> None:
        """Give windows that have ended the tags that were then in force."""
        for window in (own for own in windows if own.tags is None):
            window.tags = self.tag_history.at(window.end)

    def set_tag(self, change: TagChange) -> None:
        """Give a tag a value, which is a change only if it has another."""
        if self.tags.get(change.key, "") != change.value:
            self.tag_changes.append(change)
            self.tag_history.add(change)
            self.tags[change.key] = change.value

    def interrupt(self, now: int) -> None:
        """Nobody watches after this log time, so a test that has not held yet will begin afresh."""
        self.advance(now, is_interrupted=True)
        for trigger in self._testing:
            for owner in trigger.holding():
                del trigger.edges[owner]

    def restart(self, last: int, now: int) -> None:
        """Learn that the node ended at one log time, and has started again by another."""
        if now - last > BRIEF_ABSENCE:
            self.interrupt(last)
        self._note_absence()
        for window in self._episodes_by_hand():
            window.cut_off(last)
        # What was cut off as the node stopped may have ended since, which it will soon hear.
        for lasting in (own for own in self._conditions.episodes.values() if not own.is_told):
            lasting.begin_again(self.leaps.steady(now) + GRACE)

    def _episodes_by_hand(self) -> list[Window]:
        return [window for window in self.windows.open if window.trigger == MANUAL]

    def _note_absence(self) -> None:
        self._listening_since = None
        for lasting in self._conditions.episodes.values():
            lasting.note_absence()

    def advance(self, now: int, is_interrupted: bool = False) -> None:
        """Learn that all messages up to this log time have been fed."""
        for trigger in self._testing:
            fired = [time for edge in trigger.edges.values() for time in edge.advance(now)]
            self.fire((trigger.options.id, time) for time in sorted(fired))
        self._advance_conditions(now, is_interrupted)

    def _advance_conditions(self, now: int, is_interrupted: bool = False) -> None:
        firings, turns, changes = self._conditions.advance(now, is_interrupted)
        self.fire(firings)
        self.turn(turns)
        for change in changes:
            self.set_tag(change)
        for name, follower in self._conditions.followers.items():
            self._report(name, follower.failure)

    def set_clock_back(self, last_position: int, before: int, now: int) -> None:
        """Learn that the clock went back, after this position."""
        self._advance_conditions(before)
        self._conditions.set_clock_back(now)
        goes_on_by_hand = bool(self._episodes_by_hand())
        self.cut_off_episodes(before)
        for lasting in self._conditions.episodes.values():
            lasting.begin_again(now)
        self.label(self.windows.pending)
        self.tag_history = TagHistory(None, self.tags)
        self._latest = self._listening_since = now
        self.windows.close_all(last_position)
        self._clock_start = last_position
        for trigger in self._testing:
            for edge in trigger.holding().values():
                edge.due = (edge.due or 0) - (before - now)
        self.leaps.clear()
        if goes_on_by_hand:
            self.windows.begin(self._by_hand, now, last_position).is_whole = False

    def save(self) -> dict[str, Any]:
        """Its state, as data that JSON can hold."""
        return {
            "windows": [asdict(window) for window in self.windows.pending],
            "last_fired": self.windows.last_fired,
            "tags": self.tags,
            "tag_changes": self.tag_changes,
            "tag_history": self.tag_history.changes,
            "latest": self._latest,
            "listening_since": self._listening_since,
            "heard": list(self._heard),
            "clock_start": self._clock_start,
            "tests": {trigger.key: trigger.save() for trigger in self._testing},
            "conditions": self._conditions.save(),
            "tag_memories": {
                digest(key, self._followed[key]): own.save() for key, own in self._following.items()
            },
            "leaps": self.leaps.all,
            "given": sorted(self.given),
        }
