"""What a robot that is left alone needs, over real DDS."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import time

import pytest

import thadam_ros
from support import ROOT, SECOND, eventually, has_module
from support.bags import STRING
from support.incidents import incidents, messages_in
from support.integers import INT32, flushed, logged, numbers, send
from support.mix import TABLES, assert_captured, counts_sent, publish, shipped_config
from support.pipelines import column, dataset, fields, plain, save, sink, stored
from support.s3 import KEY_ID, SECRET, finished_files
from thadam_ros.generate.automatic import LIVE_SOURCE

pytestmark = pytest.mark.live

CAMERA = "/camera/image_raw/compressed"
HAS_ROSBAG2 = has_module("rosbag2_py") and shutil.which("ros2")
STATIC = "tf2_msgs/msg/TFMessage" if has_module("tf2_msgs") else STRING
ESTOP = {
    "id": "estop",
    "when": {"signal": "/estop.data", "eq": True},
    "before": "2s",
    "after": "3s",
    "topics": [*TABLES, "/estop", "/tf_static", CAMERA],
}


def film(robot, camera, seconds, frames):
    for _ in range(round(seconds * 20)):
        frames.append(time.time_ns())
        camera.publish(camera.msg_type(format=str(frames[-1]), data=bytes(200_000)))
        time.sleep(0.05)


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_estop_under_the_workload_keeps_its_whole_window(is_killed, robot, thadam):
    from std_msgs.msg import String

    node = robot.capture(
        shipped_config() | {"triggers": [ESTOP], "wal": {"segment_bytes": "256KiB"}}
    )
    recorder = HAS_ROSBAG2 and robot.spawn(
        "ros2", "bag", "record", "-o", robot.folder / "bag", "--topics", *ESTOP["topics"]
    )
    listeners = 2 if recorder else 1
    static = robot.publisher(STATIC, "/tf_static", 0, latched=True)
    static.publish(static.msg_type())
    estop = robot.publisher("std_msgs/msg/Bool", "/estop", listeners)
    camera = robot.publisher("sensor_msgs/msg/CompressedImage", CAMERA, listeners)
    announced = robot.listen(String, "/thadam_capture/incidents", latched=True)
    workload = publish(robot, 12, listeners)
    logged(robot, 1000, "/imu")
    frames = []
    film(robot, camera, 3, frames)
    send(estop, [True])
    film(robot, camera, 1 if is_killed else 3.5, frames)
    if is_killed:
        robot.stop(node, signal.SIGKILL)
        assert thadam("recover", robot.data)[0] == thadam("recover", robot.data)[0] == 0
    else:
        assert json.loads(robot.until(lambda: announced)[0].data)["trigger"] == "estop"
        robot.stop(node)
    counts_sent(workload)

    (incident,) = incidents(robot.data)
    start, end = incident["start"], incident["end"]
    assert (end - start, incident["complete"]) == (5 * SECOND, not is_killed)
    kept = messages_in(incident["bag"])
    assert kept[0][:2] == ("/tf_static", start)
    for topic, table in TABLES.items():
        times = [at for at in column(stored(robot.data, table), "_log_time") if start <= at <= end]
        assert [at for name, at, _ in kept if name == topic] == times
    tables = thadam_ros.read_bag(incident["bag"])
    margin = SECOND // 5
    heard_until = kept[-1][
        1
    ]  # If the machine stalls at the end, what was sent then is logged later.
    sure = {str(at) for at in frames if start < at < min(heard_until, frames[-1]) - margin}
    assert sure <= set(tables[CAMERA]["format"].to_pylist())
    assert not list(robot.data.glob("parquet/camera*"))
    if recorder:
        robot.stop(recorder)
        assert_played(robot, incident, tables)
    if recorder and not is_killed:
        assert_same_from_the_bag(robot, incident, thadam)


def assert_played(robot, incident, tables):
    from sensor_msgs.msg import CompressedImage

    heard = robot.listen(CompressedImage, "/played", reliable=False)
    player = robot.spawn(
        "ros2", "bag", "play", incident["bag"], "--delay", "3", "--remap", f"{CAMERA}:=/played"
    )
    robot.until(lambda: player.poll() is not None)
    assert player.returncode == 0
    assert {image.format for image in heard} <= set(tables[CAMERA]["format"].to_pylist())
    assert len(heard) > len(tables[CAMERA]) // 2


def assert_same_from_the_bag(robot, live, thadam):
    """Two recorders log a message at slightly different times, which shows at a window's ends.

    On a busy machine rosbag2 loses some messages, which no incident from its bag can have.
    """
    desk = robot.folder / "desk"
    thadam("run", robot.folder / "capture.yaml", "--bag", robot.folder / "bag", "--data-dir", desk)
    (other,) = incidents(desk)
    margin = SECOND // 2
    assert abs(other["fired"] - live["fired"]) < margin
    recorded = {data for _, _, data in messages_in(robot.folder / "bag")}
    for one, two in itertools.permutations([live, other]):
        first, *rest = messages_in(one["bag"])
        inner = {data for _, at, data in rest if one["start"] + margin < at < one["end"] - margin}
        assert first[0] == "/tf_static"
        assert len(inner & recorded) > len(inner) // 2
        assert inner & recorded <= {data for _, _, data in messages_in(two["bag"])}


def test_a_new_depth_loses_nothing_of_a_publisher_that_stalls_meanwhile(robot):
    node = robot.capture(shipped_config())
    workload = publish(robot, 200)
    logged(robot, 100, "/imu")
    deep = {"id": "robot", "kind": "ros2_live"}
    deep["config"] = {"topics": [{"name": name, "qos": {"depth": 3000}} for name in TABLES]}
    save(robot.folder / "capture.yaml", shipped_config() | {"sources": [deep]})
    workload.send_signal(signal.SIGSTOP)
    assert robot.call("reload").success
    time.sleep(2.5)
    workload.send_signal(signal.SIGCONT)
    time.sleep(9)  # DDS sends again what such a burst has lost, at heartbeats that are 3 s apart.
    workload.send_signal(signal.SIGUSR1)
    counts_sent(workload)
    assert robot.stop(node) == 0
    for table in TABLES.values():
        numbers = column(stored(robot.data, table), "_sequence")
        if None in numbers:
            pytest.skip("this middleware does not number messages")
        assert sorted(numbers) == list(range(1, len(numbers) + 1))


def test_twenty_reloads_under_the_workload_lose_and_double_nothing(robot):
    node = robot.capture(shipped_config())
    workload = publish(robot, 200)
    logged(robot, 100, "/imu")
    extra = dataset(fields(header__frame_id="str"), "/imu", id="extra", decode="ros2")
    extra["match"]["source"] = "robot"
    deep = {"id": "robot", "kind": "ros2_live"}
    deep["config"] = {"topics": [{"name": name, "qos": {"depth": 3000}} for name in TABLES]}
    versions = [
        (True, shipped_config() | {"datasets": [*shipped_config()["datasets"], extra]}),
        (False, "version: 1\nsources: ["),
        (True, shipped_config() | {"sources": [deep], "triggers": [ESTOP]}),
        (False, shipped_config() | {"wal": {"fsync": "never"}}),
        (True, shipped_config() | {"sinks": [sink(compression="lz4")], "transforms": []}),
    ]
    for is_accepted, content in versions * 4:
        save(robot.folder / "capture.yaml", content)
        reply = robot.call("reload")
        assert reply.success == is_accepted, reply.message
    assert workload.poll() is None
    workload.send_signal(signal.SIGUSR1)
    sent = counts_sent(workload)
    assert robot.stop(node, signal.SIGHUP) == 0
    assert_captured(robot.data, sent)
    assert 0 < len(stored(robot.data, "extra")) < sent["/imu"]


def test_a_reload_starts_and_stops_topics(robot):
    robot.capture(numbers())
    old = robot.publisher(INT32, "/n")
    save(robot.folder / "capture.yaml", numbers("/m"))
    assert robot.call("reload").success
    send(robot.publisher(INT32, "/m"), [1])
    eventually(lambda: old.get_subscription_count() == 0)
    assert flushed(robot, 1) == [1]


def set_parameter(robot, name, value):
    from rcl_interfaces.srv import SetParameters
    from rclpy.parameter import Parameter

    client = robot.node.create_client(SetParameters, "/thadam_capture/set_parameters")
    assert client.wait_for_service(30)
    request = SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
    reply = client.call_async(request)
    robot.until(reply.done)
    return reply.result().results[0].successful


def test_tags_names_and_the_manual_trigger(robot):
    content = numbers(triggers=[{"id": "manual", "after": "0s"}])
    node = robot.capture(content, node_id="r7", tags="mission=m1,site=lab", **{"tags.shift": 2})
    publisher = robot.publisher(INT32, "/n")
    for value, mission in enumerate([43, ""]):
        send(publisher, [value])
        logged(robot, value + 1)
        assert set_parameter(robot, "tags.mission", mission)
    assert not set_parameter(robot, "tag.mission", "x")
    send(publisher, [2])
    assert robot.call("trigger").success
    assert robot.stop(node) == 0
    for tag, values in (
        ("mission=m1", [0]),
        ("mission=43", [1]),
        (["site=lab", "shift=2"], [0, 1, 2]),
    ):
        query = "SELECT data, node_id FROM d JOIN recordings USING (_recording) ORDER BY data"
        rows = thadam_ros.sql(robot.data, query, tag=tag).to_pylist()
        assert rows == [{"data": value, "node_id": "r7"} for value in values]
    assert [len(messages_in(incident["bag"])) for incident in incidents(robot.data)] == [3]


def test_its_own_messages_are_no_sign_of_life_and_its_diagnostics_get_no_rows(robot, thadam):
    from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus

    source = LIVE_SOURCE | {"config": {"auto_datasets": True, "topics": ["#", "/absent"]}}
    content = {"version": 1, "pipeline": {"min_free_disk": 0}, "sources": [source]}
    node = robot.capture(content, with_blobs=True)
    others = robot.publisher(DiagnosticArray, "/diagnostics")
    others.publish(DiagnosticArray(status=[DiagnosticStatus(name="motor")]))
    status = robot.publisher(INT32, "/go/_action/status")
    image = robot.publisher("sensor_msgs/msg/Image", "/image")
    send(status, [1])
    image.publish(image.msg_type(data=b"abc"))
    eventually(lambda: "no message has arrived for 10 s" in thadam("status", robot.data)[1])
    assert "nobody publishes /absent" in thadam("status", robot.data)[1]
    assert robot.stop(node) == 0
    assert column(stored(robot.data, "diagnostics"), "name") == ["motor"]
    assert column(stored(robot.data, "go__action_status"), "data") == [1]
    assert column(stored(robot.data, "image"), "data") == [b"abc"]


def test_uploads_come_through_outages_and_kill_9(robot, s3, thadam):
    rate = 400_000
    content = shipped_config()
    files = sink(rotation={"max_age": "1s"}, keep_for="1ns")
    content["sinks"] = [files, s3.sink(max_rate=rate, local_retention="delete_after_upload")]
    s3.link.stop()
    node = robot.capture(content)
    sent = counts_sent(publish(robot, 12))
    assert robot.call("flush").success
    finished = finished_files(robot.data)
    assert_captured(robot.data, sent)

    robot.stop(node, signal.SIGKILL)
    s3.link.start()
    s3.link.bytes_per_second = rate // 20
    node = robot.capture(content)
    eventually(lambda: s3.link.total > 100_000)
    robot.stop(node, signal.SIGKILL)
    s3.link.stop()
    assert s3.objects().items() < finished.items()
    assert finished_files(robot.data) | s3.objects() == finished

    s3.link.start()
    s3.link.bytes_per_second = None
    s3.link.sent.clear()
    node = robot.capture(content)
    eventually(lambda: not finished_files(robot.data), 90)
    assert s3.objects() == finished
    (first, _), *_, (last, _) = s3.link.sent
    assert s3.link.total <= 1.1 * rate * (last - first + 1)
    assert robot.stop(node) == 0
    written = b"".join(path.read_bytes() for path in robot.data.rglob("*") if path.is_file())
    for secret in (KEY_ID, SECRET):
        assert secret.encode() not in written + robot.log().encode() + b"".join(finished.values())


def test_the_robots_file_turns_red_when_a_sensor_stops_and_green_when_it_returns(
    robot, s3, thadam, monkeypatch
):
    from diagnostic_msgs.msg import DiagnosticArray

    environment = {
        "S3_ENDPOINT": s3.endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    text = (ROOT / "config/robot.yaml").read_text()
    config = save(
        robot.folder / "robot.yaml",
        text.replace("1GiB", "1MiB").replace("s3://fleet/robot-07", s3.url),
    )
    prefixes = os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)
    is_launched = shutil.which("ros2") and any(
        os.path.exists(f"{p}/lib/thadam_ros") for p in prefixes
    )
    if is_launched:
        arguments = (
            f"config:={config}",
            f"data_dir:={robot.data}",
            "respawn:=true",
            "namespace:=r7",
        )
        robot.spawn("ros2", "launch", "thadam_ros", "capture.launch.py", *arguments)
    else:
        robot.capture(config.read_text())

    def status():
        if is_launched:
            return subprocess.run(["ros2", "thadam", "status", robot.data], check=False).returncode
        return thadam("status", robot.data)[0]

    robot.publisher("std_msgs/msg/Bool", "/estop")
    heard = robot.listen(DiagnosticArray, "/diagnostics")

    def becomes(level):
        """The seconds until the node says so."""
        since = time.time()

        def stamp():
            return heard[-1].header.stamp.sec + heard[-1].header.stamp.nanosec / SECOND

        def worst():
            return max(own.level for own in heard[-1].status)

        robot.until(lambda: heard and stamp() > since and worst() == bytes([level]))
        return stamp() - since

    workload = publish(robot, 100)
    logged(robot, 3000, "/imu")
    becomes(0)
    eventually(lambda: status() == 0)
    workload.send_signal(signal.SIGSTOP)
    print(f"red after {becomes(2):.2f} s")
    assert status() == 4
    assert heard[-1].status[0].name == f"{'/r7/' if is_launched else ''}thadam_capture: capture"
    workload.send_signal(signal.SIGCONT)
    print(f"green after {becomes(0):.2f} s")
    eventually(lambda: status() == 0)


def test_a_condition_gives_the_same_spans_live_and_from_a_bag_across_a_kill(robot, thadam):
    """The bag is a snapshot of the node's own log, so it has the very same messages."""
    condition = "/speed.data > 5 and /distance.data < 3 and /fix.status.status >= STATUS_FIX"
    hold = SECOND // 10
    trigger = {"id": "t", "when": condition, "hold": "100ms", "before": "0s", "after": "0s"}
    content = {
        "version": 1,
        "pipeline": {"min_free_disk": "1MiB"},
        "sources": [{"id": "ros", "kind": "ros2_live", "config": {"auto_datasets": True}}],
        "wal": {"retain_for": "10m"},
        "triggers": [trigger],
    }
    node = robot.capture(content)
    speed, distance = (robot.publisher(INT32, name) for name in ("/speed", "/distance"))
    fix = robot.publisher("sensor_msgs/msg/NavSatFix", "/fix")

    def drive(ticks):
        for tick in ticks:
            send(speed, [tick // 4 % 10])
            send(distance, [tick // 7 % 5])
            fixed = fix.msg_type()
            fixed.status.status = 0
            fix.publish(fixed)
            time.sleep(0.02)

    drive(range(100))
    assert robot.call("flush").success
    drive(range(100, 158))
    robot.stop(node, signal.SIGKILL)
    node = robot.capture(content)
    eventually(lambda: robot.log().count("/fix") > 1)
    for publisher in (speed, distance, fix):
        robot.matched(publisher)
    drive(range(158, 400))
    assert robot.call("snapshot").success
    robot.stop(node)

    (bag,) = robot.data.glob("snapshots/*")
    thadam("run", robot.folder / "capture.yaml", "--bag", bag, "--data-dir", robot.folder / "desk")
    live, desk = (
        [own["fired"] for own in incidents(root)] for root in (robot.data, robot.folder / "desk")
    )
    for source in (bag, robot.data):
        starts = column(plain(thadam_ros.find(source, condition, hold="100ms")), "start")
        assert live == desk == [start + hold for start in starts]
    assert len(live) >= 4
