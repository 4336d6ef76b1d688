"""The watchers against plain models, for any batch boundaries."""

import statistics
from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support import SECOND, T0
from thadam_ros.checks.edges import Rivalry
from thadam_ros.checks.limits import GapWatcher, LatencyWatcher, RateWatcher
from thadam_ros.checks.numbers import NotFinite, Stillness
from thadam_ros.checks.series import Motion, Stamps
from thadam_ros.timing.gaps import Cadence, Period
from thadam_ros.timing.losses import Losses
from thadam_ros.timing.simulated import SimulatedClock

MS = 10**6
CUTS = st.lists(st.integers(0, 700), max_size=8).map(sorted)


def times_of(milliseconds):
    return T0 + np.cumsum([0, *milliseconds], dtype=np.int64) * MS


def facts(episodes):
    return episodes.count, episodes.start, episodes.end, episodes.longest


@given(st.lists(st.integers(0, 900), min_size=1, max_size=120), CUTS)
def test_rates_and_gaps_equal_a_plain_model(intervals, cuts):
    times = times_of(intervals)
    rates = RateWatcher(2 * SECOND, low=2)
    gaps = GapWatcher(T0, 500 * MS)
    for part in np.split(times, cuts):
        rates.add(part)
        gaps.add(part)
    expected = []
    for i, start in enumerate(times):
        later = [j for j, time in enumerate(times) if time >= start + 2 * SECOND]
        expected += [(j - i) * SECOND / (times[j] - start) for j in later[:1]]
    assert rates.lowest == pytest.approx(min(expected, default=np.inf))
    assert rates.highest == pytest.approx(max(expected, default=0))
    assert bool(rates.outside) == any(rate < 2 for rate in expected)
    assert gaps.gaps.count == sum(b - a > 500 * MS for a, b in pairwise(times))


STRETCHES = st.lists(
    st.tuples(st.sampled_from([100, 100, 220, 900, 4000]), st.integers(1, 90)), max_size=6
)


@given(STRETCHES, CUTS)
def test_slowdowns_and_gaps_equal_a_plain_model(stretches, cuts):
    intervals = [100] * 60 + [length for length, count in stretches for _ in range(count)]
    times = times_of(intervals)
    cadence = Cadence(Period(T0, int(times[-1])))
    for part in np.split(times, cuts):
        cadence.add(part)
    cadence.finish()
    in_drop = set()
    for i in (i for i, length in enumerate(intervals) if length > 100):
        ends = [j for j in range(i + 5, len(times)) if times[j] >= times[i] + 10 * SECOND]
        if ends and statistics.median_low(intervals[i : ends[0]]) > 100:
            in_drop |= {k for k in range(i, ends[0]) if intervals[k] > 100}
    gaps = [i for i, length in enumerate(intervals) if length > 500 and i not in in_drop]
    assert (cadence.interval, cadence.drops.count, cadence.gaps.count) == (
        100 * MS,
        len(in_drop),
        len(gaps),
    )


@given(
    st.lists(st.tuples(st.sampled_from([0, 0, 100, -300]), st.integers(1, 15)), max_size=12), CUTS
)
@example([(-300, 1)], [1])
def test_stamps_and_motion_do_not_depend_on_batches(stretches, cuts):
    steps = [step for step, count in stretches for _ in range(count)]
    stamps = times_of(steps)
    times = times_of([100] * len(steps))
    axes = np.array([np.cumsum([0, *steps]) ** 2 / 1e5] * 3)
    results = []
    for own in ([], [cut % len(times) for cut in cuts]):
        watcher, motion = Stamps(SimulatedClock()), Motion()
        for rows in np.split(np.arange(len(times)), sorted(own)):
            watcher.add(times[rows], stamps[rows])
            motion.add(times[rows], axes[:, rows])
        results.append([facts(e) for e in (watcher.backwards, watcher.frozen, motion.jumps)])
    assert results[0] == results[1]
    assert watcher.backwards.count == steps.count(-300)
    assert bool(watcher.frozen) == ("0" * 10 in "".join("1" if step else "0" for step in steps))


def test_latency_percentiles_equal_numpys():
    latencies = np.random.default_rng(1).lognormal(15, 1, 20_000).astype(np.int64)
    times = times_of([1] * (len(latencies) - 1))
    high = np.percentile(latencies, 99)
    for limit, is_over in ((high * 0.99, True), (high * 1.01, False)):
        watcher = LatencyWatcher(int(limit))
        watcher.add(times, times - latencies)
        assert watcher.is_over == is_over
    for share in (0.5, 0.99):
        assert watcher.percentile(share) == pytest.approx(np.quantile(latencies, share), rel=0.025)


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 60)), min_size=1, max_size=8), CUTS)
def test_values_that_stand_still_equal_a_plain_model(stretches, cuts):
    values = []
    for is_noisy, count in stretches:
        for _ in range(count):
            values.append((5 + (-1) ** len(values) * (1 + len(values) / 1e4)) if is_noisy else 2.5)
    times = times_of([200] * (len(values) - 1))
    watcher = Stillness(order=1)
    for rows in np.split(np.arange(len(values)), cuts):
        watcher.add(times[rows], np.array(values)[rows])
    found = set(
        np.flatnonzero([any(a <= t <= b for a, b in watcher.episodes.spans) for t in times])
    )
    start = 0
    for _, group in groupby(values):
        run = set(range(start, start + len(list(group))))
        changes = sum(a != b for a, b in pairwise(values[max(start - 21, 0) : start]))
        if len(run) > 10 and start >= 21 and changes == 20:
            assert run <= found
        elif len(run) > 10 and (start < 21 or changes < 18):
            assert not run & found
        start += len(run)


@given(st.lists(st.sampled_from([1, 1, 1, 2, 3]), min_size=250, max_size=500), CUTS)
def test_losses_nan_and_rivals_do_not_depend_on_batches(beats, cuts):
    times = times_of([50 * own for own in beats])
    is_odd = np.append(False, np.array(beats) > 1)
    poses = np.zeros((7, len(times)))
    poses[0], poses[6] = is_odd, 2
    results = []
    for own in ([], cuts):
        losses, nan, rivalry = Losses(), NotFinite(), Rivalry()
        for rows in filter(len, np.split(np.arange(len(times)), own)):
            losses.add(times[rows], times[rows])
            nan.add(times[rows], ~is_odd[rows])
            rivalry.add(times[rows], times[rows], 0 * rows, poses[:, rows])
        losses.count_waiting()
        results.append(
            [
                losses.missing,
                nan.is_habit,
                *map(facts, (losses.when, nan.after_finite, rivalry.when)),
            ]
        )
    assert results[0] == results[1]
    if beats[:200].count(1) >= 70:
        assert losses.missing == sum(beats) - len(beats)
