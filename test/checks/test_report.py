"""The report, as a real browser with no network shows it."""

import json
import math
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import thadam_ros
from demo.circling_robot import link
from support import SECOND, T0, require, sensors
from support.bags import JOINTS, POSE, TF, db3, message, pose, poses, write_mcap
from support.browser import QUIET
from support.capture import capturing, live, put, received
from support.faults import FAULTS, robot_messages, write_robot
from support.pipelines import dataset, fields, save
from support.sensors import VENDOR, Rig, made
from thadam_ros.model.times import LATEST
from thadam_ros.pages.lines import Line

RANGES = "[...document.querySelectorAll('section:not([hidden]) .timed')].map((plot) => plot.layout.xaxis.range)"


@pytest.fixture
def show(tmp_path, thadam):
    """Opens the report on a source, or a plot of some signals. Any console error or request fails the test."""
    require(shutil.which("chromium"), "chromium is not installed")
    complaints = []
    page_url = (tmp_path / "r.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(offline=True)
        page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        page.on(
            "request",
            lambda own: own.url.startswith((page_url, "blob:")) or complaints.append(own.url),
        )

        def open_report(source, *more, width=1200, verb=None):
            verb = verb or ("export" if more and more[0] != "--rules" else "report")
            assert thadam(verb, source, *more, "-o", tmp_path / "r.html")[0] in (0, 3)
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(page_url)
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


def view(page):
    """The range that all time axes share."""
    first, *others = page.evaluate(RANGES)
    assert all(own == first for own in others)
    return first


def y_range(plot):
    return plot.evaluate("(plot) => plot.layout.yaxis.range")


def point_at(page, plot, share):
    plot.scroll_into_view_if_needed()
    box = plot.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * share, box["y"] + 20, steps=3)


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_plots_zoom_together_with_the_mouse(show, tmp_path):
    bag = write_robot(tmp_path / "a.mcap", gap=10, pose_jump=30, early_end=20, log_error=5)
    page = show(bag)
    messages = [own.message for own in thadam_ros.check(bag)]
    assert page.locator(".finding span:last-child").all_text_contents() == messages
    titles = " ".join(page.locator("h3").all_text_contents())
    expected = "Rates Diagnostics Logged Joint Latency Battery Path GPS tree"
    assert [word for word in expected.split() if word not in titles] == []
    point_at(page, page.locator(".timed").first, 0.3)
    page.mouse.down()
    point_at(page, page.locator(".timed").first, 0.5)
    page.mouse.up()
    page.wait_for_function(f"{RANGES}.every((range) => range[0] > 5)")
    assert view(page) == pytest.approx([12, 20], abs=0.2)
    page.get_by_role("button", name="Show all").click()
    assert view(page) == pytest.approx([0, 40], abs=0.1)


