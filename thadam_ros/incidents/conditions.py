"""The triggers and the tags that must bring several signals together as they arrive."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.triggers import TriggerOptions, is_of_raw_rows
from thadam_ros.incidents.triggers import EpisodeTurn, Firing
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.model.options import digest
from thadam_ros.signals.lasting import Lasting, truths_of
from thadam_ros.signals.merge import Judged
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.spans import Onsets
from thadam_ros.signals.syntax import is_condition
from thadam_ros.store.attachments import TagChange
from thadam_ros.tables.following import RawFollower
from thadam_ros.tables.raw import RawSamples
from thadam_ros.timing.leaps import Leaps


class Happenings(NamedTuple):
    """What the conditions have given."""

    firings: list[Firing]
    turns: list[EpisodeTurn]
    changes: list[TagChange]


def conditions_of(pipeline: Pipeline) -> Iterator[tuple[TriggerOptions, str]]:
    """Each trigger that has a condition, and that."""
    return ((own, own.condition) for own in pipeline.options.triggers if own.condition)


def joined_tags(pipeline: Pipeline) -> dict[str, str]:
    """The expression of each tag that no one message settles. A condition's samples expire."""
    return {
        key: text
        for key, text in pipeline.followed_tags.items()
        if is_condition(parse_expression(text).root) or not is_of_raw_rows(text)
    }


def truth_of(judged: Judged, log_times: Ints) -> RawSamples:
    """A condition as a tag, which is true if any series is, and has no value if unknown."""
    texts = pa.array(["", "false", "true"]).take(truths_of(judged))
    return RawSamples(log_times, judged.positions, {"": texts}, pa.RecordBatch.from_pydict({}))


def changes_of(key: str, samples: RawSamples) -> Iterator[TagChange]:
    """The first sample, and each that differs from the one before. A null changes nothing."""
    values = samples.only_values()
    if pa.types.is_list(values.type):
        raise ThadamError("it is a list; pick one element")
    rows = np.flatnonzero(to_numpy(values.is_valid()))
    texts = values.take(rows).cast(pa.string())
    differs = np.append(True, to_numpy(pc.not_equal(texts[1:], texts[:-1])))[: len(rows)]
    for row, text in zip(rows[differs], texts.filter(differs).to_pylist(), strict=True):
        yield TagChange(key, text, int(samples.log_times[row]), int(samples.positions[row]))


class Conditions:
    """Those of a pipeline on the node, by their names. `saved` is what `save` gave."""

    def __init__(
        self,
        pipeline: Pipeline | None,
        definitions: Definitions,
        facts: RecordingFacts,
        leaps: Leaps,
        saved: Mapping[str, Any],
    ) -> None:
        self.followers: dict[str, RawFollower] = {}
        self.episodes: dict[str, Lasting] = {}
        """By the id of each trigger that has `while`."""
        self.has_new_episodes = False
        """Whether any of those had no saved state."""
        self._leaps = leaps
        self._keys: dict[str, str] = {}
        self._triggers: dict[str, tuple[str, Onsets]] = {}
        self._episode_ids: dict[str, str] = {}
        self._tags: dict[str, str] = {}

        def follow(name: str, text: str, *settings: object) -> list[Any]:
            self._keys[name] = digest(name, text, *settings)
            state, *onsets = saved.get(self._keys[name], [None])
            self.followers[name] = RawFollower(
                parse_expression(text), definitions, facts, leaps, state
            )
            return list(onsets)

        for trigger, text in conditions_of(pipeline) if pipeline else ():
            name = f"the trigger {trigger.id}"
            if trigger.during:
                state = follow(name, text, trigger.hold, "while")
                self.episodes[trigger.id] = Lasting(**state[0]) if state else Lasting(trigger.hold)
                self.has_new_episodes |= not state
                self._episode_ids[name] = trigger.id
            else:
                state = follow(name, text, trigger.hold)
                onsets = Onsets(self.followers[name].expression, trigger.hold, *state)
                self._triggers[name] = trigger.id, onsets
        for key, text in joined_tags(pipeline).items() if pipeline else ():
            follow(f"the tag {key}", text, 0)
            self._tags[f"the tag {key}"] = key

    def advance(self, now: int, is_interrupted: bool = False) -> Happenings:
        """What happened up to this log time, by which all messages have been fed."""
        firings: list[Firing] = []
        turns: list[EpisodeTurn] = []
        changes: list[TagChange] = []
        for name, own in self.followers.items():
            reached = max(self._leaps.steady(now), own.follower.until - 1)
            with own.releasing(reached, is_interrupted) as results:
                if name in self._triggers:
                    id, onsets = self._triggers[name]
                    found = onsets.add(results, reached)
                    firings += [(id, self._leaps.log_time(time)) for time, _ in found]
                elif id := self._episode_ids.get(name, ""):
                    for turn in self.episodes[id].add(own.expression, results, reached):
                        turns.append((id, turn._replace(time=self._leaps.log_time(turn.time))))
                elif is_condition(own.expression.root):
                    for judged in results:
                        truth = truth_of(judged, self._leaps.log_times(judged.times))
                        changes += changes_of(self._tags[name], truth)
                else:
                    for samples in own.samples(results):
                        if samples.owners.num_columns:
                            raise ThadamError("it has several series; choose one")
                        changes += changes_of(self._tags[name], samples)
        return Happenings(firings, turns, changes)

    def set_clock_back(self, now: int) -> None:
        """Go on from where they have advanced to, on a clock that now shows this."""
        for name, own in self.followers.items():
            size = now - own.follower.until
            own.follower.shift(size)
            if name in self._triggers:
                self._triggers[name][1].shift(size)
            elif name in self._episode_ids:
                self.episodes[self._episode_ids[name]].changed += size

    def save(self) -> dict[str, Any]:
        """Their state, as data that JSON can hold."""
        onsets: dict[str, list[Any]] = {
            name: [own.save()] for name, (_, own) in self._triggers.items()
        }
        onsets |= {name: [asdict(self.episodes[id])] for name, id in self._episode_ids.items()}
        return {
            self._keys[name]: [own.save(), *onsets.get(name, ())]
            for name, own in self.followers.items()
        }
