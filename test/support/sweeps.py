"""Choosing how much of a large set of cases a run covers."""

import random


def sample(cases, count, seed):
    """`count` of the cases in their order, always with the first and the last."""
    cases = list(cases)
    if len(cases) <= max(count, 2):
        return cases
    inner = random.Random(seed).sample(range(1, len(cases) - 1), max(count - 2, 0))
    return [cases[0], *(cases[index] for index in sorted(inner)), cases[-1]]


def chosen(config, cases, count, seed):
    """Every case with --exhaustive, and else a sample that is the same in every run."""
    return list(cases) if config.getoption("exhaustive") else sample(cases, count, seed)


def is_sweep(item):
    """Whether a test asks for a fixture by which --exhaustive makes it longer."""
    return not {"sweep", "exhaustive"}.isdisjoint(getattr(item, "fixturenames", ()))
