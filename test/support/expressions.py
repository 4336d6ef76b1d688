"""Random expressions over random topics, and a plain model that answers them row by row.

A tree is a tuple: `("signal", topic, field)`, `("age", topic)`, `("number", value)`, a function's
name and its operand, or an operator and its operands.
"""

import math
import operator
from bisect import bisect_right
from functools import cache

from support import SECOND, T0
from support.bags import json_message

MS = SECOND // 1000
LENGTH = 40 * SECOND
INTERVALS = {"/a": 50 * MS, "/b": 100 * MS, "/c": None}
"""The last keeps no rate, so its samples hold for ever."""
WINDOW = 730 * MS

ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
COMPARING = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
EQUALITY = {"==": operator.eq, "!=": operator.ne}
PLAIN = {"@abs": abs, "@sqrt": math.sqrt, "@sin": math.sin, "@cos": math.cos}
REMEMBERING = ("@delta", "@integral", "@smooth(730ms)")
LIMITS = (-1.3711, 0.2137, 0.9173, 2.4913)
"""Numbers that no value is within rounding of."""


def random_topics(rng):
    """Each topic's log times and values. Steady ones fall silent once their rate is plain."""
    topics = {}
    for topic, interval in INTERVALS.items():
        if interval:
            first = rng.choice([0, 0, 10, 1300]) * MS
            silent = rng.randrange(29, 34) * SECOND
            resumes = silent + rng.choice([300, 900, 3000, 99_000]) * MS
            times = [t for t in range(first, LENGTH, interval) if not silent < t < resumes]
        else:
            times = sorted(rng.sample(range(0, LENGTH, 10 * MS), 25))
        values = [{"x": 1.0, "y": 2.0}]
        for _ in times[1:]:
            changed = {
                name: rng.choice([None, 0.0, *(rng.randrange(-12, 13) / 4 for _ in range(6))])
                for name in "xy"
            }
            values.append(
                {name: changed[name] if rng.random() < 0.3 else values[-1][name] for name in "xy"}
            )
        topics[topic] = [T0 + time for time in times], values
    return topics


def messages_of(topics):
    made = (
        json_message(topic, *sample)
        for topic, own in topics.items()
        for sample in zip(*own, strict=True)
    )
    return sorted(made, key=lambda own: own.time)


def random_value(rng, depth, topics=tuple(INTERVALS)):
    choice = rng.random() if depth else 0
    if choice < 0.15:
        return "signal", rng.choice(topics), rng.choice("xy")
    inner = random_value(rng, depth - 1, topics)
    if choice < 0.3:
        return rng.choice(list(PLAIN)), inner
    if choice < 0.5:
        return rng.choice(REMEMBERING), inner
    if choice < 0.55:
        return rng.choice([("neg", inner), ("^", inner, ("number", 2))])
    if choice < 0.65:  # The divisor is exact, so that it is 0 on both sides or on neither.
        return "/", inner, random_value(rng, 0, topics)
    other = (
        random_value(rng, depth - 1, topics)
        if choice < 0.9
        else ("number", rng.choice([-1.5, 0.75, 3.0]))
    )
    return rng.choice("+-*"), *rng.sample([inner, other], 2)


def random_condition(rng, depth):
    choice = rng.random() if depth else rng.random() * 0.4
    if choice < 0.25:
        return rng.choice(list(COMPARING)), random_value(rng, 2), ("number", rng.choice(LIMITS))
    if choice < 0.33:
        return rng.choice([*COMPARING, *EQUALITY]), random_value(rng, 0), random_value(rng, 0)
    if choice < 0.4:
        return ">", ("age", rng.choice(list(INTERVALS))), ("number", 0.425)
    if choice < 0.55:
        return "not", random_condition(rng, depth - 1)
    return rng.choice(["and", "or"]), *(random_condition(rng, depth - 1) for _ in range(2))


_TIGHTNESS = {"or": 1, "and": 2, "not": 3, "+": 5, "-": 5, "*": 6, "/": 6, "neg": 7, "^": 8}


