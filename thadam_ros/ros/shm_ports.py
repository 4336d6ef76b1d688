"""Mending Fast DDS's shared-memory ports, where a crash would leave the node hung or deaf.

A port is a file that carries messages to one process, and a restarted process gets the same name.
Fast DDS recovers from most crashes by itself, but not from these:

- A process killed while creating a port leaves the file unfinished. Whoever opens it next waits
  for ever.
- A restarted process replaces its port, but publishers keep to the old file until their watchdog
  marks it as broken. It never does if the reader died between waiting for a message and taking it.
- While a port has no reader, publishers create and delete it for every message. They may delete
  the one that a reader has just opened.

In the last two, a file that has lost its name is still in use. Marking it as broken, just as the
watchdog would, makes both sides open the name again.
"""

from __future__ import annotations

import logging
import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from thadam_ros.storage.spool import SHARED_MEMORY

log = logging.getLogger(__name__)

_NAME = r"fast(?:rtps|dds)_port(\d+)"
_NAMELESS = re.compile(rf"(\w+)-(\w+) rw-s .* {SHARED_MEMORY}/{_NAME} \(deleted\)".encode())
_CREATION_SECONDS = 1.0
"""Creating a port takes about a millisecond."""
_FINISHED = 2
"""Boost keeps a segment's state in its first word, and waits while that is below this."""

# Fast DDS's PortNode, which is alike from 2.6 to 3.6. A file that differs is left alone.
_LAYOUT, _MAX_BYTES = b"port_node_abi5", 2**20
_NUMBER_AT, _FLAGS_AT = 276, 300
_IS_OK, _IS_READ = 1, 4


@contextmanager
def taking_over_ports(folder: Path = SHARED_MEMORY) -> Iterator[None]:
    """Create the process's first node inside this. Other users' ports are never touched."""
    with ExitStack() as cleanup:
        ports = {}
        for path in folder.glob("fast*_port*"):
            if name := re.fullmatch(_NAME, path.name, re.ASCII):
                with suppress(OSError):
                    fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
                    cleanup.callback(os.close, fd)
                    if os.fstat(fd).st_uid != os.geteuid():
                        continue
                    if _stays_unfinished(fd):
                        path.unlink()
                    else:
                        ports[fd] = int(name[1])
        yield
        for fd, number in ports.items():
            if not (status := os.fstat(fd)).st_nlink:
                _mark_broken(fd, 0, status.st_size, number)


def mend_open_ports() -> None:
    """Have Fast DDS reopen each port of this process's that has lost its name."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if line.endswith(b"(deleted)") and (found := _NAMELESS.fullmatch(line)):
                start, end, number = int(found[1], 16), int(found[2], 16), int(found[3])
                # Fast DDS keeps no descriptor, so this is the only way left to the file.
                with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
                    if _mark_broken(memory.fileno(), start, end - start, number):
                        log.warning("Fast DDS's port %d was deleted in use; reopening it", number)


def _stays_unfinished(fd: int) -> bool:
    deadline = time.monotonic() + _CREATION_SECONDS
    while int.from_bytes(os.pread(fd, 4, 0), "little") < _FINISHED:
        if time.monotonic() > deadline:
            return os.fstat(fd).st_nlink > 0
        time.sleep(0.005)
    return False


def _mark_broken(fd: int, start: int, size: int, number: int) -> bool:
    """Returns whether there was a port at `start` that still passed for a working one."""
    port = os.pread(fd, min(size, _MAX_BYTES), start)
    if port.find(_LAYOUT) <= _FLAGS_AT or struct.unpack_from("<I", port, _NUMBER_AT) != (number,):
        return False
    flags = port[_FLAGS_AT]
    if is_in_use := bool(flags & _IS_OK and flags & _IS_READ):
        os.pwrite(fd, bytes([flags & ~_IS_OK]), start + _FLAGS_AT)
    return is_in_use
