"""The report, as a real browser with no network shows it."""

import json
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import thadam_ros
from support import SECOND, T0, require
from support.bags import JOINTS, message, pose, poses, write_mcap
from support.faults import write_robot
from thadam_ros.questions.plot import Line

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
RANGES = "[...document.querySelectorAll('.timed')].map((plot) => plot.layout.xaxis.range)"


@pytest.fixture
def show(tmp_path, thadam):
    """Opens the report on a source, or a plot of some signals. Any console error or request fails the test."""
    require(shutil.which("chromium"), "chromium is not installed")
    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(offline=True)
        page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        page.on("request", lambda own: own.url.startswith("file:") or complaints.append(own.url))

        def open_report(source, *signals):
            command = ("export", source, *signals) if signals else ("report", source)
            assert thadam(*command, "-o", tmp_path / "r.html")[0] == 0
            page.goto((tmp_path / "r.html").as_uri())
            return page

        yield open_report
        browser.close()
    assert complaints == []


def panels(tmp_path, thadam, messages):
    assert (
        thadam("report", write_mcap(tmp_path / "a.mcap", messages), "-o", tmp_path / "r.html")[0]
        == 0
    )
    data = re.search(
        '<script type="application/json">(.*?)</script>', (tmp_path / "r.html").read_text()
    )
    return {panel["title"]: panel for panel in json.loads(data[1])["panels"]}


def test_plots_zoom_together_and_a_finding_leads_to_its_time(show, tmp_path):
    bag = write_robot(tmp_path / "a.mcap", gap=10, pose_jump=30, early_end=20, log_error=5)
    page = show(bag)
    messages = [own.message for own in thadam_ros.check(bag)]
    assert page.locator(".findings li span:last-child").all_text_contents() == messages
    titles = " ".join(page.locator("h3").all_text_contents())
    for title in (
        "Rates",
        "Diagnostics",
        "Logged",
        "Joint",
        "Latency",
        "Battery",
        "Path",
        "GPS",
        "TF tree",
    ):
        assert title in titles

    plot = page.locator(".timed").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.3, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 20, steps=5)
    page.mouse.up()
    page.wait_for_function(f"{RANGES}.every((range) => range[0] > 5)")
    ranges = page.evaluate(RANGES)
    assert (len(ranges) > 5, ranges) == (True, [ranges[0]] * len(ranges))

    page.get_by_role("button", name="pose_jump").click()
    page.wait_for_function(
        f"{RANGES}.every(([start, end]) => 28 < start && start < 30.1 && 30.1 < end && end < 32)"
    )
    page.get_by_role("button", name="Show the whole recording").click()
    page.wait_for_function(f"{RANGES}.every(([start, end]) => start === 0 && end > 39)")


def test_names_and_log_messages_stay_text(show, tmp_path):
    name = "</script><b>a</b><img src=x onerror=alert(1)>&amp;%{x}"
    joints = [message("/j", JOINTS, T0 + i * SECOND, name=[name], position=[i]) for i in range(5)]
    log = message(
        "/rosout", "rcl_interfaces/msg/Log", T0 + 2 * SECOND, level=40, name=name, msg=name
    )
    page = show(
        write_mcap(
            tmp_path / "<i>.mcap", [*joints, log, pose(T0, w=2.0, topic="/<b>b</b>", frame=name)]
        )
    )
    assert page.locator("body b, body img, svg a, tspan[style*=bold]").count() == 0
    assert name in page.locator(".legend").all_text_contents()
    assert {name, "/<b>b</b>"} <= set(page.locator(".annotation-text").all_text_contents())
    for title in ("Logged warnings and errors", "Joint positions on /j"):
        plot = page.locator(f"h3:text-is('{title}') ~ .timed")
        plot.evaluate("(plot) => Plotly.Fx.hover(plot, [{ curveNumber: 0, pointNumber: 0 }])")
        plot.locator(".hovertext").wait_for()
        assert name.replace(" ", "") in plot.locator(".hovertext").text_content().replace(" ", "")


def test_many_recordings_open_with_a_table(show, tmp_path):
    for day in range(3):
        write_mcap(
            tmp_path / f"bags/{day}.mcap",
            [*poses(300, start=T0 + day * 10**14), pose(T0 + day * 10**14, w=day, topic="/p")],
        )
    page = show(tmp_path / "bags")
    results = page.locator(".overview td:last-child").all_text_contents()
    assert [result[:6] for result in results] == ["Failed", "Passed", "Failed"]
    assert page.locator(".timed").count() == 0
    page.locator(".overview a").nth(2).click()
    page.locator("#recording-2 .timed svg").first.wait_for()


def test_a_steady_topic_looks_steady_and_each_frame_has_its_plot(tmp_path, thadam):
    slow = poses(150, SECOND // 5, topic="/slow", frame="odom")
    drawn = panels(tmp_path, thadam, sorted([*poses(3000), *slow], key=lambda own: own.time))
    assert [set(row["y"]) for row in drawn["Rates and gaps"]["rows"]] == [{100}, {5}]
    assert {"Path in the frame map", "Path in the frame odom"} <= drawn.keys()


def test_thinning_keeps_spikes():
    values = np.random.default_rng(0).normal(size=500_000)
    values[[1234, 400_001]] = 50, -60
    line = Line(1000)
    for rows in np.array_split(np.arange(len(values)), 77):
        line.add(rows.astype(float), values[rows])
    line.thin(100)
    assert (len(line.x) <= 100, {1234, 400_001} <= set(line.x)) == (True, True)


def test_a_plot_offers_its_data_to_no_cloud_service(show, tmp_path):
    page = show(write_mcap(tmp_path / "a.mcap", poses(100)), "/pose.pose.position.x")
    page.wait_for_selector(".modebar-btn", state="attached")
    titles = {own.get_attribute("data-title") for own in page.query_selector_all(".modebar-btn")}
    assert ("Zoom" in titles, [title for title in titles if "hare" in title]) == (True, [])
