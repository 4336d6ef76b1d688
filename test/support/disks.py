"""Small real file systems that a test may fill, freeze or cut off. Mounting one takes root."""

import fcntl
import os
import shutil
import struct
import subprocess
from contextlib import contextmanager

import pytest

_FREEZE, _THAW, _SHUTDOWN = 0xC0045877, 0xC0045878, 0x8004587D
_WITHOUT_FLUSHING = 2


def _run_or_skip(*command):
    try:
        subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"a file system cannot be mounted here: {getattr(error, 'stderr', error)}")


@contextmanager
def _mounted(path, *arguments):
    path.mkdir()
    _run_or_skip("mount", *arguments, path)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def tmpfs(path, size):
    return _mounted(path, "-t", "tmpfs", "-o", f"size={size}", "tmpfs")


def overlay(path, lower):
    """A writable view of `lower`, as a container has of its image."""
    upper, work = path.with_name("upper"), path.with_name("work")
    upper.mkdir()
    work.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=off"
    return _mounted(path, "-t", "overlay", "-o", options, "overlay")


@contextmanager
def immutable(path):
    """Not even root can change this file, or what this folder lists."""
    _run_or_skip("chattr", "+i", path)
    try:
        yield
    finally:
        subprocess.run(["chattr", "-i", path], check=True)


def fill_up(folder, leaving=0):
    """Take all but so many bytes of a disk, as another program would."""
    with (folder / "ballast").open("ab") as stream:
        room = shutil.disk_usage(folder).free - leaving
        os.posix_fallocate(stream.fileno(), stream.tell(), room)


class Ext4:
    """A journalled file system of 128 MiB, in a sparse file."""

    def __init__(self, path):
        self.path, self._image = path, path.with_suffix(".img")
        self._arguments = ("-o", "loop", self._image)

    @contextmanager
    def mounted(self):
        _run_or_skip("mkfs.ext4", "-q", "-b", "4096", "-F", self._image, "128M")
        try:
            with _mounted(self.path, *self._arguments):
                yield self
        finally:
            self._image.unlink()

    def _control(self, request, flags=0):
        # On any other path, the request would go to the file system that holds it.
        assert os.path.ismount(self.path)
        fd = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(fd, request, struct.pack("I", flags))
        finally:
            os.close(fd)

    @contextmanager
    def frozen(self):
        """Every write waits, as on a disk that has stalled."""
        self._control(_FREEZE)
        try:
            yield
        finally:
            self._control(_THAW)

    def cut_off(self):
        """What has not reached the device never will, and every later write fails."""
        self._control(_SHUTDOWN, _WITHOUT_FLUSHING)

    def remount(self):
        subprocess.run(["umount", self.path], check=True)
        subprocess.run(["mount", *self._arguments, self.path], check=True)
