"""Seeded recordings in which nothing is wrong, though much is uneven."""

import math
import random
from collections import defaultdict
from itertools import accumulate

import numpy as np

from demo.circling_robot import link
from support import T0
from support.bags import JOINTS, TF, message
from support.sensors import IMU, ODOMETRY, VENDOR, made, ns

CLOCK = "rosgraph_msgs/msg/Clock"
KINDS = ("wall", "/clock", "/clock", "simulated stamps", "all simulated")


class Healthy:
    """A robot, or a simulator that changes speed and pauses. Some of its nodes are on wall timers.

    `kind` says what shows the simulator's time. Each of its `stages` has seconds and a speed.
    If they are given, no node starts late.
    """

    def __init__(self, seed, kind=None, stages=None):
        self.random = rng = random.Random(seed)
        self.kind = kind or KINDS[seed % len(KINDS)]
        self._is_staged = bool(stages)
        self.stages = stages or self._stages()
        self._walls = [0, *accumulate(length for length, _ in self.stages)]
        self._sims = [0, *accumulate(length * speed for length, speed in self.stages)]
        self._origin = T0 if self.kind == "wall" else ns(rng.choice([0.5, 100]))
        self._jitter = rng.choice([0.0005, 0.003, 0.008])
        self._sent = []
        self._arrivals = defaultdict(float)
        self._parks_at = rng.uniform(0.4, 1.2) * self._sims[-1]
        self._add_sensors()
        self._add_wall_timers()
        if self.kind in ("/clock", "all simulated"):
            self._add_clock()
        self.messages = [own for _, own in sorted(self._sent, key=lambda pair: pair[0])]

    def _stages(self):
        rng = self.random
        if self.kind == "wall":
            return [(rng.uniform(15, 35), 1)]
        stages = [(rng.uniform(7, 12), rng.choice([1, 1, 0.5]))]
        for _ in range(rng.choice([1, 2])):
            stages += [(rng.uniform(0.5, 15), 0)] if rng.random() < 0.6 else []
            stages.append((rng.uniform(5, 16), rng.choice([0.2, 0.4, 0.5, 1, 2])))
        if self.kind == "/clock" and rng.random() < 0.3:
            stages.insert(rng.choice([0, len(stages)]), (rng.uniform(3, 8), 0))
        return stages

    def shuffled(self):
        """Its messages as a file has them whose splits or chunks are in any order, or nearly right."""
        rng = self.random
        cuts = sorted(rng.sample(range(len(self.messages)), rng.choice([1, 2, 7, 30, 200])))
        parts = [self.messages[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        reach = rng.choice([3, 1000, 1000])
        order = sorted(range(len(parts)), key=lambda place: place + rng.uniform(0, reach))
        return [own for place in order for own in parts[place]]

    def _sim(self, wall):
        return float(np.interp(wall, self._walls, self._sims))

    def _send(self, topic, kind, wall, sim, numbers=(), delay=0.0, frame="base"):
        arrival = wall + delay + self.random.uniform(0, self._jitter)
        arrival = self._arrivals[topic, frame] = max(arrival, self._arrivals[topic, frame] + 1e-6)
        is_simulated = self.kind == "all simulated"
        time = self._origin + ns(self._sim(arrival)) if is_simulated else T0 + ns(arrival)
        own = made(topic, kind, time, self._origin + ns(sim), numbers, frame)
        self._sent.append((arrival, own))

    def _ticks(self, rate, may_start_late=True):
        """The wall time and the simulated time of each tick of a timer that the simulator drives."""
        is_late = may_start_late and not self._is_staged and self.random.random() < 0.3
        start = self.random.uniform(0, 0.3 * self._sims[-1] if is_late else 1 / rate)
        sims = np.arange(start, self._sims[-1], 1 / rate)
        return zip(np.interp(sims, self._sims, self._walls).tolist(), sims.tolist(), strict=True)

    def _add_sensors(self):
        rng = self.random
        for wall, sim in self._ticks(rng.choice([20, 30, 50]), may_start_late=False):
            self._send("/imu", IMU, wall, sim, [rng.gauss(mean, 0.02) for mean in (0, 0, 9.8)])
        for wall, sim in self._ticks(rng.choice([10, 20])):
            driven = min(sim, self._parks_at)
            noise = rng.gauss(0, 0.002) * (sim < self._parks_at)
            speed = (0.5 + noise) * (sim < self._parks_at)
            self._send("/odom", ODOMETRY, wall, sim, (driven / 2, 1 + noise, speed))
            turn = (math.sin(driven / 5), math.cos(driven / 5))
            self._send("/tf", TF, wall, sim, (driven / 2, 1 + noise, *turn), frame="odom>base")
            self._send("/joint_states", JOINTS, wall, sim, turn)
        for wall, sim in self._ticks(5):
            self._send("/tf", TF, wall, sim + 0.5, (sim // 4 / 10,), frame="map>odom")
        heap = rng.choice([0.001, 0.001, 0.1])
        for wall, sim in self._ticks(15):
            kind = "sensor_msgs/msg/CompressedImage"
            self._send("/camera", kind, wall, sim, delay=0.05 + -wall % heap)
        for wall, sim in self._ticks(10):
            self._send("/vendor", VENDOR, wall, sim)
        period = rng.uniform(0.03, 0.1) * self._sims[-1]
        for wall, sim in self._ticks(10, may_start_late=False):
            goal = math.nan if sim // period % 2 else sim
            self._send("/fmu/out/attitude", "geometry_msgs/msg/Vector3Stamped", wall, sim, (goal,))
        mount = link(0, "base", "laser", {"z": 0.2})
        time = self._origin if self.kind == "all simulated" else T0
        self._sent.append((0, message("/tf_static", TF, time, transforms=[mount])))

    def _add_wall_timers(self):
        rng = self.random
        for start in sorted(rng.uniform(0, self._walls[-1]) for _ in range(rng.randint(0, 3))):
            length = rng.uniform(0.5, 6)
            for wall in np.arange(start, min(start + length, self._walls[-1]), 0.05).tolist():
                self._send("/cmd_vel", "geometry_msgs/msg/Twist", wall, 0, (0.5,))
        if self.kind != "all simulated":
            for wall in np.arange(rng.uniform(0, 1.5), self._walls[-1], 0.1).tolist():
                self._send("/cpu_load", "std_msgs/msg/Float64", wall, 0, (rng.random(),))
                kind = "sensor_msgs/msg/Temperature"
                self._send("/temperature", kind, wall, self._sim(wall), (rng.gauss(20, 0.1),))

    def _add_clock(self):
        ticks = list(self._ticks(self.random.choice([10, 50]), may_start_late=False))
        if self.random.random() < 0.5:  # Some simulators go on sending it while they are paused.
            for (length, speed), start in zip(self.stages, self._walls, strict=False):
                walls = np.arange(start, start + length * (not speed), 0.1).tolist()
                ticks += [(wall, self._sim(wall)) for wall in walls]
        for wall, sim in sorted(ticks):
            self._send("/clock", CLOCK, wall, sim)
