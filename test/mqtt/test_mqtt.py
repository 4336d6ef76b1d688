"""The MQTT source against a real Mosquitto on loopback."""

import getpass
import itertools
import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import paho.mqtt.client as paho
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import eventually, examples, require
from support.capture import capturing
from support.pipelines import column, dataset, document, fields, save, stored
from thadam_ros.mqtt.source import MqttSources
from thadam_ros.mqtt.subscriptions import without_overlaps

pytestmark = pytest.mark.live


class Rig:
    def __init__(self, folder):
        self.program = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
        require(self.program, "mosquitto is not installed")
        self.folder, self.processes = folder, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self, log, *command):
        with (self.folder / log).open("a") as stream:
            self.processes.append(subprocess.Popen(command, stdout=stream, stderr=stream))
        return self.processes[-1]

    def broker(self, settings="allow_anonymous true"):
        (self.folder / "broker.conf").write_text(
            f"user {getpass.getuser()}\npersistence true\npersistence_location {self.folder}/\n"
            f"max_queued_messages 100000\nlog_type all\nlistener {self.port} 127.0.0.1\n{settings}\n"
        )
        starts = self.log("broker.log").count(" running")
        process = self.start("broker.log", self.program, "-c", self.folder / "broker.conf")
        eventually(lambda: self.log("broker.log").count(" running") > starts)
        return process

    def node(self, content, ready="capturing"):
        before = self.log().count(ready)
        process = self.start(
            "node.log",
            sys.executable,
            "-m",
            "thadam_ros",
            "run",
            save(self.folder / "p.yaml", content),
            "--data-dir",
            self.folder / "data",
        )
        eventually(lambda: self.log().count(ready) > before)
        return process

    def log(self, name="node.log"):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def publisher(self, prepare=lambda client: None):
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, "robot", clean_session=False)
        prepare(client)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        return client


@pytest.fixture
def rig(tmp_path):
    yield (made := Rig(tmp_path))
    for process in made.processes:
        process.kill()
        process.wait()
    print(made.log())


def stop(process):
    process.send_signal(signal.SIGTERM)
    return process.wait(30)


def test_every_acknowledged_message_is_there_once_through_kills_and_a_broker_restart(rig):
    content = (
        "version: 1\npipeline: { node_id: gateway, min_free_disk: 0 }\n"
        f"sources: [{{ id: broker, kind: mqtt, config: {{ url: 'mqtt://127.0.0.1:{rig.port}' }} }}]\n{examples.DATASET}"
    )
    broker, node = rig.broker(), rig.node(content)
    client, receipts = rig.publisher(), []
    acknowledged = set()
    client.on_publish = lambda client, data, id, *_: acknowledged.add(id)
    for seq in range(1200):
        reading = {"micros": time.time_ns() // 1000, "milliamps": 3000}
        payload = json.dumps({"report": seq, "readings": [reading] * 2})
        receipts.append(client.publish(f"water/north/weir/p{seq % 3}/readings", payload, 1).mid)
        time.sleep(0.001)
        if seq in (200, 900):
            node.kill()
        elif seq in (300, 1000):
            node = rig.node(content)
        elif seq == 600:
            stop(broker)
        elif seq == 700:
            broker = rig.broker()
    eventually(lambda: acknowledged >= set(receipts), 60)
    last = json.dumps({"report": 1200, "readings": [], "last": 1})
    client.publish("water/north/weir/p0/readings", last, 1)
    eventually(
        lambda: any(b'"last"' in path.read_bytes() for path in rig.folder.glob("data/wal/*")), 60
    )
    client.disconnect()
    assert stop(node) == 0
    rows = stored(rig.folder / "data", "pumps")
    assert sorted((r["report"], r["reading"], r["pump"], r["current_a"]) for r in rows) == [
        (seq, index, f"p{seq % 3}", 3.0) for seq in range(1200) for index in (0, 1)
    ]


def values(rig, pipeline=None, **config):
    source = {"url": f"mqtt://127.0.0.1:{rig.port}", "client_id": "gateway", **config}
    return document(
        dataset(fields(v="i32"), "t"), kind="mqtt", source=source, pipeline=pipeline or {}
    )


def test_what_cannot_be_stored_is_not_acknowledged(rig):
    rig.broker()
    node = rig.node(values(rig, {"min_free_disk": "900TiB"}))
    rig.publisher().publish("t", '{"v": 1}', 1)
    eventually(lambda: "disk.low" in rig.log())
    assert (stop(node), "PUBACK from gateway" in rig.log("broker.log")) == (0, False)
    node = rig.node(values(rig))
    eventually(lambda: "PUBACK from gateway" in rig.log("broker.log"))
    assert (stop(node), column(stored(rig.folder / "data"), "v")) == (0, [1])


def test_tls_and_credentials_that_reach_no_log_or_file(rig, monkeypatch):
    folder, secret = rig.folder, "hunter2-s3cret"
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1", "-nodes"]
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-keyout",
            folder / "key",
            "-out",
            folder / "cert",
            *subject,
        ],
        check=True,
        capture_output=True,
    )
    subprocess.run(["mosquitto_passwd", "-c", "-b", folder / "users", "fleet", secret], check=True)
    rig.broker(f"certfile {folder}/cert\nkeyfile {folder}/key\npassword_file {folder}/users")
    monkeypatch.setenv("BROKER_PASSWORD", secret)
    url = f"mqtts://fleet:${{env:BROKER_PASSWORD}}@127.0.0.1:{rig.port}"
    stop(rig.node(values(rig, url=url), ready="certificate verify failed"))
    stop(
        rig.node(
            values(rig, url=url, password=f"not-{secret}", tls={"ca_file": "cert"}),
            ready="refuses us",
        )
    )
    node = rig.node(values(rig, url=url, tls={"ca_file": "cert"}))
    client = rig.publisher(
        lambda client: (client.tls_set(folder / "cert"), client.username_pw_set("fleet", secret))
    )
    client.publish("t", '{"v": 5}', 1)
    eventually(lambda: "PUBACK from gateway" in rig.log("broker.log"))
    assert (stop(node), column(stored(folder / "data"), "v")) == (0, [5])
    written = [
        path for path in (folder / "node.log", *(folder / "data").rglob("*")) if path.is_file()
    ]
    assert not [path for path in written if secret.encode() in path.read_bytes()]


