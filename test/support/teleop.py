"""A robot whose every image and joint value says when it was sent, and a plain reader of datasets."""

import io
import json
from bisect import bisect_right
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from support import SECOND, T0
from support.bags import JOINTS, message

MS = SECOND // 1000
BOOL, NUMBERS = "std_msgs/msg/Bool", "std_msgs/msg/Float64MultiArray"
RAW, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
NAMES = ["waist", "elbow", "wrist"]
COLOURS = np.array([[220, 30, 30], [30, 200, 60], [40, 60, 230], [128, 128, 128]], np.uint8)
FRONT = "observation.images.front"
CONFIG = {
    "fps": 30,
    "episodes": "/active.data",
    "task": "pick up the cube",
    "features": {
        "observation.state": "/joint_states.position[*]",
        "action": "/arm/commands.data",
        FRONT: {"topic": "/front"},
    },
}


def at(seconds):
    return T0 + round(seconds * SECOND)


def every(period_ms, start, end):
    """Log times from one second to another, which lie on whole milliseconds."""
    return range(at(start), at(end), period_ms * MS)


def ms_of(time):
    return (time - T0) // MS


def picture(time, size=(128, 96)):
    """The milliseconds in 16 bars, above four patches of colour."""
    bars = np.repeat((ms_of(time) >> np.arange(16) & 1) * 255, 3).reshape(16, 3)
    small = np.stack([bars, np.repeat(COLOURS, 4, axis=0)]).astype(np.uint8)
    return np.asarray(Image.fromarray(small).resize(size, Image.NEAREST))


