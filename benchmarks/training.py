"""`thadam lerobot` beside other ways to write the same frames: training.py [RUNS].

LeRobot's own writer takes part if $THADAM_LEROBOT_PYTHON names a Python that has it and mcap.
"""

from __future__ import annotations

import os
import sys

from common import HERE, ROOT, SCRATCH, THADAM, Command, compare, measure, script
from convert import made

OUT = SCRATCH / "out"
CONFIG = """\
fps: 30
episodes: /active.data
task: pick
features:
  observation.state: /joint_states.position[*]
  action: /commands.data
  observation.images.front: /front
  observation.images.wrist: /wrist
"""


def export(episodes: int) -> Command:
    bag = made(f"demos-{episodes}.mcap", script("make_demos.py", "{}", str(episodes)))
    (config := SCRATCH / "dataset.yaml").write_text(CONFIG)
    return [*THADAM, "lerobot", bag, "--config", config, "-o", OUT / "dataset"]


if __name__ == "__main__":
    os.environ |= {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    commands = {"thadam lerobot": export(10)}
    places = SCRATCH / "demos-10.mcap", OUT
    commands["bare PyAV loop"] = script("training_peers.py", "bare", *places)
    if python := os.environ.get("THADAM_LEROBOT_PYTHON"):
        for how in ("lerobot", "streaming"):
            commands[f"LeRobot: {how}"] = [python, HERE / "training_peers.py", how, *places]
    compare("10 episodes", commands, OUT, int(sys.argv[1]) if sys.argv[1:] else 3)
    print(f"{'100 episodes, one run':28}{measure(export(100), OUT)}")
