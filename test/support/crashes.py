"""Kills a capture at every durable operation in turn. Run as a script, since it forks.

    crashes.py FOLDER kill|power|power_names

`kill` leaves the disk as it is. `power` keeps only what was synced. `power_names` keeps every
folder entry but only synced content, as when a journal is ahead of the data. SQLite's own
transactions are taken to be atomic and durable.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import sys
import traceback
from pathlib import Path

from support import SECOND, T0
from support.bags import json_message
from support.pipelines import Outcome, dataset, document, fields, parse, sink, stored
from thadam_ros.engine.live.capture import open_tables
from thadam_ros.model.batch import Channel
from thadam_ros.store import catalog, parquet_writer
from thadam_ros.store.folder import DataFolder
from thadam_ros.wal.wal_file import Stream

DIED = 9
STEPS = [
    {"kind": "on_change", "fields": [{"field": "v", "deadband": 1}], "heartbeat": "5s"},
    {"kind": "sample", "every_n": 2},
    {
        "kind": "window",
        "size": "6s",
        "slide": "3s",
        "aggregates": [{"field": "v", "fn": "sum"}],
        "sinks": ["windows"],
    },
]
PIPELINE = document(
    dataset(
        fields(n="i32", v="f64"),
        identity={"robot": {"id": 100, "template": "{topic.1}"}},
        event_id={"key": ["robot", "n"]},
        dedup={"window": "20s"},
        topic="/+/t",
    ),
    STEPS,
    kind="ros2_live",
    sinks=[sink(rotation={"max_rows": 12}), sink("windows")],
    wal={"segment_bytes": 1500},
)


def frames():
    rng = random.Random(5)
    streams = [Stream(Channel(f"/{name}/t", "", "json")) for name in "ab"]
    for frame in range(6):
        entries = []
        for i in range(frame * 15, frame * 15 + 15):
            value = {
                "n": i - rng.choice([0, 0, 0, 3, 20]),
                "v": "bad" if i == 40 else rng.randrange(9),
            }
            entries.append(
                (T0 + i * SECOND // 3, 0, 0, json.dumps(value).encode(), rng.choice(streams), False)
            )
        yield entries


def capture(root, recovered=lambda: None, only_open=False):
    """Like a source that can resend, it goes on from the last frame that the WAL kept."""
    with DataFolder(root) as folder:
        wal, tables = open_tables(folder, parse(PIPELINE))
        if only_open:
            return
        tables.advance()
        tables.commit(tables.tables)
        recovered()
        for number, entries in list(enumerate(frames()))[wal.next_frame :]:
            wal.append(entries, 1000)
            tables.advance()
            if number % 2:
                tables.commit(tables.tables)
                tables.trim()
        tables.close_windows()
        tables.commit(tables.tables)
        assert not any(table.trouble for table in tables.tables)


class Disk:
    """Knows what would survive a power cut, and kills the process at operation number `limit`."""

    def __init__(self, root, mode, limit):
        self.root, self.mode, self.left = root, mode, limit
        self.content, self.entries, self.open = {}, {}, []
        for path in (root, *root.rglob("*")):
            self.remember(path)
        write = os.write
        for name in ("rename", "unlink", "ftruncate"):
            setattr(os, name, self.before(name, getattr(os, name)))
        os.fsync = self.before(
            "fsync", lambda fd: self.remember(Path(f"/proc/self/fd/{fd}").resolve())
        )
        os.write = lambda fd, data: self.torn(write, fd, data)
        parquet_writer._OpenFile.write = self.before("parquet", parquet_writer._OpenFile.write)
        transaction = catalog.Catalog.transaction

        @contextlib.contextmanager
        def watched(own):
            with transaction(own):
                yield
                self.step("in transaction")
            self.remember(root / catalog.CATALOG)
            self.step("after transaction")

        catalog.Catalog.transaction = watched

    def inode(self, path):
        self.open.append(os.open(path, os.O_RDONLY))  # Held, so that its number is not reused.
        return os.fstat(self.open[-1]).st_ino

    def listing(self, folder):
        return {
            p.name: (self.inode(p), p.is_dir())
            for p in folder.iterdir()
            if "-journal" not in p.name
        }

    def remember(self, path):
        if path.is_dir():
            self.entries[self.inode(path)] = self.listing(path)
        else:
            self.content[self.inode(path)] = path.read_bytes()

    def before(self, name, operation):
        return lambda *args, **options: self.step(name) or operation(*args, **options)

    def torn(self, write, fd, data):
        if self.left == 0:
            write(fd, data[: len(data) // 2])
        self.step("write")
        return write(fd, data)

    def step(self, name):
        self.left -= 1
        if self.left != -1:
            return
        (self.root.parent / "last").write_text(name)
        if self.mode == "power_names":
            for folder in (self.root, *filter(Path.is_dir, self.root.rglob("*"))):
                self.remember(folder)
        if self.mode != "kill":
            self.restore(self.inode(self.root), self.root.with_name("survivor"))
        os._exit(DIED)

    def restore(self, inode, target):
        target.mkdir()
        for name, (child, is_folder) in self.entries.get(inode, {}).items():
            if is_folder:
                self.restore(child, target / name)
            else:
                (target / name).write_bytes(self.content.get(child, b""))


def attempt(root, mode, limit, work=capture):
    """Run `work` in a child that dies at `limit`, and return the operation that it died at."""
    if not (child := os.fork()):
        try:
            Disk(root, mode, limit)
            work(root)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, DIED)
    if (survivor := root.with_name("survivor")).exists():
        shutil.rmtree(root)
        survivor.rename(root)
    return (root.parent / "last").read_text() if status else None


def fresh(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return Path(shutil.copytree(source, target))


def rows(root):
    """Reading every file also shows that none is partial."""
    return [
        stored(root, "d", name)
        for name in ("parquet", "windows", "quarantine/parquet", "quarantine/windows")
    ]


def main(folder, mode):
    start, work = folder / "start", folder / "work"
    start.mkdir()
    Outcome(
        PIPELINE, [json_message("/a/t", T0, {"n": 1})]
    )  # So that no child has to load anything.
    attempt(start, "kill", -5, lambda root: capture(root, only_open=True))
    attempt(fresh(start, work), "kill", -5)
    expected, deaths, hardest = rows(work), [], {}

    def check(where):
        seen = rows(work)
        assert all(
            part == whole[: len(part)] for part, whole in zip(seen, expected, strict=True)
        ), where
        attempt(work, "kill", -5)
        assert rows(work) == expected, where

    for limit in itertools.count():
        if not (operation := attempt(fresh(start, work), mode, limit)):
            break
        deaths.append(operation)
        if operation in ("write", "rename") and deaths.count(operation) == 2:
            hardest[operation] = fresh(work, folder / operation)
        check((limit, operation))
    in_recovery = []
    for name, crashed in hardest.items():
        for limit in itertools.count():
            recover = lambda root: capture(root, recovered=lambda: os._exit(0))  # noqa: E731
            if not (operation := attempt(fresh(crashed, work), mode, limit, recover)):
                break
            in_recovery.append(operation)
            check((name, limit, operation))
    print(
        json.dumps({"deaths": deaths, "in_recovery": in_recovery, "rows": list(map(len, expected))})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
