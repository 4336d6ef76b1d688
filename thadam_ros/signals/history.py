"""The functions that need a series' earlier samples. No result depends on where batches end."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import (
    Array,
    Ints,
    Mask,
    is_null,
    nullable,
    to_numpy,
)
from thadam_ros.model.times import DAY, SECOND
from thadam_ros.signals.calls import Call
from thadam_ros.signals.geometry import short_way
from thadam_ros.timing.offsets import SHARED_WITHIN

LONGEST_WINDOW = 3600 * SECOND
MAX_SMOOTHED = 100_000
"""The most samples that a mean is taken of."""
_BREAK_FACTOR = 100
_LONGEST_HELD = 30 * DAY
"""A longer step is a clock that was set from 1970."""


def _with_previous(series: Array, memory: list[Any], slot: int) -> tuple[Array, Array]:
    """Each sample and the one before it. The very first stands for its own."""
    if not len(series):
        return series, series
    if len(memory) <= slot:
        memory.append(series[0].item())
    previous = np.concatenate([np.array([memory[slot]], series.dtype), series[:-1]])
    memory[slot] = series[-1].item()
    return series, previous


def _spread(values: Array, rows: Mask) -> pa.Array:
    result = np.full(len(rows), np.nan)
    result[rows] = values
    return nullable(result, ~np.isfinite(result))


def exact_difference(now: Array, before: Array) -> Array:
    """That of 64-bit integers of one type, which no float might hold, as floats."""
    distance = (np.maximum(now, before) - np.minimum(now, before)).view(np.uint64)
    difference: Array = np.where(now < before, -1.0, 1.0) * distance
    return difference


def _changes(call: Call, rows: Mask) -> Array:
    """Each of these samples less the one before."""
    column = call.members[""]
    if column.type in (pa.int64(), pa.uint64()):
        return exact_difference(*_with_previous(to_numpy(column)[rows], call.memory, 0))
    now, before = _with_previous(to_numpy(call.number())[rows], call.memory, 0)
    return short_way(now - before, call.angle.turn) if call.angle.wraps else now - before


def delta(call: Call) -> pa.Array:
    """The change since the sample before."""
    valid = np.isfinite(to_numpy(call.number(), np.nan))
    is_first = not call.memory
    change = _changes(call, valid)
    change[: int(is_first)] = np.nan
    return _spread(change, valid)


def _timed(call: Call) -> Mask:
    """The samples that have a finite value and an event time."""
    timed: Mask = np.isfinite(to_numpy(call.number(), np.nan)) & ~is_null(call.event_time)
    return timed


def _seconds(call: Call, rows: Mask, holds: bool = False) -> Array:
    """The time from the sample before each of these, or NaN. It has slots 1 and 2 of the memory."""
    time, earlier = _with_previous(to_numpy(call.event_time)[rows], call.memory, 1)
    step, step_before = _with_previous(time - earlier, call.memory, 2)
    # So long a step is an outage or a clock that was set, and says nothing of the rate now.
    is_break = (step > SHARED_WITHIN) & (step_before > 0) & (step // _BREAK_FACTOR > step_before)
    is_break = step > _LONGEST_HELD if holds else is_break
    return np.where((step > 0) & ~is_break, step / SECOND, np.nan)


def derivative(call: Call) -> pa.Array:
    """That change for each second."""
    valid = _timed(call)
    return _spread(_changes(call, valid) / _seconds(call, valid), valid)


def integral(call: Call) -> pa.Array:
    """The area under the samples, by the trapezoid rule. A break adds nothing.

    True and false hold until the next sample, as they may be sent only when they change.
    """
    valid = _timed(call)
    holds = call.members[""].type == pa.bool_()
    now, before = _with_previous(to_numpy(call.number())[valid], call.memory, 0)
    seconds = _seconds(call, valid, holds)
    areas = np.where(np.isnan(seconds), 0, (before if holds else (now + before) / 2) * seconds)
    totals = np.cumsum(np.append(sum(call.memory[3:]), areas))[1:]
    if len(totals):
        call.memory[3:] = [float(totals[-1])]
    return _spread(totals, valid)


def smooth(call: Call) -> pa.Array:
    """The mean over the last `duration`. A direction is averaged as it turns."""
    valid = _timed(call)
    if not valid.any():
        return pa.nulls(len(valid), pa.float64())
    values = to_numpy(call.number())[valid]
    times = to_numpy(call.event_time)[valid]
    last_time, last_angle, old_clock, old_values = call.memory or (times[0], [], [], [])
    if call.angle.wraps:
        values = _unwrapped(values, last_angle, call.angle.turn)
    # Its own clock never goes back. A step back by more than the window empties that.
    steps = np.diff(times, prepend=last_time)
    steps = np.where(np.abs(steps) > call.duration, call.duration, np.maximum(steps, 0))
    clock = np.append(np.array(old_clock, np.int64), np.cumsum(steps))
    values = np.append(old_values, values)
    ends = np.arange(len(old_clock), len(clock))
    starts = np.searchsorted(clock, clock[ends] - call.duration, "right")
    counts = ends + 1 - starts
    first = max(starts[-1], len(clock) - MAX_SMOOTHED - 1)
    call.memory[:] = int(times[-1]), last_angle, clock[first:] - clock[-1], values[first:].copy()
    means = _trailing_sums(values, ends, np.minimum(counts, MAX_SMOOTHED)) / counts
    means[counts > MAX_SMOOTHED] = np.nan
    return _spread(short_way(means, call.angle.turn) if call.angle.wraps else means, valid)


def _trailing_sums(values: Array, ends: Ints, counts: Ints) -> Array:
    """The sum of so many values up to each end, from sums of 1, 2, 4 and so on.

    Nothing is subtracted, so an outlier spoils only the windows that it is in.
    """
    totals = np.zeros(len(ends))
    for bit in range(int(counts.max()).bit_length()):
        size = 1 << bit
        takes = (counts & size) > 0
        totals += np.where(takes, values[ends], 0)
        ends = np.maximum(ends - size * takes, 0)
        values = np.append(values[:size], values[size:] + values[:-size])
    return totals


def _unwrapped(angles: Array, memory: list[Any], turn: float) -> Array:
    now, before = _with_previous(angles, memory, 0)
    turns = sum(memory[1:]) - np.cumsum(np.round((now - before) / turn))
    if len(turns):
        memory[1:] = [float(turns[-1])]
    unwrapped: Array = now + turn * turns
    return unwrapped


def unwrap(call: Call) -> pa.Array:
    """An angle without its jumps of a whole turn."""
    values = to_numpy(call.number(), np.nan)
    valid = np.isfinite(values)
    return _spread(_unwrapped(values[valid], call.memory, call.angle.turn), valid)
