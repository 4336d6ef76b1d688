"""Checks on a recording's clocks: topics whose stamps are on another than the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from thadam_ros.checks.series import Subject
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.datasets.fields import DOMAINS
from thadam_ros.model.findings import Episodes, Evidence, Finding, finding
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import is_tf_topic
from thadam_ros.timing.gaps import Period
from thadam_ros.timing.offsets import SHARED_WITHIN, Offsets, describe_distance

_CLOCK_NAMES = {"utc": "wall-clock time", "sim": "simulated time", "unknown": "another clock"}
_FEWEST_STAMPS = 5
_FURTHEST_AHEAD = SECOND // 4
"""No delay makes a stamp later than its message's arrival, so less is needed to show that."""


class _Stamped(NamedTuple):
    """One series in one period."""

    subject: Subject
    offsets: Offsets


def mixed_clocks(topics: Mapping[str, TopicChecks], periods: Sequence[Period]) -> Iterator[Finding]:
    """The topics whose stamps are of another kind than most, or are of that kind and offset."""
    stamped = {
        topic: checks
        for topic, checks in topics.items()
        if checks.clocks and not checks.is_event_driven and not checks.shape.diagnostic
    }
    offset = [found for period in periods for found in _offsets(stamped_series(stamped, period))]
    votes = Counter(clock for checks in stamped.values() for clock in checks.clocks)
    usual = max(DOMAINS, key=votes.__getitem__)
    told = set()
    for topic, checks in stamped.items():
        for clock in sorted(checks.clocks.keys() - {usual}):
            if "sim" in (clock, usual) or all(found.topic != topic for found in offset):
                told.add(topic)
                or_else = " or time since a boot" * (clock == "sim")
                message = (
                    f"{topic} has stamps on {_CLOCK_NAMES[clock]}{or_else}, "
                    f"and most of the recording is on {_CLOCK_NAMES[usual]}"
                )
                when = checks.clocks[clock]
                beside = [name for name, own in stamped.items() if own.clocks.keys() == {usual}][:1]
                yield finding(
                    "mixed_clocks", topic, message, when, evidence=Evidence("offsets", names=beside)
                )
    yield from (found for found in offset if found.topic not in told)


def stamped_series(topics: Mapping[str, TopicChecks], period: Period) -> list[_Stamped]:
    """Stamps that go back or stand still have their own findings."""
    return [
        _Stamped(checks.subject(key), offsets)
        for checks in topics.values()
        for key, series in (
            checks.periods[period].series if period in checks.periods else {}
        ).items()
        if series.stamps.count >= _FEWEST_STAMPS
        and not (series.stamps.backwards or series.stamps.frozen)
        and (offsets := series.offsets.offsets()).shows_clock
    ]


def _offsets(series: Sequence[_Stamped]) -> Iterator[Finding]:
    if len(series) < 2:
        return
    reference = _on_the_usual_clock(series)
    by_topic: dict[str, list[tuple[_Stamped, int]]] = {}
    for own in series:
        if (distance := _distance(own, reference.offsets)) is not None:
            by_topic.setdefault(own.subject.topic, []).append((own, distance))
    for topic, ((first, distance), *others) in by_topic.items():
        is_whole = 1 + len(others) == sum(own.subject.topic == topic for own in series)
        more = f" and {len(others):,} more" * bool(others)
        ours = f"the stamps of {topic if is_whole else f'{first.subject}{more}'}"
        message = describe_distance(
            ours, f"those of the rest, such as {reference.subject}", distance
        )
        times = first.offsets.log_times
        differences = first.offsets.stamps_at(times) - reference.offsets.stamps_at(times)
        apart = times[2 * differences * np.sign(distance) > abs(distance)]
        when = Episodes.of(*(apart if len(apart) else times)[[0, -1]])
        evidence = Evidence(
            "offsets", first.subject.table, first.subject.series, [reference.subject.topic]
        )
        yield finding("mixed_clocks", topic, message, when, evidence=evidence)


def _on_the_usual_clock(series: Sequence[_Stamped]) -> _Stamped:
    """A typical one on the clock that most topics have. Log time has a vote, and settles a tie."""
    longest = max(
        series, key=lambda own: (own.offsets.is_unbroken, int(np.ptp(own.offsets.log_times)))
    )
    places = np.array([int(np.median(own.offsets.differences(longest.offsets))) for own in series])
    topics = np.unique([own.subject.topic for own in series], return_inverse=True)[1]

    is_on_log = [
        Offsets.of_log_time(own.offsets).distance_from(own.offsets) is None for own in series
    ]

    def votes(number: int) -> tuple[int, bool]:
        agreeing = topics[np.abs(places - places[number]) <= SHARED_WITHIN]
        return len(np.unique(agreeing)) + is_on_log[number], is_on_log[number]

    winner = max(range(len(series)), key=votes)
    members = np.flatnonzero(np.abs(places - places[winner]) <= SHARED_WITHIN)
    middle = np.median(places[members])

    def merit(number: int) -> tuple[bool, bool, bool, float]:
        offsets = series[number].offsets
        is_not_ahead = not is_on_log[number] or offsets.usual <= _FURTHEST_AHEAD
        lasts = 2 * np.ptp(offsets.log_times) > np.ptp(longest.offsets.log_times)
        return offsets.is_unbroken, is_not_ahead, bool(lasts), -abs(places[number] - middle)

    return series[max(map(int, members), key=merit)]


def _distance(own: _Stamped, reference: Offsets) -> int | None:
    distance = own.offsets.distance_from(reference)
    if distance is not None:
        return distance
    # Localisers date their transforms ahead on purpose.
    may_be_ahead = abs(reference.usual) < _FURTHEST_AHEAD and not is_tf_topic(own.subject.topic)
    if may_be_ahead and own.offsets.usual > _FURTHEST_AHEAD:
        ahead = int(np.median(own.offsets.differences(reference)))
        return ahead if ahead > _FURTHEST_AHEAD else None
    return None
