"""Whose messages are rejected when a publisher has another definition of their type."""

from thadam_ros.ros.publishers import Mismatches

OURS, THEIRS = b"hash", b"other hash"


def sent_by(*gids):
    return [{"publisher_gid": gid and {"data": list(gid)}} for gid in gids]


def test_a_named_publisher_is_blamed_alone_even_after_it_has_left():
    mismatches = Mismatches(OURS)
    mismatches.follow([(b"good", OURS), (b"bad", THEIRS)])
    assert mismatches.judge(sent_by(b"good", b"bad")) == [False, True]
    mismatches.follow([(b"good", OURS)])
    for _ in range(2):
        assert mismatches.judge(sent_by(b"good", b"bad")) == [False, True]
        mismatches.end_drain()


def test_an_unnamed_one_costs_every_message_until_the_drain_after_it_has_left():
    mismatches = Mismatches(OURS)
    mismatches.follow([(b"good", OURS), (b"bad", THEIRS)])
    mismatches.follow([(b"good", OURS)])
    assert mismatches.judge(sent_by(None, b"unknown")) == [True, True]
    mismatches.end_drain()
    assert mismatches.judge(sent_by(None, b"unknown")) == [False, False]


def test_the_graph_is_asked_about_a_new_publisher_once():
    mismatches = Mismatches(OURS)
    assert [mismatches.meets_strangers(sent_by(b"new")) for _ in range(2)] == [True, False]
