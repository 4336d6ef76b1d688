# An arm: every joint state, the elbow as columns of its own, and a summary of each second.
version: 1
pipeline: { name: arm }
sources:
  - { id: robot, kind: ros2_live }

datasets:
  - id: joints
    match: { source: robot, topic: /joint_states }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: name,     type: "list<str>" }
      - { id: 1001, name: position, type: "list<f64>" }
      - { id: 1002, name: velocity, type: "list<f64>" }
      - { id: 1003, name: effort,   type: "list<f64>" }

  - id: elbow
    match: { source: robot, topic: /joint_states }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: angle,  type: f64, from: /position, by_name: elbow_joint, unit: rad, convert_to: deg }
      - { id: 1001, name: torque, type: f64, from: /effort, by_name: elbow_joint, unit: N.m }

transforms:
  - { kind: joint_state, dataset: joints, allow_nan: [effort] }
  - kind: validate
    dataset: elbow
    rules:
      - { field: torque, min: -150, max: 150 }
  - kind: window
    dataset: elbow
    size: 1s
    aggregates:
      - { field: angle, fn: range, as: travel }
      - { field: torque, fn: rms, as: torque_rms }
      - { field: torque, fn: max, as: torque_peak }
