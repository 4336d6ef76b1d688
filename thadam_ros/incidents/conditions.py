"""The triggers and the tags that must bring several signals together as they arrive."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.triggers import is_of_raw_rows
from thadam_ros.incidents.triggers import Firing
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.model.options import digest
from thadam_ros.signals.merge import Judged
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.spans import Onsets
from thadam_ros.signals.syntax import is_condition
from thadam_ros.store.attachments import TagChange
from thadam_ros.tables.following import RawFollower
from thadam_ros.tables.raw import RawSamples
from thadam_ros.timing.leaps import Leaps


def conditions_of(pipeline: Pipeline) -> Iterator[tuple[str, str, int]]:
    """The id, the condition and the hold of each trigger that has a condition."""
    for trigger in pipeline.options.triggers:
        if trigger.when and (text := trigger.when.as_condition):
            yield trigger.id, text, trigger.hold


def joined_tags(pipeline: Pipeline) -> dict[str, str]:
    """The expression of each tag that no one message settles. A condition's samples expire."""
    return {
        key: text
        for key, text in pipeline.followed_tags.items()
        if is_condition(parse_expression(text).root) or not is_of_raw_rows(text)
    }


def truth_of(judged: Judged, log_times: Ints) -> RawSamples:
    """A condition as a tag, which is true if any series is, and has no value if unknown."""
    values = judged.value.members[""].cast(pa.bool_())
    is_known = judged.cells(values.is_valid()).any(axis=1)
    is_true = judged.cells(values).any(axis=1)
    texts = pa.array(["", "false", "true"]).take(is_known.astype(int) + is_true)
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
        self._leaps = leaps
        self._keys: dict[str, str] = {}
        self._triggers: dict[str, tuple[str, Onsets]] = {}
        self._tags: dict[str, str] = {}

        def follow(name: str, text: str, hold: int = 0) -> list[Any]:
            self._keys[name] = digest(name, text, hold)
            state, *onsets = saved.get(self._keys[name], [None])
            self.followers[name] = RawFollower(
                parse_expression(text), definitions, facts, leaps, state
            )
            return list(onsets)

        for id, text, hold in conditions_of(pipeline) if pipeline else ():
            onsets = follow(name := f"the trigger {id}", text, hold)
            self._triggers[name] = id, Onsets(self.followers[name].expression, hold, *onsets)
        for key, text in joined_tags(pipeline).items() if pipeline else ():
            follow(f"the tag {key}", text)
            self._tags[f"the tag {key}"] = key

    def advance(
        self, now: int, is_interrupted: bool = False
    ) -> tuple[list[Firing], list[TagChange]]:
        """What happened up to this log time, by which all messages have been fed."""
        firings: list[Firing] = []
        changes: list[TagChange] = []
        for name, own in self.followers.items():
            reached = max(self._leaps.steady(now), own.follower.until - 1)
            with own.releasing(reached, is_interrupted) as results:
                if name in self._triggers:
                    id, onsets = self._triggers[name]
                    found = onsets.add(results, reached)
                    firings += [(id, self._leaps.log_time(time)) for time, _ in found]
                elif is_condition(own.expression.root):
                    for judged in results:
                        truth = truth_of(judged, self._leaps.log_times(judged.times))
                        changes += changes_of(self._tags[name], truth)
                else:
                    for samples in own.samples(results):
                        if samples.owners.num_columns:
                            raise ThadamError("it has several series; choose one")
                        changes += changes_of(self._tags[name], samples)
        return firings, changes

    def set_clock_back(self, now: int) -> None:
        """Go on from where they have advanced to, on a clock that now shows this."""
        for name, own in self.followers.items():
            size = now - own.follower.until
            own.follower.shift(size)
            if name in self._triggers:
                self._triggers[name][1].shift(size)

    def save(self) -> dict[str, Any]:
        """Their state, as data that JSON can hold."""
        onsets = {name: [own.save()] for name, (_, own) in self._triggers.items()}
        return {
            self._keys[name]: [own.save(), *onsets.get(name, ())]
            for name, own in self.followers.items()
        }
