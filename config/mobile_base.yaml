# A mobile base: odometry while it moves, each frame of /tf at 10 Hz, and the static frames.
version: 1
pipeline: { name: mobile_base }
sources:
  - { id: robot, kind: ros2_live }

datasets:
  - id: odom
    match: { source: robot, topic: /odom }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: header.frame_id,         type: str }
      - { id: 1001, name: pose.pose.position.x,    type: f64, unit: m }
      - { id: 1002, name: pose.pose.position.y,    type: f64, unit: m }
      - { id: 1003, name: pose.pose.position.z,    type: f64, unit: m }
      - { id: 1004, name: pose.pose.orientation.x, type: f64 }
      - { id: 1005, name: pose.pose.orientation.y, type: f64 }
      - { id: 1006, name: pose.pose.orientation.z, type: f64 }
      - { id: 1007, name: pose.pose.orientation.w, type: f64 }
      - { id: 1008, name: speed,                   type: f64, from: /twist.twist.linear.x, unit: m/s }

  - id: tf
    match: { source: robot, topic: /tf }
    decode: ros2
    explode: { path: /transforms, index_field: index }
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields: &transform
      - { id: 1000, name: header.frame_id,         type: str }
      - { id: 1001, name: child_frame_id,          type: str }
      - { id: 1002, name: transform.translation.x, type: f64, unit: m }
      - { id: 1003, name: transform.translation.y, type: f64, unit: m }
      - { id: 1004, name: transform.translation.z, type: f64, unit: m }
      - { id: 1005, name: transform.rotation.x,    type: f64 }
      - { id: 1006, name: transform.rotation.y,    type: f64 }
      - { id: 1007, name: transform.rotation.z,    type: f64 }
      - { id: 1008, name: transform.rotation.w,    type: f64 }

  - id: tf_static
    match: { source: robot, topic: /tf_static }
    decode: ros2
    explode: { path: /transforms }
    time: { attr: mcap.log_time }
    fields: *transform

transforms:
  - { kind: pose, dataset: odom, prefix: pose.pose }
  - kind: on_change
    dataset: odom
    fields:
      - { field: pose.pose.position.x, deadband: 0.01 }
      - { field: pose.pose.position.y, deadband: 0.01 }
      - { field: pose.pose.orientation.z, deadband: 0.005 }
    heartbeat: 5s
  - { kind: pose, dataset: tf, prefix: transform }
  - { kind: sample, dataset: tf, by: [child_frame_id], min_interval: 100ms }
