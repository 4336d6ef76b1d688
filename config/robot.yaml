# A robot that is left alone for a month. Copy this file, put in your own topics and bucket, and then:
#
#   export S3_ENDPOINT=https://s3.example.com AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...
#   thadam validate my.yaml
#   ros2 launch thadam_ros capture.launch.py config:=my.yaml node_id:=robot-07 tags:=mission=m42
#   ros2 thadam status
#
# At a desk, this shows the incidents that a bag would give. It uploads and deletes nothing:
#
#   thadam run my.yaml --bag my_bag --data-dir out
version: 1

pipeline:
  name: robot
  min_free_disk: 1GiB    # the node does not grow into this, so other recorders keep their room
  tags:                  # --tag selects by these
    site: lab
    # mission: { signal: /mission.data }    # a tag can also follow a topic

sources:
  # Every topic gets a table, apart from images, point clouds and the like.
  - { id: robot, kind: ros2_live, config: { auto_datasets: true } }

# What OK means. A broken rule turns /diagnostics and `thadam status` red, until it holds again.
# A topic that is named anywhere in this file, and that nobody publishes, turns them yellow.
expect:
  - { topic: /imu, max_gap: 1s, min_rate: 50 }
  - { topic: /joint_states, max_gap: 1s }
  - { topic: /odom, max_gap: 1s }
  - { signal: /odom.twist.twist.linear.x, min: -10, max: 10, severity: warning }

# Each firing keeps the messages around it as a bag, in <data_dir>/incidents.
triggers:
  - id: estop
    when: { signal: /estop.data, eq: true }
    before: 30s
    after: 10s
    topics: ["#", "/camera/#"]    # cameras are kept only for incidents
  - { id: bump, when: { signal: /imu.linear_acceleration.@norm, gt: 25 }, cooldown: 1m }
  - { id: odom_lost, when: { topic: /odom, silent_for: 2s }, cooldown: 10m }

incidents:
  max_disk: 5GiB         # past this the oldest are deleted, episodes too; those that were uploaded first
  ring_max_disk: 2GiB    # the cameras' last seconds; make it their rate x (before + after), or more

sinks:
  - id: parquet
    kind: parquet
    config:
      rotation: { max_age: 5m }    # a file appears this often, and the WAL holds the rest
      compact_after: 1d            # a day's files are then merged
      keep_for: 30d                # never deletes a file that waits for upload
      max_disk: 100GiB
      on_full: drop_oldest         # also on a full disk; uploaded files go first

  - id: cloud
    kind: object_store
    config:
      from: parquet
      url: s3://fleet/robot-07
      endpoint: "${env:S3_ENDPOINT}"    # leave it out for AWS itself
      region: us-east-1
      max_rate: 2MB                     # bytes a second
      local_retention: keep_until_pressure
