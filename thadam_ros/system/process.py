"""The process: its settings, its optional packages, its share of a core, and how it stops.

The settings are for a process that is all ours. The Python API leaves its host's alone.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import math
import os
import resource
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

from thadam_ros.model.errors import ThadamError

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_GLIBC_OPTIONS = {_M_TRIM_THRESHOLD: 64 * 2**20, _M_MMAP_THRESHOLD: 32 * 2**20, _M_ARENA_MAX: 1}
_WANTED_OPEN_FILES = 16_384
_FREE_SECONDS = 0.01
"""A search that costs less needs no rest."""


def prepare_process() -> None:
    """Tune this process for batch work. Call it before NumPy and Arrow are imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    _tune_allocator()
    # Imports make many objects and no garbage, and batches make few objects at all.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    # Each table may hold a file open, and a bag can have thousands of topics.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _WANTED_OPEN_FILES))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))


def import_arrow_without_pandas() -> None:
    """Save the third of a second that pyarrow would spend importing pandas.

    It looks for pandas once, at its first array, to learn whether arguments may be Series.
    Afterwards pandas can be imported as usual.
    """
    import pyarrow as pa

    class NoPandas:
        """An import finder that makes pandas look absent."""

        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name=name)

    sys.meta_path.insert(0, NoPandas)
    pa.array([0])
    sys.meta_path.remove(NoPandas)


def prepare_worker() -> None:
    """Leave Ctrl-C to the parent process, and end with it even if it is killed."""
    import multiprocessing

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def favour_latency() -> None:
    """Keep any thread from waiting long for the GIL. Call it once the node has started."""
    gc.freeze()
    sys.setswitchinterval(0.001)


def _tune_allocator() -> None:
    """Have glibc keep its pages from one batch to the next, in one heap for all threads.

    Arrow stays on its own allocator: its aligned blocks fragment this heap without bound.
    """
    with suppress(AttributeError, OSError):
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in _GLIBC_OPTIONS.items():
            mallopt(option, value)


@contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Turn SIGINT, SIGTERM and SIGHUP into `stop`, so that work in hand can be committed."""

    def request_stop(*_: object) -> None:
        # This runs on the main thread, which may be holding the event's lock at that moment.
        threading.Thread(target=stop.set).start()

    previous = {}
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])):
        previous[number] = signal.signal(number, request_stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class OutOfTimeError(Exception):
    """Some work was given up at the deadline, and is left for the next start."""


class Deadline:
    """When work must stop, because the process must end. Any thread may set it."""

    def __init__(self) -> None:
        self._at = math.inf

    def set(self, seconds: float) -> None:
        """Allow this much more time."""
        self._at = time.monotonic() + seconds

    @property
    def has_passed(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() > self._at


def import_extra(module: str, requirement: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ThadamError(
            f"{purpose} needs a package that is missing ({error}); "
            f"install it with: {_install_command(requirement)}"
        ) from error


def _install_command(requirement: str) -> str:
    """For this very Python. ROS's compiled packages break if pip changes NumPy under them."""
    numpy = f"numpy=={importlib.import_module('numpy').__version__}"
    return shlex.join([sys.executable, "-m", "pip", "install", requirement, numpy])


class Rest:
    """A pause after each search, `factor` times as long as the search's CPU time.

    Time spent waiting does not count, so one stall of the disk does not put off the next search.
    """

    def __init__(self, factor: int) -> None:
        self._factor = factor
        self._until = 0.0

    @property
    def is_over(self) -> bool:
        """Whether the next search may begin."""
        return time.monotonic() >= self._until

    @contextmanager
    def after(self) -> Iterator[None]:
        """Measure the search in the block, and rest from its end."""
        began = time.thread_time()
        yield
        cost = time.thread_time() - began - _FREE_SECONDS
        self._until = time.monotonic() + self._factor * cost

    def end(self) -> None:
        """Let the next search begin at once."""
        self._until = 0.0
