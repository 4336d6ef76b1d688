"""How the tests share a machine: a pytest plugin.

Live tests mostly wait, so they run in a few lanes, side by side. Each lane has a worker, a /dev/shm
and ROS domains of its own. Domains alone would not keep them apart: a node that starts repairs
every port in /dev/shm, even one that a test has just broken. The other tests give way to them, and
use the processor while they wait.
"""

import os
import shlex
import sys

import pytest

from support import ROOT, shared_memory
from support.sweeps import is_sweep

LANES = 3
DOMAINS = range(20, 20 + 16 * LANES)
"""A multiple of `LANES` in number, so that a domain belongs to one lane."""
_DOMAIN = pytest.StashKey[int]()
# Workers inherit this. Two runs on one machine then begin at different domains.
_FIRST = int(os.environ.setdefault("THADAM_TEST_RUN", str(os.getpid())))


def pytest_configure(config):
    if config.getoption("numprocesses", None) and config.getoption("dist") != "loadgroup":
        raise pytest.UsageError("-n needs --dist loadgroup, to keep tests that use DDS apart")
    config.option.loadscopereorder = False  # The lanes come first, as they take longest.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    for spec in specs:
        spec.python = shlex.join([sys.executable, "-I", shared_memory.__file__])


def is_live(item):
    return (
        "robot" in getattr(item, "fixturenames", ())
        or item.path.is_relative_to(ROOT / "test/ros")
        or bool(item.get_closest_marker("live"))
    )


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in this same hook.
def pytest_collection_modifyitems(config, items):
    for number, item in enumerate(filter(is_live, items), _FIRST):
        item.stash[_DOMAIN] = DOMAINS[number % len(DOMAINS)]
    if hasattr(config, "workerinput"):
        items.sort(key=is_live, reverse=True)
        for item in items:
            if group := _group_of(item):
                item.add_marker(pytest.mark.xdist_group(group))


def _group_of(item):
    """Tests of one group run on one worker. Those of a file do, to share its fixtures."""
    if is_live(item):
        return f"live{item.stash[_DOMAIN] % LANES if shared_memory.is_private() else 0}"
    return None if is_sweep(item) else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    os.environ["ROS_DOMAIN_ID"] = str(item.stash.get(_DOMAIN, DOMAINS.start - 1))
    if hasattr(item.config, "workerinput") and not is_live(item):
        os.nice(19)  # For good: no live test comes after this one.
