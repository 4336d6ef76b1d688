"""What LeRobot's own Python runs for test_real_lerobot.py: JOB FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.compute_stats import get_feature_stats
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

FRONT = "observation.images.front"
OWN = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def load(folder):
    """Save all that a DataLoader gives."""
    step = 1 / json.loads((folder / "ours/meta/info.json").read_text())["fps"]
    deltas = {FRONT: [-step, 0], "action": [0, step]}
    dataset = LeRobotDataset(
        "any/name", root=folder / "ours", video_backend="pyav", delta_timestamps=deltas
    )
    batches = list(DataLoader(dataset, batch_size=16, num_workers=1))
    loaded = {key: np.concatenate([np.asarray(own[key]) for own in batches]) for key in batches[0]}
    loaded[FRONT] = np.rint(255 * loaded[FRONT]).astype(np.uint8)
    np.savez(folder / "loaded.npz", **loaded)


def write(folder):
    """Write the same frames with its own writer, and save its statistics of all at once."""
    ours = LeRobotDataset("any/name", root=folder / "ours", video_backend="pyav")
    pictures = dict(np.load(folder / "frames.npz"))
    features = {key: dict(own) for key, own in ours.features.items() if key not in OWN}
    for key in pictures:
        features[key]["info"] = {"is_depth_map": key != FRONT}
    theirs = LeRobotDataset.create("any/other", ours.fps, features, root=folder / "theirs")
    rows = [ours[number] for number in range(len(ours))]
    for number, row in enumerate(rows):
        if number and not row["frame_index"]:
            theirs.save_episode()
        frame = {key: np.atleast_1d(row[key].numpy()) for key in features}
        theirs.add_frame(
            frame | {k: own[number] for k, own in pictures.items()} | {"task": row["task"]}
        )
    theirs.save_episode()
    theirs.finalize()

    found = {}
    for key in ours.features:
        if key in pictures:
            every = get_feature_stats(pictures[key].transpose(0, 3, 1, 2), (0, 2, 3), True)
            every = {name: own[0] / (255 if key == FRONT else 1) for name, own in every.items()}
        else:
            every = get_feature_stats(
                np.array([np.atleast_1d(r[key].numpy()) for r in rows]), 0, False
            )
        found[key] = {name: own.tolist() for name, own in every.items()}
    (folder / "of_all_frames.json").write_text(json.dumps(found))


{"load": load, "write": write}[sys.argv[1]](Path(sys.argv[2]))
