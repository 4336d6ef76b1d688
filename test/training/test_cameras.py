"""Every usual encoding gives the right colours, and depth stays depth."""

import struct

import numpy as np
import pytest
from PIL import Image

from support.teleop import (
    FRONT,
    active,
    at,
    changed,
    compressed,
    every,
    frame_times,
    in_order,
    jpeg,
    last_before,
    ms_of,
    picture,
    raw,
    robot,
)

ONLY = {"observation.state": None, "action": None}


def film(make):
    return in_order([active(at(0), True), active(at(0.3), False), *map(make, every(40, 0, 0.4))])


def yuv(rgb):
    """BT.601 in its limited range, from Pillow's full range."""
    full = np.asarray(Image.fromarray(rgb).convert("YCbCr"), float)
    return np.rint([16, 128, 128] + (full - [0, 128, 128]) * [219, 224, 224] / 255).astype(np.uint8)


def packed(rgb, luma_first):
    y, u, v = np.moveaxis(yuv(rgb), 2, 0)
    chroma = np.where(np.arange(y.shape[1]) % 2, v, u)
    return np.dstack([y, chroma] if luma_first else [chroma, y])


def semi_planar(time, encoding):
    planes = yuv(picture(time))
    chroma = planes[..., 1:] if encoding == "nv24" else planes[::2, ::2, 1:]
    chroma = chroma[..., ::-1] if encoding == "nv21" else chroma
    return raw(time, np.vstack([planes[..., 0], chroma.reshape(-1, 128)]), encoding, height=96)


def mosaic(rgb, order):
    channels = np.tile(np.reshape(["rgb".index(own) for own in order], (2, 2)), (48, 64))
    return np.take_along_axis(rgb, channels[..., None], 2)[..., 0]


def alpha(rgb):
    return np.dstack([rgb, np.full(rgb.shape[:2], 255, rgb.dtype)])


def wide(pixels):
    return pixels.astype(np.uint16) * 257


def of_pixels(change, encoding, **fields):
    return lambda time: raw(time, change(picture(time)), encoding, **fields)


def of_file(change, form, format):
    return lambda t: jpeg(t, content=compressed(change(picture(t)), form), format=format)


COLOURED = {
    "rgb8": of_pixels(lambda p: p, "rgb8"),
    "bgr8": of_pixels(lambda p: p[..., ::-1], "bgr8"),
    "8UC3": of_pixels(lambda p: p[..., ::-1], "8UC3", step=0),
    "padded": of_pixels(lambda p: np.hstack([p, p[:, :3]]), "rgb8", width=128),
    "rgba8": of_pixels(alpha, "rgba8"),
    "bgra8": of_pixels(lambda p: alpha(p[..., ::-1]), "bgra8"),
    "rgb16": of_pixels(lambda p: (wide(p) & 0xFF00).astype(">u2"), "rgb16", is_bigendian=1),
    "bgra16": of_pixels(lambda p: wide(alpha(p[..., ::-1])), "bgra16"),
    "yuv422": of_pixels(lambda p: packed(p, False), "yuv422"),
    "yuv422_yuy2": of_pixels(lambda p: packed(p, True), "yuv422_yuy2"),
    **{own: lambda t, own=own: semi_planar(t, own) for own in ("nv12", "nv21", "nv24")},
    **{
        own: of_pixels(lambda p, own=own: mosaic(p, own), f"bayer_{own}8")
        for own in ("rggb", "bggr", "gbrg", "grbg")
    },
    "bayer16": of_pixels(lambda p: wide(mosaic(p, "grbg")), "bayer_grbg16"),
    "png": of_file(lambda p: p, "PNG", "png"),
    "transport": of_file(lambda p: p, "JPEG", "rgb8; jpeg compressed bgr8"),
    "old transport": of_file(lambda p: p[..., ::-1], "JPEG", "rgb8; jpeg compressed rgb8"),
    "mosaic": of_file(lambda p: mosaic(p, "bggr"), "PNG", "bayer_bggr8; png compressed "),
}


@pytest.mark.parametrize("encoding", COLOURED)
def test_colours(encoding, export):
    messages = film(COLOURED[encoding])
    dataset = export(messages, changed(ONLY)).dataset
    assert dataset.seen(0) == last_before(messages, "/front", frame_times(0, 0.3))


