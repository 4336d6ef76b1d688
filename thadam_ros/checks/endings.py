"""Topics that end early all at once, as a simulator is paused or a robot is shut down."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from thadam_ros.checks.clocks import stamped_series
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.model.findings import Episodes, Finding, finding, format_span
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.timing.gaps import GRACE, Period

_LONGEST_SHUTDOWN = 12 * SECOND
"""Launch kills what is left after ten seconds."""
_PAUSED = "as the simulator was paused, was closed or crashed"


def stopped_clock(
    topics: Mapping[str, TopicChecks], periods: Sequence[Period]
) -> Iterator[Finding]:
    """A /clock that ends early is a pause or a crash, unless simulated stamps go on without it."""
    clock = topics.get(CLOCK_TOPIC)
    for period in periods if clock and clock.is_the_clock else ():
        own = clock and clock.periods.get(period)
        if not (own and own.cadence.ends_early):
            continue
        last = own.cadence.last
        ends = np.array([last, period.end])
        simulated = {topic: own for topic, own in topics.items() if "sim" in own.clocks}
        going_on = [
            str(one.subject)
            for one in stamped_series(simulated, period)
            if np.diff(one.offsets.stamps_at(np.minimum(ends, one.offsets.log_times[-1]))) > SECOND
        ]
        message = f"{CLOCK_TOPIC} stops {format_span(period.end - last)} before the end, "
        message += f"while the stamps of {going_on[0]} go on" if going_on else _PAUSED
        when = Episodes.of(last, period.end)
        yield finding("early_end", CLOCK_TOPIC, message, when, "error" if going_on else "warning")


def with_one_ending(
    findings: list[Finding], topics: Mapping[str, TopicChecks], period: Period
) -> list[Finding]:
    """One warning stands for the topics that a pause or a shutdown has ended.

    It was neither if an error is logged then, or if a sensor with wall-clock stamps goes on.
    """
    flows = {own: own.periods[period] for own in topics.values() if period in own.periods}
    lasts = {checks: own.flow.on_log.cadence.last for checks, own in flows.items()}
    simulated = [lasts[c] for c, own in flows.items() if c.is_steady(own) and own.flow.is_simulated]
    working = max((last for checks, last in lasts.items() if not _is_log(checks)), default=0)
    longest = min(_LONGEST_SHUTDOWN, (period.end - period.start) // 4)
    if simulated and not any(checks.is_the_clock for checks in flows):
        last = max(simulated)
        words = "every simulated topic stops {} before the end, " + _PAUSED
    elif not period.node_run and period.end - working <= longest:
        last = working
        words = "everything but the logs stops {} before the end, as it does in a shutdown"
    else:
        return findings
    ended = [
        own
        for own in findings
        if own.code in ("early_end", "tf_gap")
        and last - GRACE <= (own.start or 0) < period.end
        and (own.end or 0) >= period.judged_end
    ]
    has_failed = any(own.code == "log_error" and (own.end or 0) >= last - GRACE for own in findings)
    goes_on = any(
        checks.shape.is_sensor and own.flow.has_wall_stamps and lasts[checks] > last + GRACE
        for checks, own in flows.items()
    )
    if has_failed or goes_on or last >= period.judged_end or len({own.topic for own in ended}) < 2:
        return findings
    message = words.format(format_span(period.end - last))
    ending = finding("early_end", None, message, Episodes.of(last, period.end), "warning")
    return [*(own for own in findings if own not in ended), ending]


def _is_log(checks: TopicChecks) -> bool:
    return bool(checks.shape.log) or checks.topic.endswith(("_event", "_events"))