def every_fault(tmp_path):
    """A bag with each kind of finding that a bag's rows can give, and rules that it breaks."""
    rig = Rig(0)
    rig.messages = robot_messages(**dict.fromkeys(FAULTS, 12))
    rig.add("/tai", stamp=lambda t: t + 37).add("/zero", stamp=lambda _: None)
    rig.add("/pairs", rate=10, stamp=lambda t: t // 0.2 / 5).add("/vendor", VENDOR)
    rig.add("/lossy", keep=lambda _: rig.random.random() > 0.2)
    rig.add("/nan", numbers=lambda _: (math.nan,))
    rig.add("/stuck", numbers=lambda t: rig.noise() if t < 12 else (1, 2, 3))
    rig.add("/bad", POSE, numbers=lambda t: (math.nan if 12 < t < 13 else 0,))
    rig.add("/tf", TF, 5, lambda _: (7,), keep=lambda t: t > 12, frame="odom>base_link")
    rig.add("/tf", TF, 5, lambda _: (), frame="elsewhere>thing")
    for second, x in ((0, 1), (12, 2)):
        rig.once("/tf_static", TF, second, transforms=[link(0, "base_link", "gps", {"x": x})])
    for second in range(12, 40):
        stale = [{"name": "gps", "level": 3}]
        rig.once(
            "/diagnostics",
            "diagnostic_msgs/msg/DiagnosticArray",
            second + 0.5,
            header={"stamp": T0 + second * SECOND},
            status=stale,
        )
    rig.messages.append(pose(T0 + 12 * SECOND, topic="/bad")._replace(data=b"\0\1\0\0"))
    rig.messages += [own._replace(data=own.data + b"more" * 4) for own in poses(9, topic="/long")]
    rules = [
        {"topic": "/pressure", "min_rate": 9, "max_gap": "1s"},
        {"topic": "/imu2", "max_rate": 5, "max_latency": "1ms"},
        {"topic": "/absent"},
        {"signal": "/battery.voltage", "min": 24, "max": 24.5},
        {"signal": "/battery.nothing"},
        {"tf": ["map", "thing"]},
    ]
    return rig.save(tmp_path / "a.mcap"), "--rules", save(tmp_path / "rules.yaml", rules)


EVIDENCE = {
    "not_finite": ("Values on", ("linear_acceleration.z", "pose.position.x")),
    "always_nan": ("Values on /nan", ("linear_acceleration.x",)),
    "values_frozen": ("Values on /stuck", ("linear_acceleration.x",)),
    "pose_jump": ("Values on /odom", ("pose.pose.position.x",)),
    "bad_rows": ("are flagged", ("pose_not_finite",)),
    "malformed": ("are flagged", ("trailing_bytes",)),
    "stamp_frozen": ("Stamps on /joint_states", ("shoulder",)),
    "stamp_backwards": ("Stamps on /odom", ("/odom",)),
    "stamp_zero": ("Stamps on /zero", ("/zero",)),
    "stamp_repeated": ("between stamps on /pairs", ("/pairs",)),
    "mixed_clocks": ("Stamp less log time", ("/tai",)),
    "tf_two_parents": ("each parent", ("map, on /tf",)),
    "tf_two_publishers": ("parts of the transform", ("translation.x on /tf",)),
    "tf_static_changed": ("parts of the transform", ("translation.x on /tf_static",)),
    "tf_disconnected": ("TF tree", ("elsewhere",)),
    "expect.tf": ("TF tree", ("elsewhere",)),
    "log_error": ("Levels on /rosout", ("FATAL",)),
    "diagnostic_error": ("Levels on /diagnostics", ("motor",)),
    "diagnostic_stale": ("Levels on /diagnostics", ("gps",)),
    "expect.max_latency": ("Latency on /imu2", ("/imu2",)),
    "expect.min": ("its limit", ("/battery.voltage",)),
    "expect.max": ("its limit", ("/battery.voltage",)),
    "expect.topic": ("Rates and gaps", ("/imu",)),
    **dict.fromkeys(
        [
            "gap",
            "early_end",
            "late_start",
            "rate_drop",
            "messages_missing",
            "tf_gap",
            "rejected",
            "topic_unreadable",
            "expect.min_rate",
            "expect.max_rate",
            "expect.max_gap",
            "expect.signal",
        ],
        ("Time between messages", ("ms",)),
    ),
}
"""For each code, words of a title of its evidence, and some of which one must be in it."""
POINTS_IN_VIEW = """(box) => [...box.querySelectorAll(".timed")].flatMap((plot) => plot.data
    .flatMap((trace) => trace.x.filter((x) => x >= plot.layout.xaxis.range[0] && x <= plot.layout.xaxis.range[1]))).length"""


def open_evidence(page, button):
    """Check that it is on the screen and marks the finding's time, and return its text."""
    button.click()
    box = page.locator(".evidence")
    place = box.bounding_box()
    assert 0 < place["y"] < page.viewport_size["height"] - min(place["height"], 200) + 1
    if said := re.search(r"from ([\d.]+) s in", button.text_content()):
        start, end = view(page)
        marked = box.locator(".timed").first.evaluate("(plot) => plot.layout.shapes[0].x0")
        assert (start < marked < end, marked) == (True, pytest.approx(float(said[1]), abs=0.06))
        assert box.evaluate(POINTS_IN_VIEW) > 0
    return box.text_content()


@pytest.mark.parametrize("width", [1200, 400])
def test_each_kind_of_finding_opens_its_evidence(width, show, tmp_path):
    page = show(*every_fault(tmp_path), width=width)
    seen = set()
    for button in page.locator("button.finding").all():
        code = button.locator(".code").text_content()
        if code not in seen:
            seen.add(code)
            title, names = EVIDENCE[code]
            text = open_evidence(page, button)
            assert (title in text, any(name in text for name in names)) == (True, True), code
            assert fits_the_screen(page), code
    assert seen == EVIDENCE.keys()


def test_findings_about_the_recorder_open_their_evidence(show, tmp_path):
    for name, stamp in (("wall", lambda i: None), ("simulated", lambda i: (i % 1000 + 1) * 10**7)):
        times = [T0 + (i if name == "simulated" else i % 1000) * 10**7 for i in range(2000)]
        bag = write_mcap(
            tmp_path / "all" / f"{name}.mcap",
            [pose(t, stamp=stamp(i), frame=name) for i, t in enumerate(times)],
        )
    cut = write_mcap(tmp_path / "all/cut.mcap", poses(3000, topic="/cut"), chunk_size=2000)
    cut.write_bytes(cut.read_bytes()[:20_000])
    db3(bag.with_name("empty.db3"), poses(500, topic="/db"))
    with closing(sqlite3.connect(bag.with_name("empty.db3"))) as db, db:
        db.execute("INSERT INTO topics VALUES (9, '/scan', 'std_msgs/msg/String', 'cdr')")
    with capturing(live(dataset(fields(v="i32"))), tmp_path / "all/node") as capture:
        put(capture, range(30))
        capture.builder.pauses += [(T0 + 30 * SECOND, LATEST), (T0 + 30 * SECOND, T0 + 50 * SECOND)]
        put(capture, range(50, 80))
    page = show(tmp_path / "all")
    titles = set()
    for number in range(5):
        page.locator(".overview a").nth(number).click()
        for button in page.locator(f"#recording-{number} button.finding").all():
            open_evidence(page, button)
            titles.add(
                (
                    button.locator(".code").text_content(),
                    page.locator(".evidence h3").first.text_content(),
                )
            )
            button.click()
        page.get_by_role("link", name="All recordings").click()
    assert titles == {
        ("clock_step", "What the log clock showed"),
        ("clock_step", "Stamps on /pose"),
        *((code, "Rates and gaps") for code in ("damaged", "topic_empty", "not_recording")),
    }


def test_a_loss_opens_its_evidence_and_an_unfinished_folder_gives_its_remedy(show, tmp_path):
    with capturing(live(), tmp_path / "node") as capture:
        arrived = received([value for value in range(60) if not 30 <= value < 33])
        capture.queue.put(replace(arrived, after_gap=[row == 30 for row in range(57)]))
        put(capture, [60])
    with capturing(live(), tmp_path / "node", crash=True) as capture:
        put(capture, range(70, 80))
    newest = max(tmp_path.glob("node/wal/*"))
    newest.write_bytes(newest.read_bytes().replace(b"wal/1", b"wal/9"))
    page = show(tmp_path / "node")
    lost = page.get_by_role("button", name="messages_lost")
    assert "from 33.0 s in" in lost.text_content()
    assert "Time between messages on /t" in open_evidence(page, lost)
    unfinished = page.locator(".finding", has_text="upgrade thadam_ros")
    assert unfinished.locator(".code").text_content() == "unfinished"
    assert (unfinished.is_visible(), unfinished.evaluate("(own) => own.tagName")) == (True, "DIV")


def test_findings_the_zoom_and_the_reset_work_from_the_keyboard(show, tmp_path):
    page = show(write_robot(tmp_path / "a.mcap", pose_jump=30), width=400)
    while "pose_jump" not in page.evaluate(
        "document.activeElement.matches('button') ? document.activeElement.textContent : ''"
    ):
        page.keyboard.press("Tab")
    expected = {
        "Enter": (28.6, 31.6), "+": (29.35, 30.85), "ArrowRight": (29.725, 31.225),
        "ArrowLeft": (29.35, 30.85), "-": (28.6, 31.6), "0": (0, 39.96), "=": (9.99, 29.97), "Escape": (0, 39.96),
    }  # fmt: skip
    for key, seconds in expected.items():
        page.keyboard.press(key)
        assert view(page) == pytest.approx(seconds, abs=0.02), key
    for key in ("Tab", "Shift+Enter", "Shift+Enter", "Tab", "Tab", "Tab"):
        page.keyboard.press(key)
    assert (
        page.locator(".evidence .readout .entry")
        .text_content()
        .startswith("pose.pose.position.x1.4")
    )
    page.get_by_role("button", name="pose_jump").press("Space")
    assert page.locator(".evidence").count() == 0


@pytest.mark.parametrize("width", [1200, 400])
@pytest.mark.parametrize("is_report", [False, True])
def test_lines_fit_the_view_are_told_apart_and_give_their_values(is_report, width, show, tmp_path):
    names = [f"a_joint_whose_name_is_much_longer_than_a_label_{i}" for i in range(12)]
    joints = []
    for i in (i for i in range(401) if not 200 < i < 300):
        position = [1e6 if (i, j) == (50, 0) else j + i / 1000 for j in range(12)]
        joints.append(message("/j", JOINTS, T0 + i * SECOND // 10, name=names, position=position))
    signals = [] if is_report else [f"{name}=/j.position[{name}]" for name in names]
    page = show(write_mcap(tmp_path / "a.mcap", joints), *signals, width=width)
    panel = page.locator(".panel:has(.legend)")
    plot = panel.locator(".timed")
    assert ("a.mcap" in page.title(), fits_the_screen(page)) == (True, True)
    keys = panel.locator(".legend svg").evaluate_all("(all) => all.map((own) => own.innerHTML)")
    assert len(set(keys)) == 12
    assert plot.locator(".scatterlayer .trace").first.locator(".js-line").count() == 2

    point_at(page, plot, 0.25)
    shown = [entry.locator("span").all_text_contents() for entry in panel.locator(".entry").all()]
    assert [name for name, _ in shown] == names
    assert [float(value) for _, value in shown] == pytest.approx(np.arange(12) + 0.1, abs=0.002)
    box = panel.locator(".readout").bounding_box()
    assert 0 <= box["x"] <= box["x"] + box["width"] <= width
    point_at(page, plot, 0.62)
    assert set(panel.locator(".value").all_text_contents()) == {"no value"}

    assert y_range(plot)[1] > 1e6
    page.keyboard.press("+")
    assert y_range(plot) == pytest.approx([-0.8, 12.2], abs=0.1)
    panel.locator(".legend button").nth(3).dblclick()
    assert panel.locator(".legend [aria-pressed=true]").all_text_contents() == [names[3]]
    assert y_range(plot) == pytest.approx([3.1, 3.3], abs=0.03)
    panel.locator(".legend button").nth(3).dblclick()
    assert panel.locator(".legend [aria-pressed=true]").count() == 12


def test_each_repeat_of_a_finding_can_be_reached_and_only_what_is_in_view_is_marked(show, tmp_path):
    def place(t):
        return 500_000, 4_000_000 + t / 10 + 2 * (t > 10) + 50 * (t > 30)

    page = show(Rig(0).add("/utm", POSE, 20, place).save(tmp_path / "a.mcap"))
    page.get_by_role("button", name="pose_jump").click()
    plot = page.locator(".evidence .timed")
    assert np.diff(y_range(plot)) == pytest.approx(2.6, abs=0.2)
    assert 0 < plot.locator(".point").count() <= 80
    page.get_by_role("button", name="Next").press("Enter")
    assert view(page) == pytest.approx([28.5, 31.5], abs=0.1)
    assert np.diff(y_range(plot)) == pytest.approx(58, abs=1)


def test_values_that_the_screen_cannot_hold_stay_under_their_plot(show, tmp_path):
    names = [f"a_joint_whose_name_is_much_longer_than_a_label_{i}" for i in range(60)]
    joints = [message("/j", JOINTS, T0 + i * SECOND, name=names, position=[i] * 60) for i in (0, 1)]
    page = show(write_mcap(tmp_path / "a.mcap", joints), width=400)
    point_at(page, page.locator(".panel:has(.legend) .timed"), 0.5)
    page.mouse.move(0, 0)
    last = page.locator(".readout .entry").last
    last.scroll_into_view_if_needed()
    expect(last).to_be_in_viewport()
    assert (last.text_content().startswith(names[-1]), fits_the_screen(page)) == (True, True)


def test_a_bad_recording_among_many_has_evidence_for_each_finding(tmp_path, thadam):
    for day in range(30):
        start = T0 + day * 10**14
        flagged = [pose(start, w=2.0, topic=f"/p{i}") for i in range(25 * (day == 7))]
        write_mcap(tmp_path / f"bags/{day}.mcap", [*flagged, *poses(5, start=start)])
    thadam("report", tmp_path / "bags", "-o", tmp_path / "r.html")
    worst = re.search('"application/json">(.*?)</script>', (tmp_path / "r.html").read_text())[1]
    assert [bool(own["panels"]) for own in json.loads(worst)["evidence"]] == [True] * 25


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
    assert name in page.locator(".legend").all_text_contents()
    assert {name, "/<b>b</b>"} <= set(page.locator(".annotation-text").all_text_contents())
    plot = page.locator("h3:text-is('Logged warnings and errors') ~ .timed")
    plot.evaluate("(plot) => Plotly.Fx.hover(plot, [{ curveNumber: 0, pointNumber: 0 }])")
    plot.locator(".hovertext").wait_for()
    assert name.replace(" ", "") in plot.locator(".hovertext").text_content().replace(" ", "")
    point_at(page, page.locator("h3:text-is('Joint positions on /j') ~ .timed"), 0.5)
    assert page.locator(".readout:visible .entry").text_content() == f"{name}2"
    for button in page.locator("button.finding").all():
        button.click()
        assert page.locator("body b, body img, svg a, tspan[style*=bold]").count() == 0


@pytest.mark.parametrize("width", [1200, 400])
def test_many_recordings_open_with_the_worst_first(width, show, tmp_path):
    for day, bad in enumerate([0, 1, 0, 2]):
        start = T0 + day * 10**14
        flagged = [pose(start, w=2.0, topic=f"/p{i}") for i in range(bad)]
        write_mcap(
            tmp_path / f"bags/day{day}.mcap", [*poses(900 + 100 * day, start=start), *flagged]
        )
    write_mcap(tmp_path / "bags/part.mcap", poses(500))
    page = show(tmp_path / "bags", width=width)

    def column(number):
        return page.locator(f".overview td:nth-child({number})").all_text_contents()

    assert [name[:4] for name in column(1)] == ["day3", "day1", "day2", "day0", "part"]
    assert [result.split()[0] for result in column(2)] == ["Failed:"] * 2 + ["Passed,"] * 2 + [
        "Skipped"
    ]
    assert ("quaternion_not_unit" in column(3)[0], column(1)[0][-9:]) == (True, "day3.mcap")
    assert (column(3)[2:], fits_the_screen(page)) == (["", "", "it is a copy of day0.mcap"], True)
    for order in (1, -1):
        page.get_by_role("button", name="messages").press("Enter")
        assert column(6)[::order] == ["", "900", "1,001", "1,100", "1,202"]
    assert page.locator(".timed").count() == 0
    chosen = page.get_by_role("link", name="day1")
    chosen.press("Enter")
    page.locator("#recording-1 .timed svg").first.wait_for()
    assert not page.locator(".overview").is_visible()
    assert page.locator(".verdict:visible").text_content() == "Failed: 1 error and 0 warnings"
    page.get_by_role("link", name="All recordings").press("Enter")
    expect(chosen).to_be_focused()


@pytest.mark.parametrize(("selection", "count"), [((), "1,041"), (("--end", "4.999s"), "521")])
def test_every_message_is_counted(selection, count, recorded, tmp_path, thadam):
    times = range(T0, T0 + 10 * SECOND, SECOND // 2)
    empty = [message("/tf", TF, time, transforms=[]) for time in times]
    undefined = [made("/vendor", VENDOR, time, 0) for time in times]
    torn = pose(T0 + 1)._replace(data=b"\0\1\0\0")
    messages = sorted([*poses(1000), *empty, *undefined, torn], key=lambda own: own.time)
    source = recorded(sensors.save(tmp_path / "a.mcap", messages))
    thadam("report", source, *selection, "-o", tmp_path / "r.html")
    said = re.search(r"(?:It|selected) has (.*?) messages", (tmp_path / "r.html").read_text())[1]
    assert said == ("at least 510" if selection and source.is_dir() else count)


def test_the_gps_track_has_no_fix_that_is_marked_invalid(tmp_path, thadam):
    def fix(i):
        is_lost = i < 3 or 10 <= i < 15
        values = {
            "latitude": 48 + i / 1e5 + is_lost,
            "longitude": 11,
            "status": {"status": -is_lost},
        }
        return message("/fix", "sensor_msgs/msg/NavSatFix", T0 + i * SECOND, **values)

    (track,) = panels(tmp_path, thadam, list(map(fix, range(20))))["GPS track"]["rows"]
    assert [north and round(north / 1.112) for north in track["y"]] == [
        *range(7),
        None,
        *range(12, 17),
    ]


def test_a_steady_topic_looks_steady_and_each_frame_has_its_plot(tmp_path, thadam):
    slow = poses(150, SECOND // 5, topic="/slow", frame="odom")
    drawn = panels(tmp_path, thadam, sorted([*poses(3000), *slow], key=lambda own: own.time))
    assert [set(row["y"]) for row in drawn["Rates and gaps"]["rows"]] == [{100}, {5}]
    assert {"Path in the frame map", "Path in the frame odom"} <= drawn.keys()


def test_thinning_keeps_spikes_holes_and_gaps():
    values = np.random.default_rng(0).normal(size=500_000)
    values[[1234, 300_000, 400_001]] = 50, math.nan, -60
    seconds = np.arange(len(values)) / 100 + (np.arange(len(values)) > 200_000)
    line = Line(1000)
    for rows in np.array_split(np.arange(len(values)), 77):
        line.add(seconds[rows], values[rows])
    drawn = line.plain("", 100)
    assert (len(drawn["x"]) <= 100, {50, None, -60} <= set(drawn["y"])) == (True, True)
    (after,) = drawn["gaps"]
    assert drawn["x"][after - 1] <= 2000 < drawn["x"][after]


def test_bursts_are_not_joined_and_a_huge_value_is_drawn():
    seconds = np.array([30 * burst + tick / 20 for burst in range(4) for tick in range(6)])
    line = Line(1000)
    line.add(seconds, np.where(seconds == 30, 3.4e38, 1))
    drawn = line.plain("", 1000)
    assert (drawn["gaps"], drawn["y"][6]) == ([6, 12, 18], pytest.approx(3.4e38))


def test_a_plot_is_saved_as_a_picture_and_offered_to_no_cloud_service(show, tmp_path):
    page = show(write_mcap(tmp_path / "a.mcap", poses(100)), "/pose.pose.position.x")
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save PNG").click()
    assert saving.value.path().read_bytes().startswith(b"\x89PNG")
    assert page.locator(".modebar-btn").count() == 0


PANELS = """[...document.querySelectorAll('.panel')].map((panel) =>
    [...panel.querySelectorAll('.legend button')].map((button) => button.textContent))"""


@pytest.mark.parametrize("width", [1200, 400])
def test_signals_get_stacked_panels_that_zoom_together(width, show, errand):
    signals = [
        "v=/odom.twist.twist.linear.x",
        "v=/cmd_vel.linear.x",
        "/battery.voltage",
        "/battery.current",
    ]
    signals += [
        "/odom.pose.pose.position.x",
        "/odom.pose.pose.position.y",
        "/scan.ranges[*]",
        "v_error=/cmd_vel.linear.x - 1",
    ]
    page = show(errand.bag, *signals, width=width)
    assert page.evaluate(PANELS) == [
        ["v: /odom.twist.twist.linear.x", "v: /cmd_vel.linear.x", "v_error"],
        *(signals[2:3], signals[3:4], signals[4:6], [f"/scan.ranges[{beam}]" for beam in range(3)]),
    ]
    speeds, volts = (y_range(page.locator(".timed").nth(number)) for number in (0, 1))
    assert speeds[1] < 1 < 24 < volts[0]
    page.keyboard.press("+")
    assert view(page) == [7.5, 22.5]
    assert fits_the_screen(page)
    with page.expect_download() as saved:
        page.get_by_role("button", name="Save PNG").click()
    assert Image.open(saved.value.path()).size == (1200, 1250)


def test_recordings_are_overlaid_in_a_plot_and_in_a_comparison(show, tmp_path):
    a, b = (
        write_mcap(tmp_path / f"{n}.mcap", poses(200 * n, start=T0 + n * 900 * SECOND))
        for n in (1, 2)
    )
    starts = "document.querySelector('.timed').data.slice(0, 2).map((line) => [line.x.length, Math.round(line.x[0])])"
    page = show(a, b, "x=/pose.pose.position.x")
    assert [[own[:2] for own in panel] for panel in page.evaluate(PANELS)] == [["1-", "2-"]]
    assert page.evaluate(starts) == [[200, 0], [400, 0]]
    page = show(a, b, "x=/pose.pose.position.x", verb="compare", width=400)
    assert page.evaluate(PANELS) == [["A: x", "B: x"]]
    assert page.evaluate(starts) == [[200, 0], [400, 0]]
    expect(page.get_by_text("No topic has changed.")).to_be_visible()
    assert fits_the_screen(page)
    expect(
        show(a, b, verb="compare").get_by_text("No finding is new, longer or gone.")
    ).to_be_visible()


def test_pairs_are_drawn_as_paths_at_equal_scale(show, errand):
    odom = ["<b>x=/odom.pose.pose.position.x", "y=/odom.pose.pose.position.y + 1"]
    page = show(errand.bag, *odom, "/fix.@east", "/fix.@north", "--xy")
    assert page.evaluate(PANELS) == [["y against <b>x", "/fix.@north against /fix.@east"]]
    plot = page.locator(".map")
    scales = "(plot) => ['xaxis', 'yaxis'].map((axis) => Math.abs(plot._fullLayout[axis]._m))"
    across, up = plot.evaluate(scales)
    assert across == pytest.approx(up, rel=1e-3)
    assert plot.evaluate("(plot) => plot.data.map((path) => path.x.length)") == [601, 31]
    expect(plot.locator(".xtitle")).to_contain_text("<b>x")
    with page.expect_download():
        page.get_by_role("button", name="Save PNG").click()


def test_a_broken_never_rule_opens_its_signals(show, errand, tmp_path):
    rules = save(
        tmp_path / "rules.yaml",
        {"expect": [{"never": "/scan.ranges.@min < 0.4 and /odom.@age < 1"}]},
    )
    page = show(errand.bag, "--rules", rules)
    page.locator("button.finding", has_text="expect.never").click()
    assert ["/scan.ranges.@min"] in page.evaluate(PANELS)
