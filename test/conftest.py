import logging
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from support import ROOT, SHARED, has_module, missing_test_packages, shared_memory
from support.disks import Ext4
from support.sweeps import chosen, is_sweep

EXHAUSTIVE_TIMEOUT_SECONDS = 1800

shared_memory.make_private()

pytest.register_assert_rewrite("support.manual")

if has_module("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

# Where launch_testing is installed, its plugin has set a logger class that does not propagate. Our
# modules' messages would then reach neither caplog nor the command line's handler.
logging.setLoggerClass(logging.Logger)

# DDS multicasts by default. Every process that a test starts inherits these.
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_LOCALHOST_ONLY"] = "1"
os.environ["ROS_DOMAIN_ID"] = "19"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"):
    os.environ.pop(name, None)
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
os.environ["GIT_CONFIG_GLOBAL"] = os.environ["GIT_CONFIG_SYSTEM"] = os.devnull
os.environ["no_proxy"] = "127.0.0.1,localhost"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
if Path(sys.prefix, "share", "ament_index").is_dir():
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)

# Under nohup, or in a script's background, these are ignored. A process that a test starts would
# inherit that, and could not be stopped by them. It does not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run every case of each sweep, and live tests at their full length",
    )


def pytest_ignore_collect(collection_path):
    """A robot's workspace may have only the package itself. One test then says what is missing."""
    is_test = collection_path.name.startswith("test_") and collection_path.suffix == ".py"
    if is_test and collection_path.name != "test_install.py" and missing_test_packages():
        return True
    return None


def pytest_configure(config):
    config.pluginmanager.import_plugin("support.side_by_side")


@pytest.hookimpl(tryfirst=True)  # -m reads the marks in this same hook.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_sweep(item):
            item.add_marker("exhaustive")
        is_long = config.getoption("exhaustive") and item.get_closest_marker("exhaustive")
        if is_long and config.pluginmanager.hasplugin("timeout"):
            item.add_marker(pytest.mark.timeout(EXHAUSTIVE_TIMEOUT_SECONDS))


@pytest.fixture
def exhaustive(request):
    """Whether --exhaustive was given. A test that asks gets the marker `exhaustive`."""
    return request.config.getoption("exhaustive")


@pytest.fixture
def sweep(request):
    """`sweep(cases, count)` lists all the cases with --exhaustive, and else `count` of them.

    The sample keeps their order, has the first and the last, and is seeded by the test's name. A
    test that asks for this gets the marker `exhaustive`.
    """
    return partial(chosen, request.config, seed=request.node.name)


@pytest.fixture(autouse=True)
def ros_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ROS_HOME", str(tmp_path_factory.getbasetemp() / "ros_home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of outside material. Without it a test skips, in CI too."""
    if not (SHARED / "bags/manifest.json").exists():
        pytest.skip("an extra check against outside files, which $THADAM_SHARED can name")
    return SHARED


@pytest.fixture
def no_workspace(monkeypatch):
    monkeypatch.delenv("AMENT_PREFIX_PATH", raising=False)


@pytest.fixture
def ext4(tmp_path):
    """A file system of its own for the data folder. Ask for it before `robot`."""
    with Ext4(tmp_path / "data").mounted() as disk:
        yield disk


@pytest.fixture
def thadam(capsys):
    """Run a command in this process, and give its status, stdout and stderr."""
    from thadam_ros.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture(params=["bag", "folder"])
def recorded(request, tmp_path):
    """`recorded(messages)` is a bag of them and, in a second test, a data folder. It takes a bag too."""
    import thadam_ros
    from support.bags import write_mcap

    def make(messages):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        bag = messages if isinstance(messages, Path) else write_mcap(folder / "a.mcap", messages)
        if request.param == "bag":
            return bag
        thadam_ros.convert(bag, folder / "out", with_blobs=True)
        return folder / "out"

    return make


class Errand(NamedTuple):
    bag: Path
    folder: Path


@pytest.fixture(scope="session")
def errand(tmp_path_factory):
    """The sample robot's errand as a bag and as a data folder, which no test may change."""
    import thadam_ros
    from demo import errand_robot
    from support import T0
    from support.bags import write_mcap

    root = tmp_path_factory.mktemp("errand")
    thadam_ros.convert(write_mcap(root / "a.mcap", errand_robot.recording(T0, 0.6)), root / "out")
    return Errand(root / "a.mcap", root / "out")


@pytest.fixture(scope="session")
def s3_server():
    from support.s3 import running_moto

    with running_moto() as port:
        yield port


@pytest.fixture
def s3(s3_server):
    """An empty bucket on a real S3 protocol, behind a link that can be cut and slowed."""
    from support.s3 import Store

    with Store(s3_server) as store:
        yield store


@pytest.fixture
def elapse(monkeypatch):
    """`elapse(nanoseconds)` has that much time pass over every data folder, at once."""
    from thadam_ros.store import age

    real = age.uptime
    skipped = []
    monkeypatch.setattr(age, "uptime", lambda: real() + sum(skipped))
    return skipped.append


@pytest.fixture
def robot(tmp_path):
    """A real rclpy node in a domain of its own, which can start capture nodes."""
    from support import require_module

    require_module("rclpy")
    from support.live import Robot

    with Robot(tmp_path) as made:
        yield made
