"""A program that follows a released manual keeps working."""

import ast
import pkgutil
from pathlib import Path

import pytest

import thadam_ros
from support import ROOT
from support.integers import numbers
from support.interface import facts

NODE_PARAMETERS = {"config", "data_dir", "bag", "topics", "exclude", "use_sim_time"}


def test_commands_config_keys_json_and_python_names(tmp_path):
    released = Path(__file__).with_name("released_interface.txt").read_text().splitlines()
    assert len(released) > 400
    assert set(released) - set(facts(tmp_path)) == set()


def test_the_launch_arguments():
    tree = ast.parse((ROOT / "launch/capture.launch.py").read_text())
    tables = [node.value for node in tree.body if isinstance(node, ast.Assign)]
    names = {key.value for table in tables if isinstance(table, ast.Dict) for key in table.keys}
    assert names >= NODE_PARAMETERS | {"namespace", "log_level"}


@pytest.mark.live
def test_the_nodes_parameters_services_and_topics(robot):
    from rcl_interfaces.srv import ListParameters

    robot.capture(numbers())
    for service in ("pause", "resume", "flush"):
        assert robot.call(service).success
    assert "WAL is empty" in robot.call("snapshot").message
    client = robot.node.create_client(ListParameters, "/thadam_capture/list_parameters")
    assert client.wait_for_service(30)
    reply = client.call_async(ListParameters.Request())
    robot.until(reply.done)
    assert set(reply.result().result.names) >= NODE_PARAMETERS
    topics = {
        "/diagnostics": ["diagnostic_msgs/msg/DiagnosticArray"],
        "/thadam_capture/segments": ["std_msgs/msg/String"],
    }
    robot.until(lambda: topics.items() <= dict(robot.node.get_topic_names_and_types()).items())


def test_no_module_hides_a_public_name():
    modules = {own.name for own in pkgutil.iter_modules(thadam_ros.__path__)}
    assert modules.isdisjoint(thadam_ros.__all__)
