"""The reference workload at 1,700 messages a second: unbroken, crashed, and on a disk that fills."""

import json
import os
import random
import shutil
import signal
import struct
import time
from itertools import pairwise, product

import pyarrow.parquet as pq
import pytest

from support import SECOND, eventually
from support.capture import spool_of, wal_payloads
from support.disks import tmpfs
from support.integers import counts_losses
from support.mix import TABLES, TYPES, assert_captured, counts_sent, publish, shipped_config
from support.pipelines import column, stored
from support.sweeps import chosen

pytestmark = pytest.mark.live

KILLS = int(os.environ.get("THADAM_KILLS", "5"))
CRASHING_SECONDS = 300 + 20 * KILLS


def test_an_unbroken_run_has_no_row_lost_or_doubled(robot, exhaustive):
    node = robot.capture(shipped_config())
    sent = counts_sent(publish(robot, seconds=20 if exhaustive else 5))
    assert robot.stop(node) == 0
    assert_captured(robot.data, sent)


def stamp(payload):
    seconds, rest = struct.unpack_from("<iI", payload, 4)
    return seconds * SECOND + rest


def last_logged(data_dir):
    files = sorted(data_dir.glob("parquet/imu/*/*"))
    return pq.read_metadata(files[-1]).row_group(0).column(0).statistics.max_raw if files else 0


def crash_repeatedly(robot, thadam, content, crash, promised):
    """Also measure the milliseconds of /imu that each crash cost, by a second subscriber.

    They count from the publishing of the first message that is gone or, if that subscriber missed
    it, of the last that is kept. So they err on the high side.
    """
    from thadam_ros.ros.take import RawSubscription, message_class

    second = RawSubscription(robot.node, "/imu", message_class(TYPES["/imu"]), True, False, 4000)
    publish(robot, CRASHING_SECONDS)
    logged, lives, rng = set(), [], random.Random(9)
    for _ in range(KILLS):
        began, node = time.time_ns(), robot.capture(content)
        eventually(lambda: last_logged(robot.data) > began)  # noqa: B023
        time.sleep(rng.uniform(0.5, 1.5))
        crashed = crash(node)
        lives.append((began, crashed, time.time_ns(), [stamp(data) for data, _ in second.take()]))
        logged.update(map(stamp, wal_payloads(robot.data, "/imu")))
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
    for began, crashed, ended, published in lives:
        own = [row for row in rows if began < row["_log_time"] < ended]
        last = own[-1]["_header_time"]
        gone = [at for at in published if at > last] if last in published else [last]
        losses.append(round((crashed - min([crashed, *gone])) / 1e6))
        # A publisher may overwrite what it has not yet delivered. Any other gap would be ours.
        for before, row in pairwise(own) if counts_losses() else ():
            assert row["_sequence"] == before["_sequence"] + 1 or row["_quality_flags"] == 64
    print(f"ms of messages lost to each crash: {sorted(losses)}")
    # A shared machine may stop any process for a moment, so a time is judged only on request.
    if "THADAM_KILLS" in os.environ:
        assert max(losses) <= promised


@pytest.mark.timeout(CRASHING_SECONDS)
def test_kill_9_at_random_moments(robot, thadam):
    def kill(node):
        node.kill()
        at = time.time_ns()
        node.wait()
        return at

    content = shipped_config() | {"wal": {"segment_bytes": "200KiB"}}
    content["sinks"][0]["config"]["rotation"] = {"max_age": "300ms"}
    crash_repeatedly(robot, thadam, content, kill, promised=100)


@pytest.mark.timeout(CRASHING_SECONDS)
def test_power_cuts_at_random_moments(ext4, robot, thadam):
    def cut(node):
        at = time.time_ns()
        ext4.cut_off()
        robot.stop(node, signal.SIGKILL)
        ext4.remount()
        shutil.rmtree(spool_of(robot.data), ignore_errors=True)
        for path in robot.data.glob("parquet/*/*/*"):
            if path.stat().st_mtime > at / SECOND - 5:
                assert len(pq.ParquetFile(path).read())
        return at

    content = shipped_config()
    content["sinks"][0]["config"]["rotation"] = {"max_age": "1s"}
    crash_repeatedly(robot, thadam, content, cut, promised=600)


@pytest.fixture
def small_disk(tmp_path):
    with tmpfs(tmp_path / "data", "12m"):
        yield tmp_path / "data"


def pytest_generate_tests(metafunc):
    """The sample, which is the first pair and the last, has each policy and each floor."""
    if "floor" in metafunc.fixturenames:
        pairs = product(["block", "drop_oldest"], ["0", "2MiB"])
        metafunc.parametrize(("policy", "floor"), chosen(metafunc.config, pairs, 2, seed=0))


@pytest.mark.exhaustive
def test_a_disk_that_fills_and_is_then_freed(policy, floor, small_disk, robot, thadam):
    content = shipped_config() | {"wal": {"on_full": policy, "segment_bytes": "200KiB"}}
    content["pipeline"]["min_free_disk"] = floor
    node = robot.capture(content)
    publisher = publish(robot, seconds=10)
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
    sent = counts_sent(publisher)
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
