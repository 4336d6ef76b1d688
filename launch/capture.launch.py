"""Start the thadam_capture node. With no arguments it captures every topic."""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

TEXT_PARAMETERS = {
    "config": "The pipeline file. With none, every topic gets a generated dataset.",
    "data_dir": "Where to write. The default is the pipeline's, or else $ROS_HOME/thadam.",
    "bag": "Read this bag instead of live topics, and then exit.",
    "topics": "Only these topic filters, separated by commas.",
    "exclude": "None of these topic filters, separated by commas.",
    "node_id": "The robot's name. The default is the pipeline's, or else the host name.",
    "tags": "Labels for what is recorded, such as mission=m42,site=lab.",
}
SWITCH_PARAMETERS = {
    "with_blobs": ("false", "Generate datasets for images and the like too, with their bytes."),
    "use_sim_time": ("false", "Take log times from /clock."),
    "fastdds_repair": ("true", "Repair Fast DDS's shared-memory ports after a crash."),
}
OTHER_ARGUMENTS = {
    "respawn": ("false", "Start the node again if it ends."),
    "namespace": ("", "The node's namespace."),
    "log_level": ("info", "debug, info, warn or error."),
}


def generate_launch_description() -> LaunchDescription:
    """The capture node, and the launch arguments that become its parameters."""
    arguments = {name: ("", text) for name, text in TEXT_PARAMETERS.items()}
    arguments |= SWITCH_PARAMETERS | OTHER_ARGUMENTS
    types = dict.fromkeys(TEXT_PARAMETERS, str) | dict.fromkeys(SWITCH_PARAMETERS, bool)
    parameters = {
        name: ParameterValue(LaunchConfiguration(name), value_type=kind)
        for name, kind in types.items()
    }
    node = Node(
        package="thadam_ros",
        executable="capture",
        name="thadam_capture",
        namespace=LaunchConfiguration("namespace"),
        parameters=[parameters],
        ros_arguments=["--log-level", LaunchConfiguration("log_level")],
        output="both",
        respawn=LaunchConfiguration("respawn"),
        respawn_delay=2.0,
    )
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=text)
        for name, (default, text) in arguments.items()
    ]
    return LaunchDescription([*declarations, node])
