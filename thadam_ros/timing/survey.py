"""Gathering the times of a recording's messages, in bounded memory, for its timeline."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, group_rows, nanoseconds, to_numpy
from thadam_ros.model.batch import START
from thadam_ros.timing.tracks import STRETCH, Track

SURVEYED_COLUMNS = ("_topic", "_position", "_log_time", "_header_time", "clock")
_LANDMARKS_EACH = 256
_MAX_LANDMARKS = 2**16
_MAX_SAVED = 32


def surveyed_columns(schema: pa.Schema) -> list[str]:
    """Those that a survey reads of a table. The last has its stamps, or the values of a clock."""
    is_clock = "clock" in schema.names and pa.types.is_timestamp(schema.field("clock").type)
    *placing, stamps, clock = SURVEYED_COLUMNS
    return [*placing, clock if is_clock else stamps]


class Survey:
    """Each topic's log times and stamps. Parts of a recording may be added in any order."""

    def __init__(self, fences: Sequence[int] = ()) -> None:
        """`fences` are the positions of messages that will be added apart from their neighbours."""
        self._fences = np.sort(np.array(fences, np.int64))
        self.log_times: defaultdict[str, Track] = defaultdict(Track)
        self.stamps: defaultdict[str, Track] = defaultdict(Track)
        """Those of /clock are its values."""
        self._landmarks: list[Ints] = []
        self._landmark_count = 0

    def add(self, topic: str, positions: Ints, log_times: Ints, stamps: Ints | None) -> None:
        """Take in some messages of a topic. A stamp of 0 may mean that there is none."""
        self.log_times[topic].add(positions, log_times, log_times, self._fences)
        if stamps is not None:
            self.stamps[topic].add(positions, stamps, log_times, self._fences)
        every = len(positions) // _LANDMARKS_EACH + 1
        self._mark(np.stack([positions[::every], log_times[::every]]))

    def add_rows(self, rows: pa.RecordBatch) -> None:
        """Take in a table's rows, which have its `surveyed_columns`."""
        positions = to_numpy(rows["_position"])
        log_times = nanoseconds(rows["_log_time"])
        stamps = rows[surveyed_columns(rows.schema)[-1]]
        values = nanoseconds(stamps) if stamps.null_count < len(rows) else None
        for (topic,), own in group_rows(rows, ["_topic"]):
            chosen = own
            if not (is_new := np.diff(positions[own], prepend=START) != 0).all():
                chosen = np.arange(len(rows))[own][is_new]
            own_stamps = None if values is None else values[chosen]
            self.add(topic, positions[chosen], log_times[chosen], own_stamps)

    def merge(self, other: Survey) -> None:
        """Take in a survey of other messages."""
        for ours, theirs in ((self.log_times, other.log_times), (self.stamps, other.stamps)):
            for topic, track in theirs.items():
                ours[topic].merge(track)
        self._mark(other.landmarks())

    def take_fuller(self, other: Survey) -> None:
        """Take in a survey that may have some of the same messages."""
        for topic, track in other.log_times.items():
            ours = self.log_times.get(topic)
            if ours and ours.is_apart_from(track):
                ours.merge(track)
                if topic in other.stamps:
                    self.stamps[topic].merge(other.stamps[topic])
            elif not ours or ours.count < track.count:
                self.log_times[topic] = track
                self.stamps.pop(topic, None)
                self.stamps |= {topic: other.stamps[topic]} if topic in other.stamps else {}
        self._mark(other.landmarks())

    def _mark(self, landmarks: Ints) -> None:
        self._landmarks.append(landmarks)
        self._landmark_count += landmarks.shape[1] + 1
        if self._landmark_count > _MAX_LANDMARKS:
            self._landmarks = [self.landmarks()[:, ::2]]
            self._landmark_count = self._landmarks[0].shape[1]

    def landmarks(self) -> Ints:
        """A row of positions in order, and a row of their log times, for a sample of messages."""
        marks = np.concatenate([np.zeros((2, 0), np.int64), *self._landmarks], axis=1)
        return marks[:, np.argsort(marks[0])]

    def save(self) -> str | None:
        """Its tracks as JSON, if they are short."""
        clocks = (self.log_times, self.stamps)
        tracks = [track for own in clocks for track in own.values()]
        if any(own.is_shuffled for own in tracks) or (
            sum(len(own.stretches()) for own in tracks) > _MAX_SAVED
        ):
            return None
        plain = [{t: track.stretches().tolist() for t, track in own.items()} for own in clocks]
        return json.dumps(plain, separators=(",", ":"))

    def load(self, saved: str) -> None:
        """Take in what `save` gave."""
        for ours, theirs in zip((self.log_times, self.stamps), json.loads(saved), strict=True):
            for topic, stretches in theirs.items():
                ours[topic].merge(Track(np.array(list(map(tuple, stretches)), STRETCH)))


def merged_surveys(saved: Sequence[str | None]) -> str | None:
    """What one survey of all these would save."""
    survey = Survey()
    for own in saved:
        if own is None:
            return None
        survey.load(own)
    return survey.save()
