"""Noticing that a steady topic has stopped, with no rule to say what its rate is."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from thadam_ros.checks.cadence import Cadence
from thadam_ros.checks.findings import Finding, finding, format_rate, format_span
from thadam_ros.checks.options import Rules
from thadam_ros.checks.periods import Period
from thadam_ros.checks.shapes import TableShape
from thadam_ros.checks.topics import is_steady
from thadam_ros.engine.watch.raw import RawRows
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, nanoseconds
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import SECOND

STOPPED_SECONDS = 10.0
_SHORTEST_FLOW = 4 * SECOND
"""A flow that is briefer is a burst, however even it is."""
_KEPT_TIMES = 4000


class _History:
    """A topic's latest log times and its last message. It is judged once in each silence."""

    def __init__(self) -> None:
        self.times: deque[Ints] = deque()
        self.count = 0
        self.last: tuple[Channel, bytes] | None = None
        self.is_judged = False
        self.steady: Cadence | None = None

    def add(self, times: Ints, channel: Channel, payload: bytes) -> None:
        self.times.append(times)
        self.count += len(times)
        while self.count - len(self.times[0]) >= _KEPT_TIMES:
            self.count -= len(self.times.popleft())
        self.last = channel, payload
        self.is_judged = False

    def judge(self, now: int, grace: int) -> Cadence | None:
        """Its cadence, if `check` would call it steady in a recording that ended now."""
        if not self.is_judged:
            self.is_judged = True
            times = np.maximum.accumulate(np.concatenate(self.times))
            cadence = Cadence(Period(int(times[0]), now, grace))
            cadence.add(times)
            cadence.finish()
            has_flowed = cadence.interval and _has_flowed(times, cadence.longest_allowed)
            self.steady = cadence if has_flowed and self._is_steady(cadence) else None
        return self.steady

    def _is_steady(self, cadence: Cadence) -> bool:
        assert self.last
        channel, payload = self.last
        schemas = [pa.schema([])]

        def choose_none(schema: pa.Schema) -> Sequence[str]:
            schemas.append(schema)
            return ()

        has_stamps = False
        with suppress(ThadamError):  # Its timing alone must then do.
            batch = MessageBatch.of([channel], [0], [payload], [cadence.last], [0])
            for rows in RawRows(channel.topic, Definitions(), choose_none).rows(batch):
                has_stamps = bool(nanoseconds(rows["_header_time"]).any())
        return is_steady(channel.topic, TableShape(schemas[-1]), cadence, has_stamps)


def _has_flowed(times: Ints, longest_interval: int) -> bool:
    stretches = np.split(times, np.flatnonzero(np.diff(times) > longest_interval) + 1)
    return any(own[-1] - own[0] >= _SHORTEST_FLOW or len(own) >= _KEPT_TIMES for own in stretches)


class Stops:
    """Keeps a little of each topic's past, and looks at it only once that has fallen silent."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._topics: dict[str, _History] = {}

    def add(self, times: Ints, channel: Channel, last_payload: bytes) -> None:
        """Take in the log times of a channel's next messages."""
        if channel.topic not in self._topics:
            self._topics[channel.topic] = _History()
        self._topics[channel.topic].add(times, channel, last_payload)

    def findings(self, now: int, silences: Mapping[str, float]) -> Iterator[Finding]:
        """The steady topics that have stopped. `silences` has the seconds since each was heard."""
        for topic, history in self._topics.items():
            is_silent = silences.get(topic, 0) > STOPPED_SECONDS
            cadence = history.judge(now, self._rules.grace) if is_silent else None
            if cadence and cadence.interval and now - cadence.last > cadence.longest_allowed:
                message = (
                    f"{topic} ({format_rate(SECOND / cadence.interval)}) has been silent for "
                    f"{format_span(now - cadence.last)}; check its publisher, or list it under "
                    "ignore"
                )
                # It will be the one or the other, by whether the topic comes back.
                found = [finding(code, topic, message) for code in ("early_end", "gap")]
                if not any(map(self._rules.ignores, found)):
                    yield found[0]
