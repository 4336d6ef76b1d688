"""What a run is: the messages between two moments at which a recording's time starts again.

Whoever sees messages one after another, as steps and the node do, asks `goes_back`. Of a whole
recording more is known, so a reset can be told from a file that is out of order, and
from one topic whose stamps step back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.times import LATEST, SECOND, YEAR_2000
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.timing.tracks import JITTER, STRETCH, Flow

NEAR = 2 * SECOND
"""Topics show one reset within this time of each other."""

_JOINING_INTERVALS = 5
_FASTEST_SIMULATOR = 10
_MOST_HOLES = 5
_HOLE_INTERVALS = 3


def goes_back(latest: Any, time: Any) -> Any:
    """Whether a clock that has reached `latest` has started again, if it shows `time`."""
    return latest - time > JITTER


def count_before_reset(times: Ints, latest: int) -> int:
    """How many of the next times go on from `latest`, before the clock starts again."""
    has_gone_back = goes_back(np.maximum(np.maximum.accumulate(times), latest), times)
    return int(np.argmax(has_gone_back)) if has_gone_back.any() else len(times)


class Fall(NamedTuple):
    """Where one topic's times start again, between two of its stretches."""

    old: np.void
    new: np.void

    @property
    def size(self) -> int:
        """How far they go back."""
        return int(self.old["last"] - self.new["first"])


Reset = dict[str, Fall]
"""One reset, as each topic that shows it does."""


def find_log_resets(flows: Mapping[str, Flow]) -> list[Reset]:
    """Where the log times of most topics start again, in order."""
    islands = _island_starts(flows)
    repeats = {topic: _repeats(flow, islands) for topic, flow in flows.items()}
    resets = _gathered({topic: own.falls for topic, own in repeats.items()})
    real = [reset for reset in resets if len(reset) > _dissenters(reset, flows)]
    followed = [reset | dict(_followers(reset, flows)) for reset in real]

    def fills_a_hole(reset: Reset) -> bool:
        densest = min(reset, key=lambda topic: (flows[topic].interval or LATEST, topic))
        return reset[densest].new["first_position"] in repeats[densest].into_holes

    return [reset for reset in followed if not fills_a_hole(reset)]


def find_stamp_resets(flows: Mapping[str, Flow]) -> list[Reset]:
    """Where log time goes on, and /clock or the stamps of most topics start again."""
    stamped = {topic: flow for topic, flow in flows.items() if flow.interval}
    falls = {
        topic: [fall for fall in _falls(flow) if _is_of_stamps_alone(fall)]
        for topic, flow in stamped.items()
    }

    def is_real(reset: Reset) -> bool:
        # Where one topic alone has stamps, only a simulator's are taken for the recording's time.
        is_shared = len(reset) > 1 or next(iter(reset.values())).old["last"] < YEAR_2000
        return CLOCK_TOPIC in reset or (is_shared and len(reset) > _dissenters(reset, stamped))

    return list(filter(is_real, _gathered(falls)))


def _falls(flow: Flow) -> Iterator[Fall]:
    stretches = flow.stretches
    if len(stretches) == 1 or flow.is_shuffled:
        return
    falling = np.flatnonzero(goes_back(stretches["last"][:-1], stretches["first"][1:]))
    for place in falling:
        yield Fall(stretches[place], stretches[place + 1])


