"""Kills a piece of work at each durable operation in turn. Run as a script, since it forks.

    crashes.py FOLDER SCENARIO kill|power|power_names all|sample

`kill` leaves the disk as it is. `power` keeps only what was synced. `power_names` keeps every
folder entry but only synced content, as when a journal is ahead of the data. SQLite's own
transactions are taken to be atomic and durable.
"""

import contextlib
import json
import math
import os
import random
import shutil
import sys
import traceback
from pathlib import Path

from support import ROOT, SECOND, T0
from support.bags import json_message
from support.pipelines import (
    Outcome,
    assert_files_listed,
    dataset,
    document,
    fields,
    parse,
    sink,
    stored,
)
from thadam_ros.engine.live.builder import TableBuilder
from thadam_ros.engine.live.recover import recover
from thadam_ros.model.batch import Channel
from thadam_ros.store import catalog, parquet_writer
from thadam_ros.store.folder import DataFolder
from thadam_ros.wal.received import Received, Stream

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
        messages = []
        for i in range(frame * 15, frame * 15 + 15):
            value = {
                "n": i - rng.choice([0, 0, 0, 3, 20]),
                "v": "bad" if i == 40 else rng.randrange(9),
            }
            payload = json.dumps(value).encode()
            messages.append(Received.of(rng.choice(streams), [payload], [T0 + i * SECOND // 3]))
        yield Received.concat(messages)


class CaptureScenario:
    """Like a source that can resend, it goes on from the last frame that the WAL kept."""

    def prepare(self, root):
        with DataFolder(root) as folder:
            TableBuilder(folder, parse(PIPELINE))

    def recover(self, root):
        with DataFolder(root) as folder:
            assert TableBuilder(folder, parse(PIPELINE)).flush() == []

    def work(self, root):
        with DataFolder(root) as folder:
            builder = TableBuilder(folder, parse(PIPELINE))
            builder.flush()
            for number, messages in list(enumerate(frames()))[builder.wal.next_frame :]:
                builder.wal.append(messages)
                if number % 2:
                    builder.flush()
                else:
                    builder.step()
            assert builder.flush(close_windows=True) == []
            builder.close()

    def is_on_the_way(self, seen, before, after):
        return all(rows == after[table][: len(rows)] for table, rows in seen.items())


class MigrationScenario(CaptureScenario):
    """A folder that release 0.1 left when it was killed, with a WAL and open windows."""

    def prepare(self, root):
        shutil.copytree(ROOT / "test/storage/format_1", root, dirs_exist_ok=True)

    def work(self, root):
        assert recover(root, close_windows=True).exit_status() == 0

    recover = work


SCENARIOS = {"capture": CaptureScenario(), "migration": MigrationScenario()}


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
        parquet_writer.OpenFile.write = self.before("parquet", parquet_writer.OpenFile.write)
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
        with (self.root.parent / "operations").open("a") as log:
            print(name, file=log)
        self.left -= 1
        if self.left != -1:
            return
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


def attempt(root, work, mode="kill", limit=None):
    """Run `work` in a child that dies at operation `limit`, and return those that it came to."""
    (root.parent / "operations").write_text("")
    if not (child := os.fork()):
        try:
            Disk(root, mode, math.inf if limit is None else limit)
            work(root)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == (0 if limit is None else DIED)
    if (survivor := root.with_name("survivor")).exists():
        shutil.rmtree(root)
        survivor.rename(root)
    return (root.parent / "operations").read_text().splitlines()


def fresh(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return Path(shutil.copytree(source, target))


def rows(root):
    """Each table's rows, by its folder. Reading every file also shows that none is partial."""
    folders = {path.parents[1] for path in root.glob("**/ingest_date=*/*")}
    return {str(folder.relative_to(root)): stored(folder, "", "") for folder in folders}


def limits(operations, share):
    """Every operation's number, or a seeded sample that has one of each kind."""
    numbers = range(len(operations))
    if share == "all":
        return numbers
    rng = random.Random(3)
    kinds = [[n for n in numbers if operations[n] == kind] for kind in dict.fromkeys(operations)]
    return sorted({*map(rng.choice, kinds), *rng.sample(numbers, len(numbers) // 25)})


def main(folder, scenario, mode, share):
    start, work = folder / "start", folder / "work"
    start.mkdir()
    Outcome(PIPELINE, [json_message("/a/t", T0, {"n": 1})])  # So that no child loads anything.
    attempt(start, scenario.prepare)
    before = rows(start)
    operations = attempt(fresh(start, work), scenario.work)
    after = rows(work)

    def crash_and_go_on(origin, doomed_work, limit):
        operation = attempt(fresh(origin, work), doomed_work, mode, limit)[-1]
        assert scenario.is_on_the_way(rows(work), before, after), (origin, limit, operation)
        attempt(work, scenario.work)
        assert rows(work) == after, (origin, limit, operation)
        assert_files_listed(work)
        return operation

    deaths = [crash_and_go_on(start, scenario.work, n) for n in limits(operations, share)]
    in_recovery = []
    for kind in ("write", "rename"):
        numbers = [n for n, operation in enumerate(operations) if operation == kind]
        if len(numbers) > 1:
            crashed = fresh(start, folder / kind)
            attempt(crashed, scenario.work, mode, numbers[1])
            recovery = attempt(fresh(crashed, work), scenario.recover)
            for limit in limits(recovery, share):
                in_recovery.append(crash_and_go_on(crashed, scenario.recover, limit))
    counts = {table: len(own) for table, own in after.items()}
    print(json.dumps({"deaths": deaths, "in_recovery": in_recovery, "rows": counts}))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), SCENARIOS[sys.argv[2]], *sys.argv[3:])
