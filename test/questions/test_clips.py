"""A topic's images as a video."""

import shutil

import av
import numpy as np
from playwright.sync_api import sync_playwright

from support import SECOND, T0, require
from support.bags import write_mcap
from support.browser import QUIET
from support.teleop import MS, at, compressed, jpeg, picture, raw, read_picture

TIMES = [0, 33, 70, 100, 1500, 1510, 1543, 2000]


def frames_in(path):
    with av.open(str(path)) as video:
        return [(round(1000 * own.time), own.to_ndarray(format="rgb24")) for own in video.decode()]


def shown(path):
    return [(ms, read_picture(pixels)) for ms, pixels in frames_in(path)]


def test_each_frame_is_at_its_stamp(thadam, recorded, tmp_path):
    """They arrive unevenly, and their size changes."""
    images = [
        jpeg(T0 + ms * MS, (129, 95) if ms < 1000 else (256, 192))._replace(
            time=T0 + (ms + ms % 7) * MS
        )
        for ms in TIMES
    ]
    status, out, err = thadam("extract", recorded(images), "/front", "-o", tmp_path / "a.mp4")
    assert (status, err, "8 frames" in out) == (0, "", True)
    assert shown(tmp_path / "a.mp4") == [(ms, ms) for ms in TIMES]


def test_frozen_stamps_a_selection_and_a_reset(thadam, tmp_path):
    times = [T0 + ms * MS for ms in range(0, 4000, 100)]
    bag = write_mcap(tmp_path / "a.mcap", [jpeg(time, stamp=SECOND) for time in times * 2])
    assert thadam("extract", bag, "/front", "--start", "3.8s", "--end", "4.1s", "-o", tmp_path / "a.mp4")[0] == 0  # fmt: skip
    assert shown(tmp_path / "a.mp4") == [(0, 3800), (100, 3900), (200, 0), (300, 100)]


def test_a_bad_image_is_left_out_and_named(thadam, tmp_path):
    images = [jpeg(at(0)), jpeg(at(1), content=compressed(picture(at(1)))[:-300]), jpeg(at(2))]
    bag = write_mcap(tmp_path / "a.mcap", images)
    status, _, err = thadam("extract", bag, "/front", "-o", tmp_path / "a.mp4")
    assert (status, "image 1 is left out" in err) == (3, True)
    assert shown(tmp_path / "a.mp4") == [(0, 0), (2000, 2000)]
    assert thadam("extract", bag, "/front", "--start", "1s", "--end", "1s", "-o", tmp_path / "b.mp4")[0] == 3  # fmt: skip
    assert not (tmp_path / "b.mp4").exists()


def test_near_is_bright_in_a_video_of_depth(thadam, tmp_path):
    depths = np.tile(np.array([0, 300, 3000, 60_000], np.uint16).repeat(16), (48, 1))
    bag = write_mcap(tmp_path / "a.mcap", [raw(at(0), depths, "16UC1")])
    assert thadam("extract", bag, "/front", "-o", tmp_path / "a.mp4")[0] == 0
    ((_, pixels),) = frames_in(tmp_path / "a.mp4")
    nothing, near, middle, far = pixels[20, 8::16, 0].tolist()
    assert nothing < far < middle < near


def test_a_browser_shows_each_frame_at_its_time(thadam, tmp_path):
    require(shutil.which("chromium"), "chromium is not installed")
    bag = write_mcap(tmp_path / "a.mcap", [jpeg(T0 + ms * MS) for ms in TIMES])
    assert thadam("extract", bag, "/front", "-o", tmp_path / "a.mp4")[0] == 0
    look = """async ([bytes, times]) => {
        const video = document.createElement("video");
        const event = name => new Promise((done, fail) => { video["on" + name] = done; video.onerror = fail });
        video.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)]));
        await event("loadeddata");
        const canvas = new OffscreenCanvas(128, 96).getContext("2d");
        const look = () => (canvas.drawImage(video, 0, 0), [...canvas.getImageData(0, 0, 128, 96).data]);
        const pictures = [];
        for (const time of times) {
            const earlier = String(look());
            video.currentTime = time;
            await event("seeked");
            // The picture may follow the event.
            for (let tries = 0; tries < 300 && String(look()) == earlier; tries++)
                await new Promise(done => setTimeout(done, 50));
            pictures.push(look());
        }
        return pictures;
    }"""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        content = list((tmp_path / "a.mp4").read_bytes())
        seen = browser.new_page(offline=True).evaluate(look, [content, [0.05, 1.4, 1.52, 2.01]])
    pictures = np.reshape(seen, (-1, 96, 128, 4))[..., :3]
    assert list(map(read_picture, pictures)) == [33, 100, 1510, 2000]
