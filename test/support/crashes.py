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
from dataclasses import replace
from pathlib import Path

from support import ROOT, SECOND, T0
from support.bags import json_message
from support.incidents import incidents, messages_in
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
from thadam_ros.capture.recovery import recover, resume
from thadam_ros.housekeeping import compaction
from thadam_ros.housekeeping.background import Housekeeping
from thadam_ros.model.batch import Channel
from thadam_ros.store import catalog, parquet_writer
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.reader import FolderReader
from thadam_ros.system import disk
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


def rows(root):
    """Each table's rows, by its folder. Reading every file also shows that none is partial."""
    folders = {path.parents[1] for path in root.glob("**/ingest_date=*/*")}
    return {str(folder.relative_to(root)): stored(folder, "", "") for folder in folders}


class CaptureScenario:
    """Like a source that can resend, it goes on from the last frame that the WAL kept."""

    def prepare(self, root):
        with DataFolder(root) as folder:
            resume(folder, parse(PIPELINE))

    def recover(self, root):
        with DataFolder(root) as folder:
            assert resume(folder, parse(PIPELINE)).flush() == []

    def work(self, root):
        with DataFolder(root) as folder:
            builder = resume(folder, parse(PIPELINE))
            builder.flush()
            for number, messages in list(enumerate(frames()))[
                builder.follower.logs.wal.next_frame :
            ]:
                builder.follower.logs.wal.append(messages)
                if number % 2:
                    builder.flush()
                else:
                    builder.step()
            assert builder.flush(close_windows=True) == []
            builder.close()

    def outcome(self, root):
        assert_files_listed(root)
        return rows(root)

    def is_on_the_way(self, root, after):
        return all(own == after[table][: len(own)] for table, own in rows(root).items())


class MigrationScenario(CaptureScenario):
    """A folder that release 0.1 left when it was killed, with a WAL and open windows."""

    def prepare(self, root):
        shutil.copytree(ROOT / "test/storage/format_1", root, dirs_exist_ok=True)

    def work(self, root):
        assert recover(root, close_windows=True).exit_status() == 0

    recover = work


