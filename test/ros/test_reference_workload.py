"""The reference workload at 1,700 messages a second: unbroken, killed, and on a disk that fills."""

import json
import os
import random
import signal
import subprocess
import time
from itertools import pairwise

import pyarrow.parquet as pq
import pytest

from support import SECOND, eventually
from support.mix import TABLES, assert_captured, publish_command, shipped_config
from support.pipelines import column, stored

pytestmark = pytest.mark.live

KILLS = int(os.environ.get("THADAM_KILLS", "5"))


def test_twenty_seconds_with_no_row_lost_or_doubled(shared, robot):
    node = robot.capture(shipped_config())
    sent = json.loads(robot.spawn(*publish_command(20), stdout=subprocess.PIPE).communicate()[0])[
        "sent"
    ]
    assert robot.stop(node) == 0
    assert_captured(robot.data, sent)


def wal_stamps(data_dir):
    """The header stamps of /imu in the WAL, by the mcap library."""
    import struct

    from mcap.exceptions import McapError
    from mcap.reader import NonSeekingReader

    for path in (data_dir / "wal").iterdir():
        with path.open("rb") as stream:
            try:
                for _, _, record in NonSeekingReader(stream, validate_crcs=True).iter_messages(
                    "/imu", log_time_order=False
                ):
                    seconds, rest = struct.unpack_from("<iI", record.data, 4)
                    yield seconds * SECOND + rest
            except (McapError, struct.error, ValueError):
                continue


def last_logged(data_dir):
    files = sorted(data_dir.glob("parquet/imu/*/*"))
    return pq.read_metadata(files[-1]).row_group(0).column(0).statistics.max_raw if files else 0


def test_kill_9_at_random_moments(shared, robot, thadam):
    content, rng = shipped_config(), random.Random(9)
    content["sinks"][0]["config"]["rotation"] = {"max_age": "300ms"}
    content["wal"] = {"segment_bytes": "200KiB"}
    robot.spawn(*publish_command(30 + 10 * KILLS))
    logged, kills = set(), []
    for _ in range(KILLS):
        began, node = time.time_ns(), robot.capture(content)
        eventually(lambda: last_logged(robot.data) > began, 60)  # noqa: B023
        time.sleep(rng.uniform(0.5, 1.5))
        kills.append((began, time.time_ns()))
        robot.stop(node, signal.SIGKILL)
        logged.update(wal_stamps(robot.data))
    assert thadam("recover", robot.data)[0] == 0
    for table in TABLES.values():
        rows = stored(robot.data, table)
        assert (
            len(rows)
            == len(set(column(rows, "_header_time")))
            == len(set(column(rows, "_event_id")))
        )
    rows = stored(robot.data, "imu")
    assert logged
    assert logged <= set(column(rows, "_header_time"))
    losses = []
    for began, killed in kills:
        own = [row for row in rows if began < row["_log_time"] < killed + SECOND // 100]
        losses.append((killed - own[-1]["_log_time"]) / 1e6)
        # DDS may lose some on the way. Those are marked on receipt, so any other gap is ours.
        for before, row in pairwise(own):
            assert row["_sequence"] == before["_sequence"] + 1 or row["_quality_flags"] == 64
    print(f"ms of messages lost to each kill: {sorted(round(loss) for loss in losses)}")


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 12 MiB. Mounting one takes root."""
    (disk := tmp_path / "data").mkdir()
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], capture_output=True, check=False
    )
    if mounted.returncode:
        pytest.skip(f"a file system cannot be mounted here: {mounted.stderr.decode().strip()}")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("floor", ["0", "2MiB"])
@pytest.mark.parametrize("policy", ["block", "drop_oldest"])
def test_a_disk_that_fills_and_is_then_freed(policy, floor, shared, small_disk, robot, thadam):
    content = shipped_config() | {"wal": {"on_full": policy, "segment_bytes": "200KiB"}}
    content["pipeline"]["min_free_disk"] = floor
    node = robot.capture(content)
    publisher = robot.spawn(*publish_command(7), stdout=subprocess.PIPE)
    eventually(lambda: len(list(small_disk.glob("wal/*"))) > 2, 60)
    with (
        (small_disk / "ballast").open("wb", buffering=0) as ballast,
        pytest.raises(OSError, match="No space"),
    ):
        while True:
            ballast.write(bytes(4096))
    time.sleep(3)
    (small_disk / "ballast").unlink()
    freed = time.time_ns()
    sent = json.loads(publisher.communicate()[0])["sent"]
    assert robot.call("flush").success
    assert node.poll() is None
    summary = json.loads(thadam("inspect", small_disk, "--json")[1])
    skipped = {table["table"]: table["accounting"]["skipped"] for table in summary["tables"]}
    for topic, table in TABLES.items():
        rows, counts = stored(small_disk, table), summary["topics"][topic]
        assert (
            counts["received"]
            == sent[topic]
            == len(rows) + counts["dropped"] + skipped[f"parquet/{table}"]
        )
        assert len(set(column(rows, "_header_time"))) == len(rows)
        assert rows[-1]["_log_time"] > freed
    if policy == "block":
        assert (any(skipped.values()), "being refused" in robot.log()) == (False, True)