@pytest.mark.parametrize(
    "make",
    [
        of_pixels(lambda p: p[..., 0], "mono8"),
        of_pixels(lambda p: wide(p[..., 0]), "mono16"),
        of_file(lambda p: p[..., 0], "JPEG", "mono8; jpeg compressed "),
    ],
)
def test_mono_is_grey(make, export):
    first, *_ = export(film(make), changed(ONLY)).dataset.pictures(FRONT, 0)
    assert np.abs(first[72, 16::32] - np.array([[220], [30], [40], [128]])).max() <= 3


def depths(time):
    ramp = np.linspace(0, 1, 64 * 48).reshape(48, 64) ** 3
    return np.where(ramp > 1e-6, 200 + ms_of(time) + ramp * 60_000, 0).astype(np.uint16)


def metres(time):
    return np.where(depths(time), depths(time) / 1000, np.nan).astype(np.float32)


DEPTH = {
    "16UC1": lambda t: raw(t, depths(t), "16UC1"),
    "32FC1": lambda t: raw(t, metres(t), "32FC1"),
    "png": lambda t: jpeg(t, content=compressed(depths(t), "PNG"), format="16UC1; png compressed "),
    "compressedDepth": lambda t: jpeg(
        t,
        content=struct.pack("<iff", 0, 0, 0) + compressed(depths(t), "PNG"),
        format="16UC1; compressedDepth png",
    ),
}


def millimetres_in(dataset):
    """By the scale that the metadata states."""
    info = dataset.info["features"][FRONT]["info"]
    shift = info["video.shift"]
    low, high = (np.log(info[f"video.depth_{end}"] + shift) for end in ("min", "max"))
    return 1000 * (np.exp(low + np.array(dataset.pictures(FRONT, 0)) / 4095 * (high - low)) - shift)


@pytest.mark.parametrize("encoding", DEPTH)
def test_depth_is_kept_as_depth(encoding, export):
    messages = film(DEPTH[encoding])
    dataset = export(messages, changed(ONLY)).dataset
    sent = np.array(
        [depths(at(ms / 1000)) for ms in last_before(messages, "/front", frame_times(0, 0.3))]
    )
    assert dataset.info["features"][FRONT]["shape"] == [48, 64, 1]
    assert (np.abs(millimetres_in(dataset) - sent) <= 0.00052 * (sent + 1000.0)).all()
    assert not millimetres_in(dataset)[sent == 0].any()
    assert dataset.stats[FRONT]["mean"] == [[[pytest.approx(sent.mean())]]]


def test_depth_is_not_blended_in_scaling(export):
    stripes = np.tile(np.array([500, 500, 9000], np.uint16), (96, 43))
    camera = {"topic": "/front", "size": [48, 32], "depth": True}
    messages = film(lambda time: raw(time, stripes, "mono16"))
    dataset = export(messages, changed(ONLY | {FRONT: camera})).dataset
    assert set(np.round(millimetres_in(dataset), -2).ravel()) == {500, 9000}


def test_a_size_scales_a_resolution_that_changes_but_not_another_shape(export):
    def camera(time):
        return jpeg(time, (128, 96) if time < at(2) else (320, 240) if time < at(6) else (320, 180))

    messages = robot(camera=camera)
    status, _, err, dataset = export(
        messages, changed({FRONT: {"topic": "/front", "size": [96, 96]}})
    )
    assert (status, "to 320 x 180, which is another shape" in err) == (3, True)
    assert dataset.info["features"][FRONT]["shape"] == [96, 96, 3]
    dataset.assert_episode(0, messages, frame_times(1, 3))


@pytest.mark.parametrize(
    ("make", "status", "why"),
    [
        (of_pixels(lambda p: p.astype(np.float32), "32FC3"), 2, "the encoding '32FC3' cannot be converted"),
        (lambda t: jpeg(t, content=b"\0\0\0\1g" * 9, format="h264"), 3, "its format is 'h264'"),
        (lambda t: jpeg(t, (16, 16)), 2, "16 x 16 pixels, which cannot be encoded"),
        (of_pixels(lambda p: p[:50], "rgb8", height=96), 3, "bytes are not 96 rows"),
        (of_pixels(lambda p: p[:95, :, 0], "bayer_rggb8"), 3, "needs even numbers"),
        (lambda t: jpeg(t, content=compressed(picture(t))[:-300] + bytes(300)), 3, "cut short"),
    ],
)  # fmt: skip
def test_what_cannot_be_converted_is_refused_by_name(make, status, why, export):
    result = export(film(make), changed(ONLY))
    assert (result.status, result.dataset) == (status, None)
    assert why in result.err
