"""A data folder against a plain model, through whatever users do to bags and pipelines."""

import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from mcap.writer import CompressionType

import thadam_ros
from support import SECOND, T0
from support.folders import parquet_files, write_readings
from support.pipelines import assert_files_listed, plain
from thadam_ros.conversion import runner

FIELDS = ("temperature", "voltage", "current", "charge")
LAYOUTS = st.lists(st.sampled_from(FIELDS), min_size=1, unique=True)
NAMES = st.sampled_from(["a.mcap", "b.mcap", "c.mcap"])


def start_of(recording):
    return T0 + recording * 100 * SECOND


def reading(recording, number, layout):
    """Each value tells which message and which field it is."""
    return {name: recording * 1000 + number * 10.0 + FIELDS.index(name) for name in layout}


class Folder(RuleBasedStateMachine):
    """The model: how many messages each bag has of which recording, and how many are stored."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.inbox = self.root / "inbox"
        self.out = self.root / "out"
        self.layouts = []
        self.bags = {}
        self.stored = {}

    def teardown(self):
        shutil.rmtree(self.root)

    def write(self, name, recording, count, **options):
        rows = [reading(recording, number, self.layouts[recording]) for number in range(count)]
        write_readings(self.inbox / name, rows, start_of(recording), chunk_size=100, **options)
        self.bags[name] = recording, count

    def pick(self, number):
        return sorted(self.bags)[number % len(self.bags)]

    @initialize(layout=LAYOUTS)
    def begin(self, layout):
        self.record("a.mcap", layout)
        self.convert(0, whole_inbox=False, overwrite=False, interrupted=False)

    @rule(name=NAMES, layout=LAYOUTS)
    def record(self, name, layout):
        self.layouts.append(layout)
        self.write(name, len(self.layouts) - 1, 8)

    @rule(bag=st.integers(0, 2), name=NAMES, keep=st.booleans())
    def copy_or_rename(self, bag, name, keep):
        old = self.pick(bag)
        if old != name:
            (shutil.copy if keep else shutil.move)(self.inbox / old, self.inbox / name)
            self.bags[name] = self.bags[old] if keep else self.bags.pop(old)

    @rule(bag=st.integers(0, 2), name=NAMES, more=st.sampled_from([-3, 0, 4]))
    def grow_cut_or_recompress(self, bag, name, more):
        recording, count = self.bags[self.pick(bag)]
        self.write(name, recording, max(count + more, 1), compression=CompressionType.LZ4)

    @rule()
    def regenerate_the_pipeline(self):
        (self.out / "pipeline.yaml").unlink(missing_ok=True)

    @rule(
        bag=st.integers(0, 2),
        whole_inbox=st.booleans(),
        overwrite=st.booleans(),
        interrupted=st.sampled_from([False, False, True]),
    )
    def convert(self, bag, whole_inbox, overwrite, interrupted):
        names = sorted(self.bags) if whole_inbox else [self.pick(bag)]
        asked = dict(sorted(self.bags[name] for name in names))  # The longest copy of each.
        before = parquet_files(self.out)
        control = thadam_ros.Control(progress=lambda *_: interrupted and control.stop.set())
        path = self.inbox if whole_inbox else self.inbox / names[0]
        try:
            result = thadam_ros.convert(path, self.out, overwrite=overwrite, control=control)
        except thadam_ros.UsageError:
            assert not overwrite
            assert asked.keys() & self.stored.keys()
            assert parquet_files(self.out) == before
            return
        if result.interrupted:
            for recording, count in asked.items():
                found = len(self.rows_of(recording))
                assert min(self.stored.get(recording, 0), count) <= found
                assert found <= max(self.stored.get(recording, 0), count)
                if found:
                    self.stored[recording] = found
            return
        assert result.exit_status() == 0
        self.stored |= asked
        assert thadam_ros.convert(path, self.out).added_rows == 0

    def rows(self):
        """From every version of the table, each column under the name that its id has now."""
        if not parquet_files(self.out):
            return []
        return plain(thadam_ros.open_dataset(self.out, "power").to_table())

    def rows_of(self, recording):
        start = start_of(recording)
        return [row for row in self.rows() if start <= row["_log_time"] < start + SECOND]

    @invariant()
    def each_message_is_there_once_under_its_own_names(self):
        rows = self.rows()
        expected = {
            start_of(recording) + number: reading(recording, number, self.layouts[recording])
            for recording, count in self.stored.items()
            for number in range(count)
        }
        assert sorted(row["_log_time"] for row in rows) == sorted(expected)
        for row in rows:
            shown = [name for name in FIELDS if name in row]
            assert [row[name] for name in shown] == list(map(expected[row["_log_time"]].get, shown))
        for path in parquet_files(self.out):
            for row in plain(pq.ParquetFile(path).read()):
                assert expected[row["_log_time"]].items() <= row.items()
        assert_files_listed(self.out)


def test_a_folder_keeps_each_message_once_whatever_is_done_to_it(exhaustive, monkeypatch):
    monkeypatch.setattr(runner, "BATCH_BYTES", 150)
    examples = 120 if exhaustive else 20
    run_state_machine_as_test(
        Folder, settings=settings(max_examples=examples, stateful_step_count=14)
    )