def read_picture(pixels):
    """The milliseconds of a `picture`, once its colours are found to be right."""
    height, width, _ = pixels.shape
    patches = pixels[3 * height // 4, width // 8 :: width // 4].astype(int)
    assert np.abs(patches - COLOURS).max() <= 8, patches
    bars = pixels[height // 4, (2 * np.arange(16) + 1) * width // 32, 1] > 127
    return int(bars @ (1 << np.arange(16)))


def compressed(pixels, form="JPEG"):
    Image.fromarray(pixels).save(stream := io.BytesIO(), form, quality=92)
    return stream.getvalue()


def jpeg(time, size=(128, 96), topic="/front", content=None, format="jpeg", stamp=None):
    data = np.frombuffer(content or compressed(picture(time, size)), np.uint8)
    header = {"stamp": time - 20 * MS if stamp is None else stamp}
    return message(topic, COMPRESSED, time, header=header, format=format, data=data)


def raw(time, pixels, encoding, topic="/front", **fields):
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    shape = {"height": len(pixels), "width": pixels.shape[1], "step": rows.shape[1]} | fields
    header = {"stamp": time}
    return message(topic, RAW, time, header=header, encoding=encoding, data=rows.ravel(), **shape)


def joints(time, names=NAMES, topic="/joint_states", stamp=None):
    """A joint's position is the milliseconds, and a quarter for each place in NAMES."""
    position = [ms_of(time) + NAMES.index(name) / 4 for name in names]
    header = {"stamp": time - MS if stamp is None else stamp}
    return message(topic, JOINTS, time, header=header, name=list(names), position=position)


def command(time, values=None):
    return message("/arm/commands", NUMBERS, time, data=values or [ms_of(time), -ms_of(time)])


def active(time, is_on):
    return message("/active", BOOL, time, data=is_on)


def in_order(messages):
    return sorted(messages, key=lambda own: own.time)


def robot(seconds=8, episodes=((1, 3), (4, 7)), camera=jpeg, state=joints, action=command):
    """Each of the last three makes the message of a time, or gives None to leave it out."""
    messages = [active(at(0), False)]
    messages += [
        active(at(time), not number) for own in episodes for number, time in enumerate(own)
    ]
    for make, times in (
        (state, every(10, 0.002, seconds)),
        (action, every(20, 0.007, seconds)),
        (camera, every(37, 0.011, seconds)),
    ):
        messages += filter(None, map(make, times))
    return in_order(messages)


def unless(make, start, end):
    """One of those, silent between two seconds."""
    return lambda time: None if at(start) <= time < at(end) else make(time)


def last_before(messages, topic, times):
    """The milliseconds of the topic's last message at each of these times."""
    sent = [own.time for own in messages if own.topic == topic]
    return [ms_of(sent[bisect_right(sent, time) - 1]) for time in times]


def frame_times(start, end, fps=30):
    """Those of an episode between two seconds."""
    period = SECOND / Fraction(str(fps))
    return [at(start) + round(k * period) for k in range(-(-(at(end) - at(start)) // period))]


class Dataset:
    """A folder as pyarrow and PyAV read it. Making one checks that its parts agree."""

    def __init__(self, root):
        self.root = root
        self.info = json.loads((root / "meta/info.json").read_text())
        self.stats = json.loads((root / "meta/stats.json").read_text())
        self.tasks = pq.read_table(root / "meta/tasks.parquet")["task"].to_pylist()
        self.episodes = pq.read_table(root / "meta/episodes").to_pylist()
        self.sources = pq.read_table(root / "meta/sources.parquet")
        self.rows = pq.read_table(root / "data")
        self._video = cache(self._decode)
        features = self.info["features"]
        self.cameras = [key for key, own in features.items() if own["dtype"] == "video"]
        assert sorted(self.rows.column_names) == sorted(features.keys() - set(self.cameras))
        assert self.rows["index"].to_pylist() == list(range(self.info["total_frames"]))
        assert [own["episode_index"] for own in self.episodes] == list(
            range(self.info["total_episodes"])
        )
        assert self.stats.keys() == features.keys()

    @property
    def lengths(self):
        return [own["length"] for own in self.episodes]

    def values(self, key, episode):
        about = self.episodes[episode]
        places = {name: about[f"data/{name}"] for name in ("chunk_index", "file_index")}
        rows = pq.read_table(self.root / self.info["data_path"].format(**places)).to_pylist()
        own = [row for row in rows if row["episode_index"] == episode]
        assert [row["index"] for row in own] == list(
            range(about["dataset_from_index"], about["dataset_to_index"])
        )
        assert [row["frame_index"] for row in own] == list(range(about["length"]))
        return [row[key] for row in own]

    def _decode(self, key, path):
        form = "gray12le" if self.info["features"][key]["info"]["is_depth_map"] else "rgb24"
        with av.open(str(path)) as video:
            frames = [(own.time, own.to_ndarray(format=form)) for own in video.decode(video=0)]
        assert len(frames) == sum(e["length"] for e in self.episodes if self._path(key, e) == path)
        return frames

    def _path(self, key, about):
        places = {name: about[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
        return self.root / self.info["video_path"].format(video_key=key, **places)

    def pictures(self, key, episode):
        """Each frame's, found by its timestamp within LeRobot's tolerance."""
        about = self.episodes[episode]
        frames = self._video(key, self._path(key, about))
        times = np.array([time for time, _ in frames]) - about[f"videos/{key}/from_timestamp"]
        near = [np.flatnonzero(abs(times - t) <= 1e-4) for t in self.values("timestamp", episode)]
        return [frames[place][1] for (place,) in near]

    def seen(self, episode, key=FRONT):
        """The milliseconds that each frame's picture shows."""
        return list(map(read_picture, self.pictures(key, episode)))

    def assert_episode(self, episode, messages, times):
        """Each frame has the last image, joints and command that had arrived by its time."""
        assert self.seen(episode) == last_before(messages, "/front", times)
        assert self.values("observation.state", episode) == [
            [ms, ms + 0.25, ms + 0.5] for ms in last_before(messages, "/joint_states", times)
        ]
        assert self.values("action", episode) == [
            [ms, -ms] for ms in last_before(messages, "/arm/commands", times)
        ]


def changed(features=None, **keys):
    """CONFIG with other keys and features. None takes one out."""
    own = {key: value for key, value in (CONFIG["features"] | (features or {})).items() if value}
    return {k: v for k, v in (CONFIG | keys | {"features": own}).items() if v is not None}
