"""Seeded robots with several clocks, resets, stray times and dying topics.

Each message's x is the second at which it was true, counted from the start of the recording, its y
is its run, and its z its number. So any answer can be checked by looking at it.
"""

import random
from dataclasses import dataclass, field
from itertools import accumulate

from demo.circling_robot import link
from support import SECOND, T0
from support.bags import POSE, TF, message

LATENCY = 0.02
"""The most that a message takes to arrive."""


def ns(seconds):
    return round(seconds * SECOND)


@dataclass
class Topic:
    name: str
    interval: float
    offset: float | None
    """How far its computer's clock is ahead. None if it leaves its stamps at 0."""
    silence: tuple[float, float] = (0, 0)
    sent: list[tuple[int, float]] = field(default_factory=list)
    """The run and the second of each of its messages."""


class Robot:
    """Its `kind` of time is `wall`, `simulated` stamps, or simulated stamps and log times."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.kind = ("wall", "simulated", "all simulated")[seed % 3]
        self.ends = list(accumulate(rng.uniform(12, 20) for _ in range(rng.choice([1, 2, 2, 3]))))
        self.speed = rng.choice([1, 0.5, 2]) if self.kind == "simulated" else 1
        self._steps = list(accumulate([0, *(-rng.choice([4, 9, 3600]) for _ in self.ends[1:])]))
        self.leap = (0, 0)
        """When the wall clock is set forward, and how far."""
        if self.kind == "wall" and rng.random() < 0.4:
            self.leap = (self.ends[-1] - rng.uniform(3, 8), rng.choice([700, 7200, 10**7]))
        offsets = [0, 0, 0.03, 5, -5, 37, -3600] if self.kind == "wall" else [0, 0, 0, 100]
        self.topics = {
            name: Topic(name, 1 / rng.choice([10, 20, 30]), rng.choice(offsets))
            for name in ("/a", "/b", "/c", "/tf")
        }
        if rng.random() < 0.3:
            self.topics["/c"].offset = None
        for name in ("/b", "/tf"):
            if rng.random() < 0.5:
                start = rng.uniform(8, self.ends[0] - 2)
                self.topics[name].silence = (start, start + rng.choice([3, 11, 1000]))
        sent = [own for topic in self.topics.values() for own in self._messages(topic)]
        if self.kind != "wall" and rng.random() < 0.5:
            sent += self._ticks()
        self.messages = [own for _, own in sorted(sent, key=lambda pair: pair[0])]
        for _ in range(rng.choice([0, 0, 1, 3])):
            place = rng.choice([0, rng.randrange(len(self.messages))])
            time = rng.choice([0, T0 + 10**9 * SECOND])
            if time or self.kind != "all simulated":
                self.messages[place] = self.messages[place]._replace(time=time)

    def runs(self):
        return enumerate(zip([0, *self.ends], self.ends, strict=False), 1)

    def clock(self, run, second):
        """What the stamps of its first computer show."""
        if self.kind == "wall":
            leap = self.leap[1] * (second > self.leap[0])
            return T0 + ns(second) + (self._steps[run - 1] + leap) * SECOND
        return ns(0.5 + (second - [0, *self.ends][run - 1]) * self.speed)

    def log_time(self, run, second):
        return T0 + ns(second) if self.kind == "simulated" else self.clock(run, second)

    def _moments(self, interval):
        for run, (start, end) in self.runs():
            second = start + self.random.uniform(0, interval)
            while second < end - LATENCY:
                yield run, second
                second += interval

    def _ticks(self):
        for run, second in self._moments(0.05):
            time = self.log_time(run, second)
            clock = self.clock(run, second)
            yield second, message("/clock", "rosgraph_msgs/msg/Clock", time, clock=clock)

    def _messages(self, topic):
        for run, second in self._moments(topic.interval):
            if topic.silence[0] <= second < topic.silence[1]:
                continue
            arrival = second + self.random.uniform(0.8, 1) * LATENCY
            stamp = 0 if topic.offset is None else self.clock(run, second) + ns(topic.offset)
            place = {"x": second, "y": float(run), "z": float(len(topic.sent))}
            topic.sent.append((run, second))
            time = self.log_time(run, arrival)
            if topic.name == "/tf":
                edge = link(stamp, "odom", "base", place)
                yield arrival, message("/tf", TF, time, transforms=[edge])
            else:
                values = {"position": place, "orientation": {"w": 1.0}}
                header = {"stamp": stamp, "frame_id": "map"}
                yield arrival, message(topic.name, POSE, time, header=header, pose=values)
