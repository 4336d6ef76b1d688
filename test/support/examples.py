"""Our own examples of the keys and forms that are shared with the Thadam edge recorder."""

DATASET = """\
datasets:
  - id: pumps
    match: { source: broker, topic: "water/north/+/+/readings" }
    decode: json
    identity:
      station: { id: 110, template: "{topic.2}" }
      pump:    { id: 111, template: "{topic.3}" }
    event_id: { key: [station, pump, report] }
    dedup: { window: 15m, max_keys: 20k }
    explode: { path: /readings, index_field: reading }
    time: { field: /micros, unit: us, domain: utc, max_skew: 8s }
    fields:
      - { id: 2000, name: report,    type: u64,         from: /report, required: true }
      - { id: 2003, name: current_a, type: f32,         from: /milliamps, unit: mA, convert_to: A }
      - { id: 2007, name: seals_c,   type: "list<f32>", from: /seal_tenths, unit: dCel, convert_to: Cel }
"""

STEPS = """\
- kind: validate
  dataset: pumps
  rules:
    - { field: pressure_bar, min: -1, max: 16, flag: OUT_OF_RANGE, status: bad }

- kind: on_change
  dataset: valves
  fields: [setting, strokes, operator]
  heartbeat: 2m

- kind: filter
  dataset: alarms
  where:
    all:
      - { field: severity, ne: note }
      - any:
          - { field: station, eq: weir }
          - { field: depth_m, min: 3 }

- kind: sample
  dataset: vibration
  every_n: 4
  min_interval: 50ms

- kind: enrich
  dataset: pumps
  file: inventory.yaml
  key: { field: pump, column: tag }
  add:
    - { name: lift_m, type: f32, unit: m }
    - { name: maker, type: str, column: made_by }
  on_miss: null  # The row is kept.

- kind: rename
  dataset: pumps
  fields: { p: pressure_bar, amps: current_a }

- kind: project
  dataset: pumps
  fields: [report, depth_m, current_a]

- kind: cast
  dataset: pumps
  fields: { depth_m: f64 }

- kind: pose
  dataset: crawler
  quaternion_tolerance: 0.05

- kind: joint_state
  dataset: gripper

- kind: window
  dataset: pumps
  size: 2m
  aggregates:
    - { field: pressure_bar, fn: mean, as: usual }
    - { field: pressure_bar, fn: max, as: highest }
"""
