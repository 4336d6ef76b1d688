"""Beside the real rosbag2 and the real `ros2` command."""

import re
import shutil
import signal
import subprocess

import pytest

import thadam_ros
from support import eventually, has_module
from support.bags import poses, write_mcap
from support.completion import completions
from support.mix import TABLES, assert_captured, counts_sent, publish, shipped_config
from support.pipelines import column, plain, same, save, stored
from thadam_ros.generate.automatic import LIVE_SOURCE

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(not has_module("rosbag2_py"), reason="rosbag2_py is not installed"),
    pytest.mark.skipif(not shutil.which("ros2"), reason="the ros2 command is not installed"),
]
AUTOMATIC = {"version": 1, "pipeline": {"min_free_disk": 0}, "sources": [LIVE_SOURCE]}


def ros2(*arguments):
    return subprocess.run(
        ["ros2", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        stdin=subprocess.DEVNULL,
    )


def own_fields(rows):
    return [{name: value for name, value in row.items() if name[0] != "_"} for row in rows]


@pytest.mark.parametrize(
    "name",
    [
        "abitobot-jazzy",
        "jazzy-mcap-split",
        "jazzy-mcap-zstd-message",
        "jazzy-sqlite3-zstd-file",
        "jazzy-sqlite3-killed",
        "rb2-types-db3",
        "robot-kf-odom",
    ],
)
def test_the_rosbag2_py_reader_gives_the_native_readers_values(name, shared, tmp_path, thadam):
    bag = shutil.copytree(shared / "bags" / name, tmp_path / "bag")
    before = sorted(bag.iterdir())
    assert thadam("convert", bag, "-o", tmp_path / "native")[0] == 0
    text = (
        (tmp_path / "native/pipeline.yaml")
        .read_text()
        .replace("    config:\n", "    config:\n      reader: rosbag2_py\n")
    )
    assert thadam("run", save(tmp_path / "p.yaml", text), "--data-dir", tmp_path / "plugin")[0] == 0
    for folder in (tmp_path / "native/parquet").iterdir():
        native, plugin = (
            sorted(stored(tmp_path / side, folder.name), key=lambda r: r["_log_time"])
            for side in ("native", "plugin")
        )
        assert same(own_fields(plugin), own_fields(native))
        assert column(plugin, "_log_time") == column(native, "_log_time")
    assert sorted(bag.iterdir()) == before


def test_ros2_thadam_is_the_same_program(tmp_path, thadam):
    if "thadam" not in ros2("--help").stdout:
        pytest.skip("thadam_ros is not in a sourced workspace")
    bag = write_mcap(tmp_path / "a.mcap", poses(3))
    assert ros2("thadam", "inspect", bag, "--json").stdout == thadam("inspect", bag, "--json")[1]
    assert "convert my_bag" in ros2("thadam", "--help").stdout
    assert "--with-blobs" in ros2("thadam", "convert", "--help").stdout
    assert ros2("thadam", "validate", "missing.yaml").returncode == 2
    assert completions(["ros2"], "ros2 thadam fi", tmp_path) == ["find"]
    assert completions(["ros2"], f"ros2 thadam export {bag} /p", tmp_path) == ["/pose"]


def play(robot, bag):
    """Discovery may take seconds, so the player waits until the node has subscribed."""
    earlier = len(robot.log())
    node = robot.capture(AUTOMATIC, data_dir=robot.folder / "played")
    flags = ["--start-paused", "--disable-keyboard-controls", "--wait-for-all-acked", "2000"]
    player = robot.spawn("ros2", "bag", "play", bag, *flags)
    lines = [f"capturing {topic} " for topic in thadam_ros.read_bag(bag)]
    eventually(lambda: all(line in robot.log()[earlier:] for line in lines))
    resume = ros2("service", "call", "/rosbag2_player/resume", "rosbag2_interfaces/srv/Resume")
    assert (resume.returncode, player.wait(60), robot.stop(node)) == (0, 0, 0)
    return robot.folder / "played"


def test_playing_a_bag_into_the_node_gives_the_values_of_converting_it(shared, robot):
    played = play(robot, bag := shared / "bags/jazzy-mcap-default")
    for topic, table in thadam_ros.read_bag(bag).items():
        assert same(own_fields(stored(played, topic[1:])), own_fields(plain(table)))


def test_a_span_that_find_has_cut_plays(robot):
    whole = write_mcap(robot.folder / "a.mcap", poses(100))
    condition = "/pose.pose.position.x >= 20 and /pose.pose.position.x < 50"
    found = thadam_ros.find(whole, condition, cut=robot.folder / "cut", before="0s", after="0s")
    played = play(robot, found["bag"][0].as_py())
    assert column(stored(played, "pose"), "pose.position.x") == list(range(20, 51))


def test_beside_the_recorder_the_node_gets_everything_and_our_files_play(robot):
    recorder = robot.spawn(
        "ros2",
        "bag",
        "record",
        "-o",
        robot.folder / "bag",
        "--topics",
        *TABLES,
        stdin=subprocess.DEVNULL,
    )
    eventually(lambda: "Listening for topics" in robot.log())
    content = shipped_config() | {"wal": {"retain_for": "1h", "segment_bytes": "1MiB"}}
    node = robot.capture(content)
    sent = counts_sent(publish(robot, seconds=5, subscribers=2))
    snapshot = robot.call("snapshot").message
    assert (robot.stop(node), robot.stop(recorder, signal.SIGTERM)) == (0, 0)
    assert_captured(robot.data, sent)
    recorded = thadam_ros.read_bag(robot.folder / "bag")
    for topic, count in sent.items():  # Its queues are short, so on a busy machine it loses some.
        assert count // 2 < len(recorded[topic]) <= count

    sealed = min((robot.data / "wal").iterdir())
    for bag in (snapshot, sealed):
        counts = {topic: len(table) for topic, table in thadam_ros.read_bag(bag).items()}
        listed = re.findall(r"Topic: (\S+) \|.*Count: (\d+)", ros2("bag", "info", bag).stdout)
        assert {topic: int(count) for topic, count in listed} == counts
        assert (counts == sent) == (bag == snapshot)
        shutil.rmtree(robot.folder / "played", ignore_errors=True)
        played = play(robot, bag)
        assert {topic: len(stored(played, topic[1:])) for topic in counts} == counts
