"""Start the thadam_capture node. With no arguments it captures every topic."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.logging import get_logger
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue
from launch_ros.utilities import prefix_namespace

NAME = "thadam_capture"
TEXT_PARAMETERS = {
    "config": "The pipeline file. With none, the tables are generated.",
    "data_dir": "Where to write. The default is the pipeline's, or else $ROS_HOME/thadam.",
    "bag": "Read this bag instead of live topics, and then exit.",
    "topics": "Only these topic filters, separated by commas.",
    "exclude": "None of these topic filters, separated by commas.",
    "node_id": "The robot's name. The default is the pipeline's, or else the host name.",
    "tags": "Labels for what is recorded, such as mission=m42,site=lab.",
    "parameters": "Nodes whose parameters are kept in a table, separated by commas.",
}
SWITCH_PARAMETERS = {
    "with_blobs": "With true, generate datasets for images and the like too, with their bytes.",
    "start_paused": "With true, record nothing until ~/resume is called, after a respawn too.",
    "use_sim_time": "With true, take log times from /clock.",
    "fastdds_repair": "With false, leave Fast DDS's shared-memory ports alone after a crash.",
}
OTHER_ARGUMENTS = {
    "params_file": ("", "A YAML file of the node's parameters. The other arguments override it."),
    "respawn": ("false", "With true, start the node again 2 s after it ends."),
    "namespace": ("", "The node's namespace."),
    "log_level": ("info", "debug, info, warn or error."),
}
ARGUMENTS = {name: ("", text) for name, text in (TEXT_PARAMETERS | SWITCH_PARAMETERS).items()}
ARGUMENTS |= OTHER_ARGUMENTS


def generate_launch_description() -> LaunchDescription:
    """The capture node, and the launch arguments that become its parameters."""
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=text)
        for name, (default, text) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=capture_node)])


def capture_node(context: LaunchContext) -> list[Node]:
    """An argument that is left empty is not passed on, so that it overrides no file."""
    given = context.launch_configurations
    for name in given.keys() - ARGUMENTS.keys():  # A file that includes this one has its own.
        for meant in difflib.get_close_matches(name, ARGUMENTS, n=1, cutoff=0.85):
            get_logger(NAME).warning(f"there is no argument {name}; did you mean '{meant}'?")
    types = dict.fromkeys(TEXT_PARAMETERS, str) | dict.fromkeys(SWITCH_PARAMETERS, bool)
    parameters = {
        name: ParameterValue(LaunchConfiguration(name), value_type=kind)
        for name, kind in types.items()
        if given[name]
    }
    namespace = prefix_namespace(given.get("ros_namespace"), given["namespace"] or None)
    full_name = re.sub("/+", "/", f"/{namespace or ''}/{NAME}")
    node = Node(
        package="thadam_ros",
        executable="capture",
        name=NAME,
        namespace=LaunchConfiguration("namespace"),
        parameters=[*from_file(given["params_file"], full_name), *filter(None, [parameters])],
        ros_arguments=["--log-level", LaunchConfiguration("log_level")],
        output="both",
        respawn=LaunchConfiguration("respawn"),
        respawn_delay=2.0,
    )
    return [node]


def from_file(argument: str, node: str) -> list[Any]:
    """ROS would pass over a file that is missing or is for another node, and record by default."""
    if not argument:
        return []
    path = Path(argument).expanduser()
    with path.open("rb") as file:
        given = dict(flattened(yaml.load(file, yaml.BaseLoader)))
    own = {}
    for keys, value in given.items():
        if "ros__parameters" in keys[1:-1]:
            at = keys.index("ros__parameters")
            if names_node("/".join(keys[:at]), node):
                own[".".join(keys[at + 1 :])] = value
    if not own:
        raise ValueError(f"{path} has no ros__parameters for {node}; put them under /**/{NAME}")
    # ROS would take the label 007 for the number 7.
    labels = {
        name: ParameterValue(value, value_type=str)
        for name, value in own.items()
        if isinstance(value, str) and (name == "node_id" or name.startswith("tags."))
    }
    return [str(path), *filter(None, [labels])]


def flattened(content: Any, *keys: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value of some YAML, after the keys that lead to it."""
    if isinstance(content, dict):
        for key, inner in content.items():
            yield from flattened(inner, *keys, key)
    else:
        yield keys, content


def names_node(heading: str, node: str) -> bool:
    """Whether a heading of a parameter file is for the node with this full name."""
    wildcards = {"*": r"/\w+", "**": r"(/\w+)*"}
    parts = (wildcards.get(own, re.escape(f"/{own}")) for own in heading.split("/") if own)
    return bool(re.fullmatch("".join(parts), node))
