<?xml version="1.0"?>
<package format="3">
  <name>thadam_ros</name>
  <version>0.3.0</version>
  <description>Typed, checked, query-ready Parquet from ROS 2 topics and bags</description>
  <maintainer email="maintainers@example.org">thadam_ros maintainers</maintainer>
  <license>Apache-2.0</license>

  <!-- The Python libraries have no rosdep keys in the versions needed: see docs/install.md. -->
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>python3-yaml</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2cli</exec_depend>
  <exec_depend>rosgraph_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>

  <test_depend>geometry_msgs</test_depend>
  <test_depend>launch_testing</test_depend>
  <test_depend>nav_msgs</test_depend>
  <test_depend>python3-pytest</test_depend>
  <test_depend>rosbag2_py</test_depend>
  <test_depend>sensor_msgs</test_depend>
  <test_depend>test_msgs</test_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
