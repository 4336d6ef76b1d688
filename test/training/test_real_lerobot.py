"""The real LeRobot loads our datasets. It needs a Python of its own, which $THADAM_LEROBOT_PYTHON names."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import thadam_ros
from support import ROOT, T0, has_module
from support.bags import STRING, message, write_mcap
from support.teleop import (
    FRONT,
    MS,
    Dataset,
    at,
    changed,
    compressed,
    every,
    frame_times,
    in_order,
    last_before,
    ms_of,
    picture,
    raw,
    read_picture,
    robot,
)

PYTHON = os.environ.get("THADAM_LEROBOT_PYTHON") or (has_module("lerobot") and sys.executable)
DEPTH = "observation.images.depth"
SPANS = [(1 + 2 * n, 2.5 + 2 * n) for n in range(5)]

pytestmark = pytest.mark.skipif(not PYTHON, reason="lerobot is not installed")


def in_lerobot(job, folder):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    script = ROOT / "test/training/in_lerobot.py"
    subprocess.run([PYTHON, script, job, folder], check=True, env=os.environ | offline)


def depths(time):
    return np.tile(np.array([0, 300 + ms_of(time) // 4], np.uint16).repeat(32), (48, 1))


def exported(folder, **keys):
    tasks = [message("/task", STRING, at(start), data=f"task {9 - start}") for start, _ in SPANS]
    deep = [raw(time, depths(time), "16UC1", "/depth") for time in every(66, 0, 11)]
    messages = in_order([*robot(11, SPANS), *tasks, *deep])
    features = {DEPTH: "/depth", "grip": "/arm/commands.data[0]"}
    config = changed(features, task={"signal": "/task.data"}, video={"file_size": 25_000} | keys.pop("video", {}), **keys)  # fmt: skip
    thadam_ros.lerobot(write_mcap(folder / "a.mcap", messages), config, folder / "ours")
    return messages


@pytest.mark.parametrize(("fps", "codec"), [(30, "av1"), (29.97, "h264")])
def test_a_data_loader_returns_the_right_frames(fps, codec, tmp_path):
    messages = exported(tmp_path, fps=fps, video={"codec": codec})
    assert 1 < len(list(tmp_path.glob(f"ours/videos/{FRONT}/*/*"))) < len(SPANS)
    in_lerobot("load", tmp_path)

    loaded = np.load(tmp_path / "loaded.npz")
    episodes = [frame_times(*span, fps) for span in SPANS]
    now = [time for own in episodes for time in own]
    earlier = [time for own in episodes for time in [own[0], *own[:-1]]]
    later = [time for own in episodes for time in [*own[1:], own[-1]]]
    for place, times in enumerate([earlier, now]):
        seen = [read_picture(own.transpose(1, 2, 0)) for own in loaded[FRONT][:, place]]
        assert seen == last_before(messages, "/front", times)
    for place, times in enumerate([now, later]):
        sent = last_before(messages, "/arm/commands", times)
        assert loaded["action"][:, place].tolist() == [[ms, -ms] for ms in sent]
    assert loaded["grip"].tolist() == last_before(messages, "/arm/commands", now)
    state = np.add.outer(last_before(messages, "/joint_states", now), [0, 0.25, 0.5])
    assert loaded["observation.state"].tolist() == state.tolist()
    deep = np.array([depths(T0 + ms * MS) for ms in last_before(messages, "/depth", now)])
    assert np.abs(loaded[DEPTH][:, 0] - deep).max() <= 2
    assert not loaded[DEPTH][:, 0][deep == 0].any()
    assert loaded["task"].tolist() == [f"task {9 - s[0]}" for s, own in zip(SPANS, episodes, strict=True) for _ in own]  # fmt: skip


def test_the_statistics_agree_with_those_of_its_own_writer(tmp_path):
    messages = exported(tmp_path)
    ours = Dataset(tmp_path / "ours")
    now = [time for span in SPANS for time in frame_times(*span)]
    sent = (compressed(picture(T0 + ms * MS)) for ms in last_before(messages, "/front", now))
    frames = {
        FRONT: [np.asarray(Image.open(io.BytesIO(own))) for own in sent],
        DEPTH: [depths(T0 + ms * MS)[..., None] for ms in last_before(messages, "/depth", now)],
    }
    np.savez(tmp_path / "frames.npz", **frames)
    in_lerobot("write", tmp_path)

    theirs = json.loads((tmp_path / "theirs/meta/stats.json").read_text())
    their_episodes = pq.read_table(tmp_path / "theirs/meta/episodes").to_pylist()
    assert theirs.keys() == ours.stats.keys()
    assert [own.keys() for own in their_episodes] == [own.keys() for own in ours.episodes]

    def assert_near(key, name, mine, other, step):
        """Its quantiles are any value within a step between samples. It decodes JPEG otherwise."""
        tolerance = step if name.startswith("q") else 0.012 if key == FRONT else 1e-6
        assert np.shape(mine) == np.shape(other)
        assert np.ravel(mine) == pytest.approx(np.ravel(other), rel=1e-6, abs=tolerance), (
            key,
            name,
        )

    # For the whole, it keeps the least or the greatest of the episodes' quantiles. Ours are exact.
    of_all_frames = json.loads((tmp_path / "of_all_frames.json").read_text())
    for key, found in ours.stats.items():
        step = {"timestamp": 0.034, "frame_index": 1.01, "index": 1.01}.get(key, 41)
        step = {"episode_index": 0.01, "task_index": 0.01, FRONT: 0.03}.get(key, step)
        for name, mine in found.items():
            if not name.startswith("q"):
                assert_near(key, name, mine, theirs[key][name], 0)
            elif key != DEPTH or name != "q50":
                assert_near(key, name, mine, of_all_frames[key][name], step)
            for own, other in zip(ours.episodes, their_episodes, strict=True):
                assert_near(
                    key, name, own[f"stats/{key}/{name}"], other[f"stats/{key}/{name}"], step
                )
