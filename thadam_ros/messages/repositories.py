"""Where the well-known message packages live that a distro's standard types do not include."""

from __future__ import annotations

_REPOSITORIES = {
    "ackermann_msgs": "ros-drivers/ackermann_msgs",
    "autoware_auto_control_msgs": "tier4/autoware_auto_msgs",
    "autoware_auto_perception_msgs": "tier4/autoware_auto_msgs",
    "autoware_auto_planning_msgs": "tier4/autoware_auto_msgs",
    "autoware_auto_vehicle_msgs": "tier4/autoware_auto_msgs",
    "autoware_control_msgs": "autowarefoundation/autoware_msgs",
    "autoware_perception_msgs": "autowarefoundation/autoware_msgs",
    "autoware_planning_msgs": "autowarefoundation/autoware_msgs",
    "autoware_vehicle_msgs": "autowarefoundation/autoware_msgs",
    "can_msgs": "ros-industrial/ros_canopen",
    "control_msgs": "ros-controls/control_msgs",
    "controller_manager_msgs": "ros-controls/ros2_control",
    "gazebo_msgs": "ros-simulation/gazebo_ros_pkgs",
    "geographic_msgs": "ros-geographic-info/geographic_info",
    "irobot_create_msgs": "iRobotEducation/irobot_create_msgs",
    "map_msgs": "ros-planning/navigation_msgs",
    "mavros_msgs": "mavlink/mavros",
    "moveit_msgs": "moveit/moveit_msgs",
    "nav2_msgs": "ros-navigation/navigation2",
    "px4_msgs": "PX4/px4_msgs",
    "turtlebot3_msgs": "ROBOTIS-GIT/turtlebot3_msgs",
    "velodyne_msgs": "ros-drivers/velodyne",
    "vision_msgs": "ros-perception/vision_msgs",
}


def repository_of(type_name: str) -> str | None:
    """The address of the repository that defines a type, if it is well known."""
    repository = _REPOSITORIES.get(type_name.partition("/")[0])
    return repository and f"https://github.com/{repository}"
