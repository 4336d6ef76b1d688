"""Many bags give the rows of a serial run, on local processes and on a real Dask cluster."""

import multiprocessing
import os
import signal

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import Message, poses, write_mcap
from support.pipelines import stored
from thadam_ros.model.counts import Control


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    for number in range(20):
        custom = Message("/c", "p/msg/C", T0, b"\0\1\0\0" + bytes([number, 9]))
        schemas = {"p/msg/C": ("ros2msg", "uint8 a\nuint8 b" if number % 2 else "uint8 a")}
        messages = [custom, *poses(300, start=T0 + number * 9 * SECOND)]
        write_mcap(
            root / "bags" / f"robot{number % 3}" / f"run{number}" / f"run{number}_0.mcap",
            messages,
            schemas,
        )
    (root / "bags" / "broken.mcap").write_bytes(b"nothing of use")
    serial = thadam_ros.convert(root / "bags", root / "serial")
    assert (len(serial.problems), serial.added_rows) == (1, 20 * 301)
    assert [row["b"] for row in stored(root / "serial", "c")].count(9) == 10
    return root


def check(fleet, out, kill, **options):
    done = []

    def progress(share, messages):
        done.append(share)
        if len(done) == 3:
            kill()

    result = thadam_ros.convert(fleet / "bags", out, control=Control(progress=progress), **options)
    assert ["broken.mcap" in problem for problem in result.problems] == [True]
    assert [stored(out, name) for name in ("pose", "c")] == [
        stored(fleet / "serial", name) for name in ("pose", "c")
    ]
    assert not any((out / "state/staging").iterdir())
    assert thadam_ros.convert(fleet / "bags", out, **options).added_rows == 0


def test_local_processes_with_one_killed(fleet, tmp_path):
    def kill():
        multiprocessing.active_children()[0].kill()

    check(fleet, tmp_path, kill, jobs=2)


@pytest.mark.live
def test_dask_workers_with_one_killed(fleet, tmp_path):
    from distributed import Client, LocalCluster

    options = {
        "host": "127.0.0.1",
        "scheduler_port": 0,
        "dashboard_address": None,
        "threads_per_worker": 1,
    }
    with (
        LocalCluster(
            n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        victim = min(client.run(os.getpid).values())
        check(
            fleet,
            tmp_path,
            lambda: os.kill(victim, signal.SIGKILL),
            scheduler=cluster.scheduler_address,
        )


@pytest.mark.live
def test_a_lost_dask_scheduler_is_a_message(fleet, tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        **options,
    ) as cluster:
        control = Control(progress=lambda *_: cluster.close())
        address = cluster.scheduler_address
        result = thadam_ros.convert(fleet / "bags", tmp_path, scheduler=address, control=control)
    assert any("was not converted" in problem for problem in result.problems)
    thadam_ros.convert(fleet / "bags", tmp_path)
    assert stored(tmp_path, "pose") == stored(fleet / "serial", "pose")
