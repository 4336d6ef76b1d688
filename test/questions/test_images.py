"""Images and clouds as real drivers send them."""

import io
import struct
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

import thadam_ros
from support import T0
from support.bags import message, write_mcap

DEPTHS = np.array([[0, 0, 1000, 1003], [40_000, 0, 7, 65_535]], np.uint16)


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def rvl(pixels):
    """Wilson's run-length and variable-length coding, a pixel at a time."""
    runs = [list(own) for _, own in groupby(pixels.ravel().tolist(), bool)]
    numbers, last = [], 0
    for empty, filled in zip(runs[::2], runs[1::2], strict=True):
        numbers += [len(empty), len(filled)]
        for value in filled:
            change, last = (value - last + 2**15) % 2**16 - 2**15, value
            numbers.append(2 * change if change >= 0 else -2 * change - 1)
    digits = ""
    for number in numbers:
        *low, high = reversed(f"{number:o}")
        digits += "".join(f"{int(own) + 8:x}" for own in low) + high
    words = [int(digits[i : i + 8].ljust(8, "0"), 16) for i in range(0, len(digits), 8)]
    return struct.pack(f"<II{len(words)}I", *pixels.shape[::-1], *words)


@pytest.fixture
def extracted(recorded, tmp_path):
    def extract(kind, **values):
        source = recorded([message("/cam", f"sensor_msgs/msg/{kind}", T0, **values)])
        thadam_ros.extract(source, "/cam", tmp_path / "frames")
        for path in (tmp_path / "frames").glob("0*"):
            return np.load(path) if path.suffix == ".npy" else np.asarray(Image.open(path))
        return None

    return extract


@pytest.mark.parametrize(("codec", "code"), [("", png), (" png", png), (" rvl", rvl)])
@pytest.mark.parametrize("encoding", ["16UC1", "32FC1"])
def test_compressed_depth_is_decoded(codec, code, encoding, extracted):
    data = struct.pack("<iff", 0, 10_100, -1009) + code(DEPTHS)
    found = extracted("CompressedImage", format=f"{encoding}; compressedDepth{codec}", data=data)
    metres = np.where(DEPTHS > 0, 10_100 / (DEPTHS + 1009.0), np.nan)
    np.testing.assert_allclose(found, DEPTHS if encoding == "16UC1" else metres, rtol=1e-6)


@pytest.mark.parametrize("step", [0, 2, 6, 12])
def test_8uc3_is_bgr_and_bytes_that_fit_one_way_need_no_step(step, extracted):
    found = extracted("Image", encoding="8UC3", height=2, width=2, step=step, data=range(12))
    assert found.tolist() == [[[2, 1, 0], [5, 4, 3]], [[8, 7, 6], [11, 10, 9]]]


def test_padded_rows_with_no_step_are_not_guessed(extracted, caplog):
    assert extracted("Image", encoding="mono8", height=2, width=3, data=range(8)) is None
    assert "8 bytes are not 2 rows of 3 bytes" in caplog.text


@pytest.mark.parametrize("row_step", [0, 8, 16])
def test_a_cloud_with_a_wrong_row_step_gives_its_points(row_step, recorded):
    cloud = message(
        "/points", "sensor_msgs/msg/PointCloud2", T0, height=2, width=2, point_step=4,
        row_step=row_step, fields=[{"name": "x", "datatype": 7, "count": 1}],
        data=struct.pack("<4f", 1, 2, 3, 4),
    )  # fmt: skip
    assert thadam_ros.extract(recorded([cloud]), "/points")["x"].to_pylist() == [1, 2, 3, 4]


def test_a_camera_that_is_raw_in_one_bag_and_compressed_in_another(recorded, tmp_path):
    raw = message(
        "/cam", "sensor_msgs/msg/Image", T0, encoding="mono8", height=1, width=1, data=[7]
    )
    packed = message(
        "/cam", "sensor_msgs/msg/CompressedImage", T0 + 9, format="png", data=png(DEPTHS)
    )
    for name, own in (("a", raw), ("b", packed)):
        write_mcap(tmp_path / f"bags/{name}.mcap", [own])
    thadam_ros.extract(recorded(tmp_path / "bags"), "/cam", tmp_path / "frames")
    sizes = [Image.open(path).size for path in sorted((tmp_path / "frames").glob("*.png"))]
    assert sizes == [(1, 1), (4, 2)]
