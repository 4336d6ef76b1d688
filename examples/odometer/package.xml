<?xml version="1.0"?>
<package format="3">
  <name>odometer</name>
  <version>1.0.0</version>
  <description>An example of a step for thadam_ros: the distance driven</description>
  <maintainer email="maintainers@example.org">thadam_ros maintainers</maintainer>
  <license>Apache-2.0</license>

  <exec_depend>thadam_ros</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
