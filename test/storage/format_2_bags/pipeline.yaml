# Written by thadam_ros, and yours to edit: delete what you do not need, rename fields,
# add transforms. Keep each field's id. `thadam validate` checks the result.
version: 1
pipeline: { data_dir: ".", min_free_disk: "64MiB" }

sources:
  - id: bag
    kind: rosbag2
    config:
      paths: [/bags]
      topics: [/pose]

datasets:
  # geometry_msgs/msg/PoseStamped
  - id: pose
    match: { source: bag, topic: /pose }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: auto }
    fields:
      - { id: 1000, name: header.stamp, type: ts }
      - { id: 1001, name: header.frame_id, type: str }
      - { id: 1002, name: pose.position.x, type: f64 }
      - { id: 1003, name: pose.position.y, type: f64 }
      - { id: 1004, name: pose.position.z, type: f64 }
      - { id: 1005, name: pose.orientation.x, type: f64 }
      - { id: 1006, name: pose.orientation.y, type: f64 }
      - { id: 1007, name: pose.orientation.z, type: f64 }
      - { id: 1008, name: pose.orientation.w, type: f64 }

transforms:
  - { kind: pose, dataset: pose }

# What was generated for each topic. Delete a line to have it generated again.
# generated: 052e051b 1009 "/pose"
