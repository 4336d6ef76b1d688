"""Repairing Fast DDS's shared-memory ports, where a crash would leave the node hung or silent.

A port is a file through which a process receives messages, and a restarted one gets the same name.
Fast DDS recovers from most crashes by itself, but not from these:

- A process killed while creating a port leaves the file unfinished. Whoever opens it next waits
  for ever.
- A restarted process replaces its port, but publishers keep to the old file until their watchdog
  marks it as broken. It never does if the reader died neither waiting for a message nor handling
  one.
- While a port has no reader, publishers create and delete it for every message (from 2.6.6). They
  may delete the one that a reader has just opened.

In the last two, a file that has lost its name is still in use. Clearing the flag that the watchdog
would clear makes both sides open the name again.
"""

from __future__ import annotations

import ctypes
import logging
import os
import platform
import re
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_size_t, c_void_p
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rclpy.utilities import get_rmw_implementation_identifier

from thadam_ros.system.text import decode_text, read_yaml
from thadam_ros.wal.spool import SHARED_MEMORY

log = logging.getLogger(__name__)

_NAME = r"fast(?:rtps|dds)_port(\d+)"
_NAMELESS = re.compile(rf"(\w+)-(\w+) rw-s .* {SHARED_MEMORY}/{_NAME} \(deleted\)".encode())
_CREATION_SECONDS = 1.0
"""Creating a port takes about a millisecond."""
_POLL_SECONDS = 0.005
_START_TIME_FIELD = 19
"""In /proc/PID/stat, counted from after the command's name."""
_START_SECONDS = 0.015
"""The kernel rounds a start time down to a tick, and no process makes a port this soon."""
# Boost keeps a segment's state in its first word, and waits while that is below these.
_FINISHED = 2
_CORRUPTED = 3
_MAX_HELD = 500
"""This leaves half of the usual limit on open files."""
_MREMAP_MAYMOVE = 1
_MAP_FAILED = c_void_p(-1).value

# Fast DDS's PortNode, which is alike from 2.6 to 3.6. A file that differs is left alone.
_LAYOUT = b"port_node_abi5"
_MAX_BYTES = 2**20
TESTED_MACHINE = "x86_64"
"""Two pthread mutexes come before the fields below, and their size depends on the machine."""
_NUMBER_AT = 276
_FLAGS_AT = 300
_IS_OK = 1
_IS_READ = 4
REPAIR_PARAMETER = "fastdds_repair"
_OFF = ("false", "no", "n", "off")


class _MappedPort(NamedTuple):
    """A port in this process's memory."""

    address: int
    size: int
    number: int


@contextmanager
def taking_over_ports(folder: Path = SHARED_MEMORY) -> Iterator[list[Path]]:
    """Repair the ports that a crash left, around the creation of the process's first node.

    It gives the files that it deleted, for the node to log. Other users' ports are never touched.
    """
    removed: list[Path] = []
    with ExitStack() as afterwards:
        for fd, number in islice(_finished_ports(folder, removed), _MAX_HELD):
            afterwards.callback(os.close, fd)
            afterwards.callback(_mark_if_replaced, fd, number)
        yield removed


def repair_open_ports() -> None:
    """Have Fast DDS reopen each port that this process has mapped and that has lost its name."""
    with suppress(OSError), ExitStack() as cleanup:
        # Fast DDS keeps no descriptor, and may unmap a port at any moment. A second mapping of
        # our own cannot turn into something else between checking it and writing to it.
        ours = set()
        for port in _nameless_ports():
            ours.add(cleanup.enter_context(_mapped_again(port.address, port.size)))
        if not ours:
            return
        memory = cleanup.enter_context(Path("/proc/self/mem").open("r+b", buffering=0))
        for address, size, number in _nameless_ports():
            if address in ours and _mark_broken(memory.fileno(), address, size, number):
                log.warning("Fast DDS's port %d was deleted in use; reopening it", number)


def _finished_ports(folder: Path, removed: list[Path]) -> Iterator[tuple[int, int]]:
    """A new descriptor and the number of each of this user's ports. Unfinished ones are removed."""
    for path in folder.glob("fast*_port*"):
        if name := re.fullmatch(_NAME, path.name, re.ASCII):
            with suppress(OSError), ExitStack() as cleanup:
                fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
                cleanup.callback(os.close, fd)
                if os.fstat(fd).st_uid != os.geteuid():
                    continue
                if not _stays_unfinished(fd):
                    yield os.dup(fd), int(name[1])
                elif not _may_have_a_creator(path, fd):
                    path.unlink()
                    os.pwrite(fd, struct.pack("=I", _CORRUPTED), 0)  # Frees those who wait on it.
                    removed.append(path)


