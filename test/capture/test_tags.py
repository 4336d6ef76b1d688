"""Which tags outlast a restart."""

import threading
import time

import thadam_ros
from support.capture import STREAM, capturing, live
from thadam_ros.wal.received import Received


def run(root, value, given, set_later=None):
    with capturing(live(pipeline={"tags": given}), root) as capture:
        capture.start(threading.Event())
        capture.set_tags(set_later or {}, time.time_ns())
        capture.put(Received.of(STREAM, [b'{"v": %d}' % value], [time.time_ns()]))


def labelled(root, tag):
    return thadam_ros.sql(root, "SELECT v FROM d ORDER BY v", tag=tag)["v"].to_pylist()


def test_a_tag_that_is_no_longer_given_ends_and_one_that_was_set_goes_on(tmp_path):
    given = {"git_sha": "abc", "site": "lab", "mission": "m1", "speed": {"signal": "/t.v"}}
    run(tmp_path, 1, given, {"mission": "m2", "driver": "auto"})
    run(tmp_path, 2, {"site": "lab"})
    run(tmp_path, 3, {})
    tags = ("git_sha=abc", "speed=1", "site=lab", "mission=m2", "driver=auto")
    assert [labelled(tmp_path, tag) for tag in tags] == [[1], [1], [1, 2], [1, 2, 3], [1, 2, 3]]
