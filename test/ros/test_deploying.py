"""The launch file's arguments under the real `ros2 launch`, and an install/ that is shipped alone."""

import json
import os
import shutil
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import ROOT, eventually, has_module
from support.integers import INT32, flushed, logged, numbers, send
from support.pipelines import column, dataset, document, fields, save, stored

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(
        not (has_module("ros2launch") and has_module("colcon_ros") and shutil.which("ros2")),
        reason="the ros2 command, with launch, and colcon are not installed",
    ),
]
LAUNCH = "ros2 launch thadam_ros capture.launch.py"


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """An install/ with the package and the example, in another place than it was built in."""
    folder = tmp_path_factory.mktemp("deploying")
    package = folder / "workspace/src/thadam_ros"
    for name in ("thadam_ros", "launch", "config", "resource"):
        shutil.copytree(ROOT / name, package / name)
    for name in ("setup.py", "setup.cfg", "package.xml"):
        shutil.copy(ROOT / name, package)
    shutil.copytree(ROOT / "examples/odometer", package.with_name("odometer"))
    # In place of what `make robot` would download, its venv links to the libraries that are here.
    venv.create(package / ".venv-robot", symlinks=True)
    (libraries,) = package.glob(".venv-robot/lib/*/site-packages")
    (libraries / "here.pth").write_text("\n".join(site.getsitepackages()))
    build = [sys.executable, "-m", "colcon", "build"]
    subprocess.run(build, cwd=folder / "workspace", env=elsewhere(), check=True)
    (folder / "workspace/install").rename(folder / "install")
    shutil.rmtree(folder / "workspace")
    return folder / "install"


def elsewhere():
    """This environment without the package that is being tested."""
    environment = dict(os.environ)
    marks = ("thadam_ros", "lib/thadam_ros", "thadam")
    for name in ("PYTHONPATH", "AMENT_PREFIX_PATH", "PATH"):
        folders = environment.get(name, "").split(os.pathsep)
        kept = [own for own in folders if not any(Path(own, mark).exists() for mark in marks)]
        environment[name] = os.pathsep.join(kept)
    return environment


@pytest.fixture
def start(shipped, robot):
    def run(command):
        script = f"source {shipped}/local_setup.bash && exec {command}"
        return robot.spawn("bash", "-c", script, cwd=robot.folder, env=elsewhere())

    return run


def test_it_records_and_answers_with_no_src_and_with_a_step_that_colcon_built(start, robot):
    from geometry_msgs.msg import Point

    points = dataset(fields(x="f64", y="f64"), "/p", decode="ros2")
    step = {"kind": "odometer", "x": "x", "y": "y"}
    save(robot.folder / "p.yaml", document(points, [step], kind="ros2_live"))
    launch = start(f"{LAUNCH} config:=p.yaml data_dir:=data")
    publisher = robot.publisher(Point, "/p")
    for x in (0.0, 0.5, 1.0):
        publisher.publish(Point(x=x))
    eventually(lambda: robot.call("flush").success and len(stored(robot.data)) == 3)
    assert robot.stop(launch) == 0
    assert column(stored(robot.data), "distance") == [0, 0.5, 1]
    for command in ("thadam", "ros2 thadam"):
        assert start(f"{command} sql data 'SELECT max(distance) AS far FROM d'").wait() == 0
    assert start("thadam validate p.yaml").wait() == 0
    assert robot.log().count("far\n1") == 2


def test_a_params_file_with_arguments_that_override_it(start, robot):
    save(robot.folder / "p.yaml", numbers())
    given = {"config": "p.yaml", "data_dir": "unused", "start_paused": True, "nodeid": "r7"}
    given |= {"parameters": ["/robot"], "tags": {"site": "lab"}}
    save(robot.folder / "params.yaml", {"thadam_capture": {"ros__parameters": given}})
    launch = start(f"{LAUNCH} params_file:=params.yaml data_dir:=data with_blob:=true")
    send(publisher := robot.publisher(INT32, "/n"), [1])
    assert robot.call("resume").success
    send(publisher, [2])
    assert flushed(robot, 1) == [2]
    robot.until(lambda: robot.call("flush").success and stored(robot.data, "parameters"))
    assert robot.stop(launch, signal.SIGINT) == 0
    assert start("thadam sql data 'SELECT key, value FROM tags'").wait() == 0
    for told in ("did you mean 'node_id'?", "did you mean 'with_blobs'?", "site", "lab"):
        assert told in robot.log()


def test_start_paused_and_parameters_as_arguments(start, robot):
    save(robot.folder / "p.yaml", numbers())
    start(f"{LAUNCH} config:=p.yaml data_dir:=data start_paused:=true parameters:=/robot")
    robot.until(lambda: robot.call("flush").success and stored(robot.data, "parameters"))
    eventually(lambda: start("thadam status data --json > status.json").wait() == 0)
    assert json.loads((robot.folder / "status.json").read_text())["node"]["paused"]


def test_labels_in_a_params_file_stay_as_typed_unless_overridden(start, robot):
    labels = "node_id: 007, tags: {site: lab, build: 1.10}"
    text = f"/**/thadam_capture:\n  ros__parameters: {{config: p.yaml, data_dir: data, {labels}}}\n"
    save(robot.folder / "params.yaml", text)
    save(robot.folder / "p.yaml", numbers())
    launch = start(f"{LAUNCH} params_file:=params.yaml namespace:=r1 tags:=site=field")
    send(robot.publisher(INT32, "/n"), [1])
    logged(robot, 1)
    assert robot.stop(launch, signal.SIGINT) == 0
    query = "SELECT node_id, key, value FROM tags, recordings ORDER BY ALL"
    assert start(f"thadam sql data '{query}'").wait() == 0
    assert "007,build,1.10\n007,site,field\n" in robot.log()


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("absent.yaml", "No such file"),
        ("other.yaml", "has no ros__parameters for /thadam_capture"),
        ("other.yaml namespace:=r1", "has no ros__parameters for /r1/thadam_capture"),
    ],
)
def test_a_params_file_that_would_be_passed_over_is_refused(name, told, start, robot):
    heading = "thadam_capture" if "namespace" in name else "/r2/thadam_capture"
    save(robot.folder / "other.yaml", {heading: {"ros__parameters": {"data_dir": "data"}}})
    assert start(f"{LAUNCH} params_file:={name}").wait(60) == 1
    assert told in robot.log()