def test_mqtt_beside_ros_topics(rig, robot):
    rig.broker()
    content = values(rig)
    content["sources"].append({"id": "ros", "kind": "ros2_live"})
    content["datasets"].append(
        dataset(fields(data="i32"), id="ros", decode="ros2")
        | {"match": {"source": "ros", "topic": "t"}}
    )
    robot.capture(content)
    publisher = robot.publisher("std_msgs/msg/Int32", "/t")
    publisher.publish(publisher.msg_type(data=1))
    eventually(lambda: "capturing t from" in robot.log())
    rig.publisher().publish("t", '{"v": 2}', 0)
    eventually(
        lambda: robot.call("flush").success and stored(robot.data) and stored(robot.data, "ros")
    )
    assert (column(stored(robot.data, "ros"), "data"), column(stored(robot.data), "v")) == (
        [1],
        [2],
    )


def arrived(rig, value):
    text = f'{{"v": {value}}}'.encode()
    eventually(lambda: any(text in path.read_bytes() for path in rig.folder.glob("data/wal/*")))


@pytest.mark.parametrize("clean_start", [False, True])
def test_a_retained_message_is_stored_once(clean_start, rig):
    rig.broker()
    client = rig.publisher()
    client.publish("t", '{"v": 0}', 1, retain=True).wait_for_publish()
    for value in (1, 2, 3):
        node = rig.node(values(rig, clean_start=clean_start))
        client.publish("t", json.dumps({"v": value}), 1, retain=clean_start or value == 2)
        arrived(rig, value)
        assert stop(node) == 0
    client.disconnect()
    assert column(stored(rig.folder / "data"), "v") == [0, 1, 2, 3]


def test_overlapping_filters_become_one_and_a_removed_one_is_unsubscribed(rig):
    def content(*filters):
        source = {"url": f"mqtt://127.0.0.1:{rig.port}", "topics": list(filters)}
        return document(dataset(fields(v="i32")), kind="mqtt", source=source)

    rig.broker()
    client = rig.publisher()
    assert stop(rig.node(content("old"))) == 0
    node = rig.node(content("a/+/c", "a/b/+", "a/b/c"))
    eventually(lambda: "Received UNSUBSCRIBE" in rig.log("broker.log"))
    for value, topic in enumerate(["old", "a/b/c", "a/x/y", "a/b/y"]):
        client.publish(topic, json.dumps({"v": value}), 1)
    arrived(rig, 3)
    client.disconnect()
    assert (stop(node), column(stored(rig.folder / "data"), "v")) == (0, [1, 3])
    assert rig.log().count("capturing a/") == 1


@given(st.lists(st.from_regex(r"([ab+]/){0,2}[ab+#]", fullmatch=True), max_size=4))
def test_no_topic_matches_two_subscriptions_and_none_is_lost(filters):
    cover = without_overlaps(dict.fromkeys(filters, 1))
    for depth in range(1, 5):
        for topic in map("/".join, itertools.product("abc", repeat=depth)):
            copies = sum(paho.topic_matches_sub(name, topic) for name in cover)
            assert any(paho.topic_matches_sub(name, topic) for name in filters) <= copies <= 1


def test_a_grant_of_qos_0_is_remarked_on(rig):
    rig.broker("allow_anonymous true\nmax_qos 0")
    rig.node(values(rig))
    assert "grants only QoS 0 for t" in rig.log()


def test_a_pause_stores_none_of_its_messages(rig):
    rig.broker()
    source = {"url": f"mqtt://127.0.0.1:{rig.port}"}
    content = document(dataset(fields(v="i32"), "t"), kind="mqtt", source=source)
    with capturing(content, rig.folder / "data") as capture, closing(MqttSources(capture)) as mqtt:
        mqtt.follow(capture.pipeline)
        eventually(lambda: "Sending SUBACK" in rig.log("broker.log"))
        client = rig.publisher()
        capture.pause(time.time_ns())
        client.publish("t", '{"v": 1}', 1)
        eventually(lambda: "Received PUBACK" in rig.log("broker.log"))
        capture.resume(time.time_ns())
        client.publish("t", '{"v": 2}', 1)
        eventually(lambda: rig.log("broker.log").count("Received PUBACK") == 2)
        client.loop_stop()
    assert column(stored(rig.folder / "data"), "v") == [2]
