"""What a fleet asks of the node: metrics, other nodes' parameters, and a start that is paused."""

import json
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import pytest
import yaml

import thadam_ros
from support import ROOT, SECOND, T0, eventually, free_port, server_program
from support.capture import STREAM, capturing, health_of, live, received
from support.integers import INT32, flushed, logged, numbers, send
from support.pipelines import dataset, fields, mistakes, parse, save, stored
from thadam_ros.capture import metrics
from thadam_ros.model.batch import Channel
from thadam_ros.signals.shapes import is_event_topic
from thadam_ros.wal.received import Received, Stream

RULES = ROOT / "config/alerts.yml"


def fetched(port, path="metrics"):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as reply:
        return reply.read().decode()
    return ""


def scraped(port):
    lines = (line.rpartition(" ") for line in fetched(port).splitlines() if line[0] != "#")
    return {name.removeprefix("thadam_"): float(value) for name, _, value in lines}


@contextmanager
def serving(content, root):
    with capturing(content | {"metrics": {"port": (port := free_port())}}, root) as capture:
        capture.start(threading.Event())
        yield capture, port


def test_the_metrics_and_status_have_the_same_figures(tmp_path, thadam):
    content = live(
        triggers=[{"id": "high", "when": "/t.v > 3", "before": "1s", "after": "0s"}],
        expect=[{"topic": "/absent"}],
        sinks=[
            {"id": "parquet"},
            {"id": "usb", "kind": "object_store", "config": {"url": "file:///proc/x"}},
        ],
    ) | {"grace": "100ms"}
    with capturing(content, tmp_path) as capture:
        capture.put(received([-1]))
    with serving(content, tmp_path) as (capture, port):
        capture.put(received(range(5), start=time.time_ns() - 4 * SECOND))
        capture.put(Received.of(STREAM, [b"{"], [time.time_ns()]))
        assert not capture.flush()
        eventually(lambda: scraped(port)['incidents_total{trigger="high"}'])
        time.sleep(1.5)
        found = scraped(port)
        status = json.loads(thadam("status", tmp_path, "--json")[1])
        text = fetched(port)
    assert found['topic_received_messages_total{topic="/t"}'] == 6
    assert (found['table_rows_total{table="parquet/d"}'], found["paused"]) == (5, 0)
    assert found['table_rejects_total{table="parquet/d"}'] == 1
    assert found['rule_broken{rule="expect.topic /absent"}'] == 1
    assert (found['status_level{part="expect"}'], found['upload_backlog_files{sink="usb"}']) == (
        2,
        3,
    )
    assert (status["topics"]["/t"]["received"], status["tables"]["parquet/d"]["rows"]) == (7, 6)
    assert status["node"]["stored_bytes"] == found["stored_bytes"] > 0
    assert (status["uploads"]["usb"]["backlog_files"], status["incidents"]["high"]["kept"]) == (
        3,
        1,
    )
    assert list(status["rules"]) == ["expect.topic /absent"]
    eventually(lambda: not fetched(port))
    for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]:
        names = [
            word.strip("()[]5m")
            for word in rule["expr"].replace("(", " ").split()
            if "thadam_" in word
        ]
        assert all(f"# TYPE {name} " in text for name in names)
    promtool = server_program("promtool")
    subprocess.run([promtool, "check", "metrics"], input=text.encode(), check=True)
    subprocess.run([promtool, "check", "rules", RULES], check=True)


def test_the_series_are_bounded_and_any_name_is_a_label(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_LABELLED", 3)
    with serving(live(dataset(fields(v="i32"), "/t")), tmp_path) as (capture, port):
        for topic in ('a"\\\n', *"bcde"):
            capture.put(received([0], stream=Stream(Channel(topic, "", "json"))))
        eventually(lambda: scraped(port).get('unlisted{kind="topics"}') == 2)
        names = [name for name in scraped(port) if name.startswith("topic_rate")]
    assert (len(names), names[0]) == (3, r'topic_rate_hertz{topic="a\"\\\n"}')


def test_a_taken_port_and_slow_clients_stop_no_recording(tmp_path):
    assert "not an IP address" in mistakes(live(metrics={"address": "robot"}))
    with serving(live(), tmp_path) as (capture, port), ExitStack() as clients:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))
        threads = threading.active_count()
        for _ in range(30):
            clients.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"GET /")
        capture.put(received([1]))
        assert (capture.flush(), threading.active_count() <= threads + 8) == ([], True)
        clients.close()
        with socket.create_server(("127.0.0.1", other := free_port())):
            capture.reload(parse(live(metrics={"port": other})))
            eventually(lambda: "metrics cannot be served" in health_of(capture)[1])
        eventually(lambda: scraped(other).get('status_level{part="capture"}') == 0)
        assert not fetched(port)


