"""A file that is synced while it grows."""

import errno
import os

import pytest

from thadam_ros.system import disk


def test_a_sync_that_fails_early_fails_the_file(tmp_path, monkeypatch):
    outcomes = [OSError(errno.EIO, "I/O error")]

    def fail_once(fd):
        if outcomes:
            raise outcomes.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    (path := tmp_path / "file").touch()
    ahead = disk.SyncAhead(path)
    ahead.note_size(2**30)
    with pytest.raises(OSError, match="I/O error"):
        ahead.finish()


@pytest.mark.parametrize(("size", "syncs"), [(1000, 1), (2**30, 2)])
def test_it_is_synced_once_more_at_its_end(size, syncs, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "fsync", calls.append)
    (path := tmp_path / "file").touch()
    ahead = disk.SyncAhead(path)
    ahead.note_size(size)
    ahead.finish()
    assert len(calls) == syncs