def _may_have_a_creator(path: Path, fd: int) -> bool:
    """Whether a process that is older than this file has it open. A younger one only waits."""
    age = time.time() - os.fstat(fd).st_mtime
    written_at = time.clock_gettime(time.CLOCK_BOOTTIME) - age
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            started_at = int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")
            is_older = started_at < written_at - _START_SECONDS
            if is_older and int(process.name) != os.getpid() and _has_open(process, path):
                return True
    return False


def _has_open(process: Path, path: Path) -> bool:
    for link in (process / "fd").iterdir():
        with suppress(OSError):
            if link.readlink() == path:
                return True
    return os.fsencode(path) + b"\n" in (process / "maps").read_bytes()


def _mark_if_replaced(fd: int, number: int) -> None:
    with suppress(OSError):
        status = os.fstat(fd)
        if not status.st_nlink:
            _mark_broken(fd, 0, status.st_size, number)


def _nameless_ports() -> Iterator[_MappedPort]:
    """Each mapped port whose file has been deleted."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.endswith(b"(deleted)") and (found := _NAMELESS.fullmatch(line)):
            start, end, number = found.groups()
            address = int(start, 16)
            yield _MappedPort(address, int(end, 16) - address, int(number))


@contextmanager
def _mapped_again(address: int, size: int) -> Iterator[int | None]:
    """A second address for shared memory, or None if what is at `address` is shared no longer."""
    libc = ctypes.CDLL(None)
    length = c_size_t(size)
    libc.mremap.restype = c_void_p
    copy = libc.mremap(c_void_p(address), c_size_t(0), length, _MREMAP_MAYMOVE)
    if copy == _MAP_FAILED:
        yield None
        return
    try:
        yield copy
    finally:
        libc.munmap(c_void_p(copy), length)


def _stays_unfinished(fd: int) -> bool:
    deadline = time.monotonic() + _CREATION_SECONDS
    while int.from_bytes(os.pread(fd, 4, 0), "little") < _FINISHED:
        if time.monotonic() > deadline:
            return os.fstat(fd).st_nlink > 0
        time.sleep(_POLL_SECONDS)
    return False


def _mark_broken(fd: int, start: int, size: int, number: int) -> bool:
    """Mark the port at `start` as broken. Returns whether it still passed for a working one."""
    port = os.pread(fd, min(size, _MAX_BYTES), start)
    if port.find(_LAYOUT) <= _FLAGS_AT or struct.unpack_from("<I", port, _NUMBER_AT) != (number,):
        return False
    flags = port[_FLAGS_AT]
    is_in_use = bool(flags & _IS_OK and flags & _IS_READ)
    if is_in_use:
        os.pwrite(fd, bytes([flags & ~_IS_OK]), start + _FLAGS_AT)
    return is_in_use


def wants_repair(arguments: Sequence[str]) -> bool:
    """Whether this is Fast DDS on a tested machine, and the ROS arguments leave the repair on."""
    values = ["true", *_values_given(arguments, REPAIR_PARAMETER)]
    if any(bag not in ("", "''", None) for bag in _values_given(arguments, "bag")):
        return False  # Nothing is captured.
    is_fast_dds = any(
        name in get_rmw_implementation_identifier() for name in ("fastrtps", "fastdds")
    )
    is_tested = platform.machine() == TESTED_MACHINE and sys.maxsize > 2**32
    return is_fast_dds and is_tested and str(values[-1]).lower() not in _OFF


def _values_given(arguments: Sequence[str], parameter: str) -> Iterator[Any]:
    for flag, value in pairwise(arguments):
        name, _, text = value.partition(":=")
        if flag in ("-p", "--param") and name.rpartition(":")[2] == parameter:
            yield text
        elif flag == "--params-file":
            with suppress(OSError, ValueError):  # ROS has reported a file that cannot be read.
                tree, _ = read_yaml(decode_text(Path(value).read_bytes()))
                yield from _values_in(tree, parameter)


def _values_in(node: Any, parameter: str) -> Iterator[Any]:
    for key, value in node.items() if isinstance(node, dict) else ():
        if key == parameter:
            yield value
        yield from _values_in(value, parameter)
