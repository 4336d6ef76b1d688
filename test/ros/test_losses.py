"""Sequence numbers prove a loss only if they are all of one publisher."""

import pytest

from support import require_module
from thadam_ros.model.counts import TopicCount


@pytest.mark.parametrize(
    ("story", "lost"),
    [
        ("a 1 2 5", 2),
        ("a 23 24 1 25 26", 0),
        ("a 23 24 1 2 wait 25 26", 0),
        ("a 23 24 1 25 wait 26 29", 2),
        ("a 23 ab 24 a 1 25", 0),
        ("a 23 ab 24 a 1 wait 25 27", 1),
        ("a 23 b 1 24", 0),
    ],
)
def test_a_publisher_that_the_graph_misses_proves_no_loss(story, lost, monkeypatch):
    """In a story, letters are the publishers that the graph shows, and a number is a message."""
    require_module("rclpy")
    from thadam_ros.ros import topic
    from thadam_ros.ros.publishers import Publisher

    now = [1000.0]
    monkeypatch.setattr(topic.time, "monotonic", lambda: now[0])
    counter = topic.LossCounter(count := TopicCount())
    gaps = []
    for word in story.split():
        if word == "wait":
            now[0] += topic.SETTLING_SECONDS
        elif word.isdigit():
            gaps += counter.gaps([int(word)], [{}], in_order=True)
        else:
            counter.follow(
                [Publisher(name.encode(), "t", "n", True, False, 0, None) for name in word]
            )
    assert (count.lost, sum(gaps)) == (lost, bool(lost))
