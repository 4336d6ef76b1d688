"""A /dev/shm of the tests' own, so that no robot or other program on this machine is disturbed.

As a program, this stands for `python`, and gives it a new one. It must be made before any thread.
"""

import ctypes
import os
import sys
from pathlib import Path

_FLAG = "THADAM_TEST_PRIVATE_SHM"
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_RECURSIVE_PRIVATE = 0x4000 | 0x40000


def is_private():
    return _FLAG in os.environ


def make_private():
    """Give this process and its children an empty one, if the machine allows that."""
    if is_private():
        return
    libc = ctypes.CDLL(None)
    user, group = os.getuid(), os.getgid()
    if libc.unshare(_NEW_MOUNTS):
        restricted = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        if restricted.exists() and restricted.read_text().strip() == "1":
            return
        if libc.unshare(_NEW_MOUNTS | _NEW_USERS):
            return
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    if libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE_PRIVATE), None):
        return
    if not libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), None):
        os.environ[_FLAG] = "1"


if __name__ == "__main__":
    os.environ.pop(_FLAG, None)
    make_private()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
