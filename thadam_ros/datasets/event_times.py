"""Judging event times: which clock each is on, and which are missing or too far off."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.datasets.options import Time
from thadam_ros.messages.view import Pointer
from thadam_ros.model.arrays import Ints, Mask, labels
from thadam_ros.model.times import DAY, YEAR_2000

DOMAINS = ("utc", "sim", "unknown")
_UTC, _SIM, _UNKNOWN = range(len(DOMAINS))
_BARE_STAMP = Pointer(("stamp",))
"""ROS itself leaves this at zero in /parameter_events, until a node has heard /clock."""


class RawTimes(NamedTuple):
    """Each row's event time as it was read."""

    values: Ints
    absent: Mask
    are_stamps: bool = False
    """Whether they are ROS stamps, for which 0 may mean that none was set."""


class EventTimes(NamedTuple):
    """Each row's event time and its `_time_domain`, and what is wrong with it."""

    values: Ints
    domains: pa.Array
    missing: Mask
    skewed: Mask


def guess_domains(times: Ints, log_times: Ints) -> Ints:
    """For each time, the place in DOMAINS of the clock that it appears to be on."""
    is_near = np.abs(times - log_times) <= DAY
    return np.where(times < YEAR_2000, _SIM, np.where(is_near, _UTC, _UNKNOWN))


def judge(rule: Time, raw: RawTimes, log_times: Ints, static: Mask) -> EventTimes:
    """Apply a dataset's `time` rule. A `static` row holds for all time, so is never late."""
    is_auto = rule.domain == "auto"
    values = raw.values
    missing = raw.absent
    if raw.are_stamps and (is_auto or rule.domain == "utc"):
        unset = (values == 0) & ~missing
        is_optional = static
        if is_auto:
            unset &= log_times >= YEAR_2000  # A simulation does begin at zero.
            is_optional = static | (rule.field == _BARE_STAMP)
        values = np.where(unset & is_optional, log_times, values)
        missing = missing | (unset & ~is_optional)

    if is_auto:
        codes = guess_domains(np.where(missing, log_times, values), log_times)
        domains = labels(DOMAINS, codes)
        on_wall_clock = codes != _SIM
    else:
        domains = labels([rule.domain], np.zeros(len(values), np.int32))
        on_wall_clock = np.full(len(values), rule.domain == "utc")

    skewed = np.zeros(len(values), bool)
    if rule.max_skew is not None:
        is_far = (values > log_times + rule.max_skew) | (values < log_times - rule.max_skew)
        skewed = is_far & on_wall_clock & ~missing & ~static
    return EventTimes(values, domains, missing, skewed)