@pytest.mark.live
def test_prometheus_alerts_when_a_topic_stops(robot, tmp_path):
    from geometry_msgs.msg import PoseStamped

    program = server_program("prometheus")
    port, web = free_port(), free_port()
    poses = dataset(fields(pose__position__x="f64"), "/pose", decode="ros2")
    robot.capture(live(poses, metrics={"port": port}))
    job = {"job_name": "thadam", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings = {"global": often, "rule_files": [str(RULES)], "scrape_configs": [job]}
    robot.spawn(
        program,
        f"--config.file={save(tmp_path / 'prometheus.yml', settings)}",
        f"--storage.tsdb.path={tmp_path / 'tsdb'}",
        f"--web.listen-address=127.0.0.1:{web}",
    )

    def firing():
        alerts = json.loads(fetched(web, "api/v1/alerts"))["data"]["alerts"]
        return [
            (own["labels"]["alertname"], own["labels"]["topic"])
            for own in alerts
            if own["state"] == "firing"
        ]

    publisher = robot.publisher(PoseStamped, "/pose")
    for _ in range(400):
        pose = PoseStamped()
        pose.header.stamp = robot.node.get_clock().now().to_msg()
        publisher.publish(pose)
        time.sleep(0.02)
    assert firing() == []
    assert eventually(firing, 60) == [("ThadamTopicStopped", "/pose")]


@pytest.mark.live
def test_a_start_that_is_paused_and_a_parameter_that_is_misspelt(robot, thadam):
    robot.capture(numbers(), start_paused=True, exculde="/x")
    publisher = robot.publisher(INT32, "/n")
    send(publisher, [1])
    status = lambda: json.loads(thadam("status", robot.data, "--json")[1])  # noqa: E731
    eventually(lambda: status().get("topics", {}).get("/n", {}).get("ignored_while_paused"))
    assert thadam("status", robot.data)[0] == 0
    assert (status()["conditions"][0]["message"], status()["node"]["paused"]) == ("paused", True)
    assert robot.call("resume").success
    send(publisher, [2])
    assert flushed(robot, 1) == [2]
    warnings = [line for line in robot.log().splitlines() if "there is no parameter" in line]
    assert [line.endswith("did you mean 'exclude'?") for line in warnings] == [True]


@pytest.mark.live
def test_other_nodes_parameters_at_the_start_and_at_each_change(robot, thadam):
    import rclpy
    from rclpy.parameter import Parameter

    def kept():
        with suppress(thadam_ros.ThadamError):
            query = "SELECT node, name, type, value, number FROM parameters WHERE name != 'use_sim_time' AND name NOT LIKE 'start_%' ORDER BY _position"
            return [tuple(row.values()) for row in thadam_ros.sql(robot.data, query).to_pylist()]
        return []

    given = {"blob": [b"\1", b"\2"], "frames": ["a", "ü"], "gain": 0.5, "map": "lab", "on": True}
    for name, value in given.items():
        robot.node.declare_parameter(name, value)
    robot.node.declare_parameter("unset", Parameter.Type.INTEGER)
    frozen = rclpy.create_node("frozen", context=robot.context)  # Nobody spins it.
    content = numbers(source={"topics": ["/n"], "parameters": ["/frozen", "/absent", "robot"]})
    node = robot.capture(content, start_paused=True)
    assert robot.until(lambda: len(kept()) == 5) and sorted(kept()) == [
        ("/robot", "blob", "byte_array", "[1, 2]", None),
        ("/robot", "frames", "string_array", json.dumps(["a", "ü"]), None),
        ("/robot", "gain", "double", "0.5", 0.5),
        ("/robot", "map", "string", "lab", None),
        ("/robot", "on", "bool", "true", None),
    ]
    assert robot.call("resume").success
    for value in (0.5, 2.0, float("inf")):
        robot.node.set_parameters([Parameter("gain", value=value)])
    rclpy.create_node("other", context=robot.context).declare_parameter("secret", "x")
    send(robot.publisher(INT32, "/n"), [7])
    logged(robot, 1)
    robot.until(lambda: len(kept()) == 7)
    assert [row[3:] for row in kept()[5:]] == [("2.0", 2.0), ("Infinity", None)]
    told = "no parameters have come from /frozen, /absent"
    robot.until(lambda: told in thadam("status", robot.data)[1].replace("\n", " "))
    assert "thadam/parameters" not in thadam("status", robot.data)[1].partition("topic")[0]
    frozen.destroy_node()
    assert (robot.stop(node), len(kept()), len(stored(robot.data))) == (0, 7, 1)
    assert thadam("check", robot.data)[0] == 0


def test_a_users_topic_of_parameters_is_judged_like_any_other():
    assert list(map(is_event_topic, ("/thadam/parameters", "/gait_parameters"))) == [True, False]


def test_no_parameters_are_kept_by_default_or_by_a_wildcard(tmp_path):
    assert [table.id for table in parse(live()).tables] == ["d"]
    assert "not a node's name" in mistakes(live(source={"parameters": ["/a b"]}))
    with capturing(live(source={"parameters": ["/a"]}), tmp_path) as capture:
        capture.keep_parameters([json.dumps({"node": "/a", "name": "v", "v": 1})], T0)
    assert [len(stored(tmp_path, name)) for name in ("parameters", "d")] == [1, 0]
    assert not (tmp_path / "quarantine").exists()