def spelt(tree, within=0):
    """With no more parentheses than the usual order of operators needs."""
    kind, *parts = tree
    if kind in ("signal", "age", "number"):
        return {"signal": "{}.{}", "age": "{}.@age", "number": "{}"}[kind].format(*parts)
    if kind[0] == "@":
        inner = spelt(parts[0])
        return f"{inner if parts[0][0] == 'signal' else f'({inner})'}.{kind}"
    own = _TIGHTNESS.get(kind, 4)
    if len(parts) == 1:
        text = {"neg": "-", "not": "not "}[kind] + spelt(parts[0], own)
    else:
        text = f"{spelt(parts[0], own + (kind == '^'))} {kind} {spelt(parts[1], own + 1)}"
    return f"({text})" if own < within else text


def leaves(tree):
    if tree[0] in ("signal", "age"):
        return [tree]
    return [] if tree[0] == "number" else [leaf for part in tree[1:] for leaf in leaves(part)]


class Model:
    def __init__(self, topics):
        self.topics = topics
        self.end = max(times[-1] for times, _ in topics.values())
        self._history = cache(self._remembered)

    def limit(self, topic):
        return 5 * INTERVALS[topic] if INTERVALS[topic] else math.inf

    def _latest(self, topic, now):
        times = self.topics[topic][0]
        place = bisect_right(times, now) - 1
        return place if place >= 0 and now - times[place] <= self.limit(topic) else None

    def at(self, tree, now):
        kind, *parts = tree
        if kind == "number":
            return parts[0]
        if kind == "age":
            times = self.topics[parts[0]][0]
            return (now - times[bisect_right(times, now) - 1]) / SECOND if now >= times[0] else None
        if kind == "signal" or kind in REMEMBERING:
            topic = leaves(tree)[0][1]
            if (place := self._latest(topic, now)) is None:
                return None
            return (
                self.topics[topic][1][place][parts[1]]
                if kind == "signal"
                else self._history(tree)[place]
            )
        return _operated(kind, [self.at(part, now) for part in parts])

    def _remembered(self, tree):
        results = []
        known = []
        total = 0.0
        for time in self.topics[leaves(tree)[0][1]][0]:
            if (value := self.at(tree[1], time)) is None:
                results.append(None)
                continue
            if known:
                step = time - known[-1][0]
                before = known[-1][0] - known[-2][0] if known[1:] else 0
                is_break = step > 2 * SECOND and 0 < before < step // 100
                total += 0 if is_break else (value + known[-1][1]) / 2 * step / SECOND
            known.append((time, value))
            window = [own for at, own in known[-40:] if at > time - WINDOW]
            change = value - known[-2][1] if known[1:] else None
            results.append(
                {"@delta": change, "@integral": total}.get(tree[0], sum(window) / len(window))
            )
        return results

    def values(self, tree):
        return [self.at(tree, time) for time in self.topics[leaves(tree)[0][1]][0]]

    def spans(self, tree):
        """It is judged at each sample, and just after each moment at which one grows too old."""
        moments = set()
        for kind, topic, *_ in leaves(tree):
            wait = 425 * MS if kind == "age" else self.limit(topic)
            moments |= {(time, time) for time in self.topics[topic][0]}
            moments |= {
                (t + wait + 1, t + wait) for t in self.topics[topic][0] if t + wait < self.end
            }
        spans = []
        start = None
        for now, time in sorted(moments):
            is_true = self.at(tree, now) is True
            if is_true and start is None:
                start = time
            elif not is_true and start is not None:
                spans.append((start, time))
                start = None
        return spans if start is None else [*spans, (start, self.end)]


def _operated(kind, values):
    if kind in ("and", "or"):
        settling = kind == "or"
        return settling if settling in values else None if None in values else not settling
    if None in values:
        return None
    others = {"neg": operator.neg, "not": operator.not_, "^": math.pow}
    try:
        return (ARITHMETIC | COMPARING | EQUALITY | PLAIN | others)[kind](*values)
    except (ZeroDivisionError, ValueError):
        return None