class UnattendedScenario:
    """Incidents, tags, a reload, compaction, expiry and upload, with the bucket on the same disk."""

    RELOAD_AT = 3

    def pipeline(self, root, is_reloaded):
        cloud = {"url": f"file://{root}/bucket", "from": "parquet"}
        sinks = [
            sink(compact_after="0s", **({"keep_for": "1ns"} if is_reloaded else {})),
            sink("kept", compact_after="0s"),
            {"id": "cloud", "kind": "object_store", "config": cloud},
        ]
        when = {"signal": "/a/t.n", "in": [10, 11, 12, 13, 64, 65, 66, 67]}
        content = document(
            dataset(fields(n="i32")),
            [{"kind": "sample", "every_n": 2, "sinks": ["kept"]}] * is_reloaded,
            kind="ros2_live",
            sinks=sinks,
            triggers=[{"id": "t", "when": when, "before": "2s", "after": "3s", "cooldown": "5s"}],
            pipeline={"tags": {"late": {"signal": "/b/t.late"}}},
            wal={"segment_bytes": 1500},
        )
        return parse(content)

    def frames(self):
        streams = [Stream(Channel(f"/{name}/t", "", "json")) for name in "ab"]
        for frame in range(6):
            numbers = range(frame * 15, frame * 15 + 15)
            payloads = [json.dumps({"n": n, "late": n > 50}).encode() for n in numbers]
            times = [T0 + n * SECOND // 3 for n in numbers]
            yield replace(
                Received.of(None, payloads, times), stream=[streams[n % 2] for n in numbers]
            )

    def prepare(self, root):
        compaction.LISTING_SECONDS = 0
        with DataFolder(root / "data") as folder:
            resume(folder, self.pipeline(root, False))

    def recover(self, root):
        with DataFolder(root / "data") as folder:
            assert resume(folder, None).flush() == []

    def work(self, root):
        compaction.LISTING_SECONDS = 0
        with DataFolder(root / "data") as folder:
            first = resume(folder, None).follower.logs.wal.next_frame
            pipeline = self.pipeline(root, first >= self.RELOAD_AT)
            builder = resume(folder, pipeline)
            for number, messages in list(enumerate(self.frames()))[first:]:
                if number == self.RELOAD_AT:
                    builder.reload(pipeline := self.pipeline(root, True))
                builder.follower.logs.wal.append(messages)
                builder.step()
                builder.flush()
                if number == 1:
                    self.keep_house(builder, pipeline)
            assert builder.flush() == builder.finish_incidents() == []
            self.keep_house(builder, pipeline)
            builder.close()

    def keep_house(self, builder, pipeline):
        housekeeping = Housekeeping(builder.inventory, pipeline, builder.follower.logs.wal.room)
        housekeeping.expire()
        for name in ("", "cloud", ""):
            while housekeeping.tasks[name].turn():
                pass
        housekeeping.expire()

    def outcome(self, root):
        assert_files_listed(root / "data")
        found = rows(root)
        for place in ("data", "bucket"):
            bags = [incident["bag"] for incident in incidents(root / place)]
            found[f"{place}/incidents"] = [(bag.name, messages_in(bag)) for bag in bags]
            found[f"{place}/tags"] = FolderReader(root / place).tags().to_pylist()
        return found

    def is_on_the_way(self, root, after):
        """No row is doubled in either place, and none is in neither."""
        seen = rows(root)
        local, remote = (seen.get(f"{place}/parquet/d", []) for place in ("data", "bucket"))
        whole = after["bucket/parquet/d"]
        reached = whole.index(local[-1]) + 1 if local else len(remote)
        kept = seen.get("data/kept/d", [])
        return (
            remote == whole[: len(remote)]
            and local == whole[reached - len(local) : reached]
            and reached - len(local) <= len(remote)
            and kept == after["data/kept/d"][: len(kept)]
        )


SCENARIOS = {
    "capture": CaptureScenario(),
    "migration": MigrationScenario(),
    "unattended": UnattendedScenario(),
}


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
        disk.exchange = self.before("exchange", disk.exchange)
        os.write = lambda fd, data: self.torn(write, fd, data)
        parquet_writer.OpenFile.write = self.before("parquet", parquet_writer.OpenFile.write)
        transaction = catalog.Catalog.transaction

        @contextlib.contextmanager
        def watched(own):
            with transaction(own):
                yield
                self.step("in transaction")
            self.remember(own._path)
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


def limits(operations, share):
    """Every operation's number, or a half or a seeded sample with one of each kind."""
    numbers = range(len(operations))
    if share == "all":
        return numbers
    rng = random.Random(3)
    kinds = [[n for n in numbers if operations[n] == kind] for kind in dict.fromkeys(operations)]
    one_of_each = list(map(rng.choice, kinds))
    halves = {"even": numbers[::2], "odd": numbers[1::2]}
    return sorted({*one_of_each, *(halves.get(share) or rng.sample(numbers, len(numbers) // 25))})


def main(folder, scenario, mode, share):
    start, work = folder / "start", folder / "work"
    start.mkdir()
    Outcome(PIPELINE, [json_message("/a/t", T0, {"n": 1})])  # So that no child loads anything.
    attempt(start, scenario.prepare)
    operations = attempt(fresh(start, work), scenario.work)
    after = scenario.outcome(work)

    def crash_and_go_on(origin, doomed_work, limit):
        operation = attempt(fresh(origin, work), doomed_work, mode, limit)[-1]
        assert scenario.is_on_the_way(work, after), (origin, limit, operation)
        attempt(work, scenario.work)
        outcome = scenario.outcome(work)
        wrong = {name for name in (*outcome, *after) if outcome.get(name) != after.get(name)}
        assert not wrong, (origin, limit, operation, wrong)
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
