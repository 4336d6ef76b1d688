"""The frames of a bag from make_demos.py, written another way: training_peers.py HOW BAG OUT.

`bare` only decodes and encodes the pictures. `lerobot` and `streaming` use LeRobot's own writer,
and so need its Python.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from mcap.reader import make_reader

CAMERAS = ("front", "wrist")


def frames(bag: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The pictures of each frame as RGB, after its number in its episode."""
    decoder = av.CodecContext.create("mjpeg", "r")
    to_rgb = av.video.reformatter.VideoReformatter()
    with open(bag, "rb") as stream:
        images = make_reader(stream).iter_messages([f"/{name}" for name in CAMERAS])
        for number, pair in enumerate(zip(images, images, strict=True)):
            if number % 330 >= 30:
                files = (own.data[own.data.index(b"\xff\xd8\xff\xe0") :] for *_, own in pair)
                decoded = (decoder.decode(av.Packet(own))[0] for own in files)
                rgb = (to_rgb.reformat(own, format="rgb24") for own in decoded)
                yield number % 330 - 30, dict(zip(CAMERAS, rgb, strict=True))


def bare(bag: str, out: Path) -> None:
    to_yuv = av.video.reformatter.VideoReformatter()
    videos = {name: av.open(str(out / f"{name}.mp4"), "w") for name in CAMERAS}
    for video in videos.values():
        stream = video.add_stream("libsvtav1", 30, {"g": "2", "crf": "30", "preset": "12"})
        stream.width, stream.height, stream.pix_fmt = 640, 480, "yuv420p"
    for number, (_, pictures) in enumerate(frames(bag)):
        for name, video in videos.items():
            frame = to_yuv.reformat(pictures[name], format="yuv420p", dst_color_range="MPEG")
            frame.pts, frame.pict_type = number, 0
            video.mux(video.streams[0].encode(frame))
    for video in videos.values():
        video.mux(video.streams[0].encode())
        video.close()


def with_lerobot(bag: str, out: Path, is_streaming: bool) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    numbers = dict.fromkeys(("observation.state", "action"), np.ones(6, np.float32))
    features = {key: {"dtype": "float32", "shape": (6,), "names": None} for key in numbers}
    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    features |= {f"observation.images.{name}": dict(video) for name in CAMERAS}
    dataset = LeRobotDataset.create(
        "any/name", 30, features, root=out / "dataset", streaming_encoding=is_streaming
    )
    for number, pictures in frames(bag):
        images = {f"observation.images.{name}": own.to_ndarray() for name, own in pictures.items()}
        dataset.add_frame({**numbers, **images, "task": "pick"})
        if number == 299:
            dataset.save_episode()
    dataset.finalize()


if __name__ == "__main__":
    how, bag, out = sys.argv[1:]
    if how == "bare":
        bare(bag, Path(out))
    else:
        with_lerobot(bag, Path(out), how == "streaming")
