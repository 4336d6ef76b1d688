"""How long a repeated search rests."""

from types import SimpleNamespace

import pytest

from thadam_ros.system import process


@pytest.mark.parametrize(
    ("working", "waiting", "rests"),
    [(0.005, 0, 0), (0.005, 600, 0), (0.11, 0, 5), (0.11, 600, 5)],
)
def test_a_search_rests_for_its_work_and_not_for_a_stalled_disk(
    working, waiting, rests, monkeypatch
):
    clock = SimpleNamespace(monotonic=lambda: 100, thread_time=lambda: 1)
    monkeypatch.setattr(process, "time", clock)
    pause = process.Rest(50)
    ended = 100 + working + waiting
    with pause.after():
        clock.thread_time = lambda: 1 + working
        clock.monotonic = lambda: ended
    assert pause.is_over == (rests == 0)
    clock.monotonic = lambda: ended + rests - 0.01
    assert pause.is_over == (rests == 0)
    clock.monotonic = lambda: ended + rests + 0.01
    assert pause.is_over
