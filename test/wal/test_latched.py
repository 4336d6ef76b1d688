"""Which latched messages are kept, against a plain model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from support import T0
from support.bags import static
from support.incidents import Streams
from thadam_ros.bags.latched import LatchedMessages
from thadam_ros.capture.latched import HeldMessages
from thadam_ros.model.batch import Channel, MessageBatch

CHANNEL = Channel("/tf_static", "tf2_msgs/msg/TFMessage")


def kept_of(payloads, size):
    latched = LatchedMessages()
    for first in range(0, len(payloads), size):
        own = payloads[first : first + size]
        zeros = [0] * len(own)
        latched.add(MessageBatch.of([CHANNEL], zeros, own, zeros, zeros))
    assert LatchedMessages(latched.messages()).messages() == latched.messages()
    return [message.payload for message in latched.messages()]


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.text("abcde", max_size=3), st.sampled_from([1, 2, 20])), max_size=12),
    st.sampled_from([1, 7, 500]),
)
def test_the_last_32_are_kept_and_the_last_about_each_frame(bursts, size):
    sent = [frames for frames, count in bursts for _ in range(count)]
    payloads = [static(T0 + number, "z", *frames).data for number, frames in enumerate(sent)]
    wanted = [
        payload
        for number, payload in enumerate(payloads)
        if number >= len(sent) - 32 or set(sent[number]) - set("".join(sent[number + 1 :]))
    ]
    assert kept_of(payloads, size) == wanted


def test_no_more_than_1000_frames_are_kept():
    payloads = [static(T0, f"tag_{number}").data for number in range(1010)]
    assert kept_of(payloads, 300) == payloads[10:]


def test_a_payload_that_cannot_be_decoded_hides_no_frame():
    first = static(T0, "a").data
    broken = [first[:length] for length in range(40)]
    assert kept_of([first, *broken], 500) == [first, *broken[-32:]]


def test_a_pause_keeps_every_static_frame():
    sent = [static(T0 + number, frame) for number, frame in enumerate("a" + "b" * 40)]
    held = HeldMessages()
    held.add(Streams(latched=["/tf_static"])(sent), followed=[])
    assert list(held.release(T0).payload) == [own.data for own in (sent[0], *sent[-32:])]
