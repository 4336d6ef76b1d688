import re

import pytest

from support import SECOND, T0
from support.bags import JOINTS, message, pose, poses, write_mcap


def report(tmp_path, thadam, messages, *flags):
    thadam(
        "convert",
        write_mcap(tmp_path / "a.mcap", sorted(messages, key=lambda m: m.time)),
        "-o",
        tmp_path / "out",
        *flags,
    )
    assert thadam("report", tmp_path / "out", "-o", tmp_path / "r.html")[0] == 0
    return (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("flags", [(), ("--portable",)])
def test_a_sound_recording_looks_good(flags, tmp_path, thadam):
    page = report(tmp_path, thadam, poses(301), *flags)
    assert [
        "Looks good" in page,
        "<td>301</td><td>100.0</td><td>0</td>" in page,
        "Path driven" in page,
    ] == [True] * 3


def test_gaps_findings_and_joints_are_shown_and_names_stay_text(tmp_path, thadam):
    name = "<script>alert(1)</script> $\\x$"
    joints = [message("/j", JOINTS, T0 + i * SECOND, name=[name], position=[i]) for i in range(5)]
    page = report(
        tmp_path,
        thadam,
        [*poses(100), *poses(100, start=T0 + 3 * SECOND), pose(T0, w=2.0, topic="/<b>"), *joints],
    )
    assert "/pose: 1 gap(s), the longest 2.0 s at 1.0 s" in page
    assert "1 of 1 rows are bad, quaternion_not_unit" in page
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r"<script|/<b>|(src|href)=\"[^#]", page)
