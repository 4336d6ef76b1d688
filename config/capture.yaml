# Four common topics, with every field. Copy this file, and then:
#
#   thadam validate my.yaml
#   ros2 launch thadam_ros capture.launch.py config:=my.yaml    # on the robot
#   thadam run my.yaml --bag my_bag --data-dir out              # the same tables from a bag
version: 1

pipeline:
  name: capture
  # data_dir: ./data     # relative to this file; the default is $ROS_HOME/thadam
  min_free_disk: 1GiB    # below this nothing is written, so other recorders keep their room

sources:
  # It subscribes to the topics that the datasets match, with the publishers' own QoS.
  - { id: robot, kind: ros2_live }

# Each dataset is a table. A field is read from the message path that its name spells, unless it
# has a `from`. Its id is its identity for good: rename it freely, but never reuse an id.
datasets:
  - id: joints
    match: { source: robot, topic: /joint_states }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: header.frame_id, type: str }
      - { id: 1001, name: name,            type: "list<str>" }
      - { id: 1002, name: position,        type: "list<f64>" }
      - { id: 1003, name: velocity,        type: "list<f64>" }
      - { id: 1004, name: effort,          type: "list<f64>" }

  - id: pose
    match: { source: robot, topic: /robot_pose }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: header.frame_id,    type: str }
      - { id: 1001, name: pose.position.x,    type: f64, unit: m }
      - { id: 1002, name: pose.position.y,    type: f64, unit: m }
      - { id: 1003, name: pose.position.z,    type: f64, unit: m }
      - { id: 1004, name: pose.orientation.x, type: f64 }
      - { id: 1005, name: pose.orientation.y, type: f64 }
      - { id: 1006, name: pose.orientation.z, type: f64 }
      - { id: 1007, name: pose.orientation.w, type: f64 }

  - id: odom
    match: { source: robot, topic: /odom }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: header.frame_id,         type: str }
      - { id: 1001, name: child_frame_id,          type: str }
      - { id: 1002, name: pose.pose.position.x,    type: f64, unit: m }
      - { id: 1003, name: pose.pose.position.y,    type: f64, unit: m }
      - { id: 1004, name: pose.pose.position.z,    type: f64, unit: m }
      - { id: 1005, name: pose.pose.orientation.x, type: f64 }
      - { id: 1006, name: pose.pose.orientation.y, type: f64 }
      - { id: 1007, name: pose.pose.orientation.z, type: f64 }
      - { id: 1008, name: pose.pose.orientation.w, type: f64 }
      - { id: 1009, name: pose.covariance,         type: "list<f64>" }
      - { id: 1010, name: twist.twist.linear.x,    type: f64, unit: m/s }
      - { id: 1011, name: twist.twist.linear.y,    type: f64, unit: m/s }
      - { id: 1012, name: twist.twist.linear.z,    type: f64, unit: m/s }
      - { id: 1013, name: twist.twist.angular.x,   type: f64, unit: rad/s }
      - { id: 1014, name: twist.twist.angular.y,   type: f64, unit: rad/s }
      - { id: 1015, name: twist.twist.angular.z,   type: f64, unit: rad/s }
      - { id: 1016, name: twist.covariance,        type: "list<f64>" }

  - id: imu
    match: { source: robot, topic: /imu }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: header.frame_id,                type: str }
      - { id: 1001, name: orientation.x,                  type: f64 }
      - { id: 1002, name: orientation.y,                  type: f64 }
      - { id: 1003, name: orientation.z,                  type: f64 }
      - { id: 1004, name: orientation.w,                  type: f64 }
      - { id: 1005, name: orientation_covariance,         type: "list<f64>" }
      - { id: 1006, name: angular_velocity.x,             type: f64, unit: rad/s }
      - { id: 1007, name: angular_velocity.y,             type: f64, unit: rad/s }
      - { id: 1008, name: angular_velocity.z,             type: f64, unit: rad/s }
      - { id: 1009, name: angular_velocity_covariance,    type: "list<f64>" }
      - { id: 1010, name: linear_acceleration.x,          type: f64, unit: m/s2 }
      - { id: 1011, name: linear_acceleration.y,          type: f64, unit: m/s2 }
      - { id: 1012, name: linear_acceleration.z,          type: f64, unit: m/s2 }
      - { id: 1013, name: linear_acceleration_covariance, type: "list<f64>" }

# These checks flag rows in _quality_status and _quality_reason. They drop nothing.
transforms:
  - { kind: joint_state, dataset: joints, allow_nan: [effort] }
  - { kind: pose, dataset: pose }
  - { kind: pose, dataset: odom, prefix: pose.pose }

sinks:
  - id: parquet
    kind: parquet
    config:
      # A file appears this often, on ~/flush, and when the node stops. The WAL holds the rest.
      rotation: { max_age: 5m }
