# Robots in namespaces (/amr_1/odom, /amr_2/odom, ...): one table for all, with a robot column.
# The `local` sink keeps every row for a while. The `upload` sink keeps one a second, for Spark.
version: 1
pipeline: { name: fleet }
sources:
  - { id: robot, kind: ros2_live }

datasets:
  - id: odom
    match: { source: robot, topic: /+/odom }
    decode: ros2
    identity:
      robot: { id: 100, template: "{topic.1}" }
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

  - id: battery
    match: { source: robot, topic: /+/battery_state }
    decode: ros2
    identity:
      robot: { id: 100, template: "{topic.1}" }
    time: { field: /header.stamp, unit: ns, domain: utc }
    fields:
      - { id: 1000, name: voltage, type: f32, unit: V }
      - { id: 1001, name: charge,  type: f32, from: /percentage, unit: "1", convert_to: "%" }

transforms:
  - { kind: pose, dataset: odom, prefix: pose.pose }
  - { kind: sample, dataset: odom, min_interval: 1s, sinks: [upload] }
  - kind: enrich
    dataset: battery
    file: fleet.csv
    key: { field: robot }
    add:
      - { name: site, type: str }
      - { name: capacity, type: f32, unit: A.h }

sinks:
  - { id: local, kind: parquet, config: { max_disk: 20GiB, on_full: drop_oldest } }
  - { id: upload, kind: parquet, config: { portable: true } }