def _is_of_stamps_alone(fall: Fall) -> bool:
    """Stamps that turn to 0 for good are not set any more, and a heap of them is no two runs."""
    log_fall = fall.old["last_log_time"] - fall.new["first_log_time"]
    has_log_fallen = log_fall > min(JITTER, fall.size // _FASTEST_SIMULATOR)
    has_lasted = fall.new["last_log_time"] - fall.old["first_log_time"] > JITTER
    return bool(fall.new["high"] and has_lasted and not has_log_fallen)


def _island_starts(flows: Mapping[str, Flow]) -> Ints:
    """The times at which messages go on after a silence of every topic that flows."""
    dense = [flow for flow in flows.values() if flow.is_dense]
    if not dense:
        return np.zeros(0, np.int64)
    ordered = np.sort(np.concatenate([flow.stretches for flow in dense]), order="low")
    distances = ordered["low"][1:] - np.maximum.accumulate(ordered["high"])[:-1]
    longest = max(NEAR, _JOINING_INTERVALS * min(flow.interval for flow in dense))
    starts: Ints = ordered["low"][1:][distances > longest]
    return starts


class _Repeats(NamedTuple):
    """One topic's falls that look like resets."""

    falls: list[Fall]
    into_holes: set[int]
    """The positions of those that only seem to, as they fill holes which its stretches bridge."""


def _repeats(flow: Flow, island_starts: Ints) -> _Repeats:
    """The falls after which a topic covers the same times again, or goes on far from them.

    The parts of a file that is out of order do neither, because they fit together.
    """
    falls = list(_falls(flow))
    stretches = flow.stretches
    starts = np.searchsorted(
        stretches["first_position"], [fall.new["first_position"] for fall in falls]
    )
    islands = np.searchsorted(island_starts, stretches["low"], "right")
    last_visits = np.zeros(len(island_starts) + 1, np.int64)
    np.maximum.at(last_visits, islands, np.arange(len(stretches)))
    repeats = _Repeats([], set())
    begin = 0
    for fall, start, end in zip(falls, starts, [*starts[1:], None], strict=False):
        run, part = stretches[begin:start], stretches[start:end]
        length = int(part["high"].max() - part["low"].min())
        if (
            fall.old["last"] < YEAR_2000
        ):  # A simulator may be reset as soon as the recording begins.
            length = min(length, int(run["high"].max() - run["low"].min()))
        is_apart = flow.is_dense and last_visits[islands[begin:start]].max() < start
        overlap = _overlap(part, run)
        hole = int(stretches["hole"][begin:end].max())
        if not is_apart and hole > max(_HOLE_INTERVALS * flow.interval, overlap // _MOST_HOLES):
            repeats.into_holes.add(int(fall.new["first_position"]))
        elif is_apart or overlap > min(JITTER, length // 2):
            repeats.falls.append(fall)
            begin = start
    return repeats


def _overlap(ours: Array, theirs: Array) -> int:
    """The longest time that two of these stretches share, or else minus their least distance."""
    theirs = theirs[np.argsort(theirs["low"])]
    reached = np.maximum.accumulate(theirs["high"])
    nearby = np.searchsorted(theirs["low"], np.stack([ours["low"], ours["high"]]), "right")
    places = np.clip(np.concatenate([nearby - 1, nearby]), 0, len(theirs) - 1)
    ends = np.minimum(ours["high"], reached[places])
    return int((ends - np.maximum(ours["low"], theirs["low"][places])).max())


def _gathered(falls: Mapping[str, list[Fall]]) -> list[Reset]:
    """The falls of all topics, grouped by the reset that they show."""
    resets: list[Reset] = []
    for topic in sorted(
        filter(falls.get, falls), key=lambda topic: (-_messages_around(falls[topic]), topic)
    ):
        firsts = [next(iter(reset.values())) for reset in resets]
        old = np.array([fall.old for fall in firsts], STRETCH)
        new = np.array([fall.new for fall in firsts], STRETCH)
        is_free = np.ones(len(firsts), bool)
        for fall in falls[topic]:
            place = _best_fit(fall, old, new, is_free)
            if place is None:
                resets.append({topic: fall})
            else:
                resets[place][topic] = fall
                is_free[place] = False
    return sorted(resets, key=lambda reset: next(iter(reset.values())).new["first_position"])


def _messages_around(falls: list[Fall]) -> int:
    return sum(int(fall.old["count"] + fall.new["count"]) for fall in falls)


def _best_fit(fall: Fall, old: Array, new: Array, is_free: Mask) -> int | None:
    """Which of the resets between these stretches a fall shows, if any."""
    at = new["first_position"]
    is_within = (fall.old["last_position"] < at) & (
        old["last_position"] < fall.new["first_position"]
    )
    is_alike = (np.abs(old["last_log_time"] - fall.old["last_log_time"]) <= NEAR) & (
        np.abs(new["first_log_time"] - fall.new["first_log_time"]) <= NEAR
    )
    places = np.flatnonzero(is_free & (is_within if (is_free & is_within).any() else is_alike))
    if not len(places):
        return None
    is_among = (fall.old["first_position"] < at) & (at < fall.new["last_position"])
    if not is_among[places].any():  # The file has one topic after another.
        return int(places[0])
    return int(places[np.argmin(np.abs(at[places] - fall.new["first_position"]))])


def _followers(reset: Reset, flows: Mapping[str, Flow]) -> Iterator[tuple[str, Fall]]:
    """The falls at a reset of topics that have too few messages to show it alone."""
    old, new = next(iter(reset.values()))
    for topic in flows.keys() - reset.keys():
        for fall in _falls(flows[topic]):
            is_before = fall.old["last_position"] < new["first_position"]
            if is_before and old["last_position"] < fall.new["first_position"]:
                yield topic, fall


def _dissenters(reset: Reset, flows: Mapping[str, Flow]) -> int:
    """How many topics would have shown a reset, and do not."""
    fall = next(iter(reset.values()))
    count = 0
    for topic, flow in flows.items():
        if (
            topic not in reset
            and not flow.is_shuffled
            and 0 < 2 * flow.interval < fall.size - JITTER
        ):
            count += _goes_on(flow.stretches, fall)
    return count


def _goes_on(stretches: Array, fall: Fall) -> bool:
    """Whether a topic flows through another's fall, or is only out of order there."""
    position = fall.new["first_position"]
    place = int(np.searchsorted(stretches["first_position"], position)) - 1
    if place < 0:
        return False
    if position < stretches["last_position"][place]:
        return bool(stretches["high"][place] - stretches["low"][place] > NEAR)
    following = stretches[place + 1 : place + 2]
    has_fallen = goes_back(stretches["last"][place], following["first"]).any()
    return bool(has_fallen and _overlap(following, stretches[: place + 1]) < 0)
