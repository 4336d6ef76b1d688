"""The `triggers` and `incidents` sections of the pipeline file, and its tags."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from thadam_ros.config.expect import (
    ConditionText,
    SignalText,
    TopicName,
    check_condition,
    check_signal,
)
from thadam_ros.model.errors import UsageError
from thadam_ros.model.options import (
    MIB,
    Duration,
    Id,
    Options,
    PositiveDuration,
    PositiveSize,
    Switch,
    or_text,
)
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import TopicFilter
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.syntax import COMPARISONS
from thadam_ros.signals.terms import is_of_one_table
from thadam_ros.transforms.filter import MAX_SET_MEMBERS

MANUAL = "manual"
USUAL_INCIDENT_BYTES = 2048 * MIB
_SIGNS = {key: sign for sign, key in COMPARISONS.items()} | {"in": "==", "min": ">=", "max": "<="}
_TAG_KEY = re.compile(r"\w[\w.-]{0,127}")


def is_of_raw_rows(text: str) -> bool:
    """Whether an expression is computed from each message of one topic by itself."""
    expression = parse_expression(text)
    return is_of_one_table(expression.root) and not expression.signals[0].frames


def _check_literal(value: Any) -> Any:
    if not isinstance(value, (bool, int, float, str)):
        raise ValueError("this must be one value; write a number, true, false or text")
    return value


Value = Annotated[Any, AfterValidator(_check_literal)]


class When(Options):
    """A condition, a signal and one test of it, or a topic and how long it has been silent."""

    condition: ConditionText | None = Field(
        None, description="A condition on any topics. Plain text in place of the mapping is one."
    )
    signal: SignalText | None = Field(
        None, description="A signal. Give one test of it, or both `min` and `max`."
    )
    eq: Value = Field(None, description="The signal equals this.")
    ne: Value = Field(None, description="The signal does not equal this.")
    lt: Value = Field(None, description="The signal is less than this.")
    le: Value = Field(None, description="The signal is at most this.")
    gt: Value = Field(None, description="The signal is greater than this.")
    ge: Value = Field(None, description="The signal is at least this.")
    among: list[Value] | None = Field(
        None,
        alias="in",
        min_length=1,
        max_length=MAX_SET_MEMBERS,
        description="The signal is one of these.",
    )
    null: Switch | None = Field(None, description="Whether the signal has no value.")
    min: Value = Field(None, description="The signal, or every element of it, is at least this.")
    max: Value = Field(None, description="The signal, or every element of it, is at most this.")
    topic: TopicName | None = Field(
        None, description="A topic whose silence fires the trigger. Give `silent_for` too."
    )
    silent_for: PositiveDuration | None = Field(
        None,
        description="How long the `topic` must be silent. It counts only once the topic has "
        "been heard.",
    )

    @model_validator(mode="after")
    def _check_keys(self) -> When:
        keys = set(self.plain())
        is_one_test = len(self.test) == 1 or set(self.test) == {"min", "max"}
        is_of_signal = "signal" in keys and is_one_test and not keys & {"topic", "silent_for"}
        if not is_of_signal and keys not in ({"condition"}, {"topic", "silent_for"}):
            raise ValueError(
                "write a condition as text, or give a signal and one test like "
                "{ signal: /estop.data, eq: true }, or a topic and silent_for"
            )
        if self.signal and self.null is not None and not is_of_raw_rows(self.signal):
            raise ValueError("null tests a signal of one topic; write a condition instead")
        if self.signal and (condition := self.as_condition):
            check_condition(condition)
        return self

    @property
    def as_condition(self) -> str | None:
        """Its condition, or the one that stands for a test which no one message settles."""
        if self.signal is None or is_of_raw_rows(self.signal):
            return self.condition
        value = f"({parse_expression(self.signal).spelling})"
        tests = [
            f"{value} {_SIGNS[key]} {json.dumps(own, ensure_ascii=False)}"
            for key, given in self.test.items()
            for own in (given if key == "in" else [given])
        ]
        return (" or " if self.among else " and ").join(tests)

    @property
    def test(self) -> dict[str, Any]:
        """The test of its signal, as a `filter` step spells it."""
        others = ("condition", "signal", "topic", "silent_for")
        return {key: value for key, value in self.plain().items() if key not in others}


class TriggerOptions(Options):
    """When an incident is kept, and what of it.

    - The result of a `when.signal` test stands until that signal's next sample.
    - Windows, holds and silences are measured in time that really passed. If the wall clock is set
      forward by a minute within a window, the window spans a minute more of log time.
    - The last messages of a latched topic, with which an incident begins, are its last 32 different
      ones, or as many as fit in about 1 MiB, and always the newest. On `/tf_static` they also
      include the last about each frame, for up to 1,000 frames. Only messages from a latching
      publisher count, and in a bag a topic counts only if all of its publishers latch.
    - An incident is not `complete` if the node started, stopped or was paused within its window, if
      the clock went back there, which ends it, if a reload changed which topics are stored, if
      messages were lost or had no room, or if it was written after a crash.
    - Nor is an episode whose condition fell silent within it, that `max_length` cut off, or that
      began within 2 s of a start or a pause and was not first heard to be false. Its `max_length`
      counts `before` and `after`.
    - An episode lasts while its condition holds in any series. Two stay two, however close they
      are. With `hold`, shorter ones are ignored, and the others are kept whole. A condition that is
      unknown for up to a second, and then true again, has held throughout. A longer silence ends
      the episode.
    - An episode that `~/record` begins has the `topics`, `before` and `after` of the first trigger
      with `while`, or else those of the trigger `manual`. With neither, it has no camera.
    """

    id: Id = Field(description="The trigger's name, which ends the name of each of its incidents.")
    when: Annotated[When, or_text(When, "condition")] | None = Field(
        None,
        description="The trigger fires when this test turns true, or if it is true of the first "
        "sample. Only the trigger called `manual` may have neither this nor `while`.",
    )
    during: ConditionText | None = Field(
        None,
        alias="while",
        description="In place of `when`: the incident is an episode, which lasts for as long as "
        "this condition holds.",
    )
    before: Duration | None = Field(
        None,
        description="How much log time before the firing is kept. The default is 30s, and 0s for "
        "an episode.",
    )
    after: Duration | None = Field(
        None,
        description="How much log time after the firing, or after an episode, is kept. The default "
        "is 10s, and 0s for an episode.",
    )
    hold: Duration = Field(
        0, description="How long the test must stay true before the trigger fires."
    )
    cooldown: Duration = Field(
        0, description="How long after firing the trigger does not fire again."
    )
    max_length: Duration | None = Field(
        None,
        description="Overlapping incidents of this trigger are merged, up to this length, which is "
        "5m by default. Episodes are never merged, and are cut off only if this is given.",
    )
    topics: list[TopicFilter] | None = Field(
        None,
        min_length=1,
        description="Filters for the topics to keep, which may name topics that no table wants. "
        "`#` by itself takes no images or point clouds. The default is all that are captured.",
    )

    @model_validator(mode="after")
    def _check_episode(self) -> TriggerOptions:
        if self.during and self.when:
            raise ValueError("when keeps a moment, and while an episode; give one of them")
        if self.during and self.cooldown:
            raise ValueError("every episode is kept, so while takes no cooldown; remove that")
        if self.during and self.id == MANUAL:
            raise ValueError(f"the trigger {MANUAL} is the services' own; give this another id")
        return self

    @property
    def condition(self) -> str | None:
        """The one that it follows, if it has one."""
        return self.when.as_condition if self.when else self.during

    @property
    def pre_roll(self) -> int:
        """How much is kept before a firing."""
        return 30 * SECOND if self.before is None else self.before

    @property
    def post_roll(self) -> int:
        """How much is kept after one."""
        return 10 * SECOND if self.after is None else self.after

    @property
    def merged_length(self) -> int:
        """How long firings may make one incident."""
        return 300 * SECOND if self.max_length is None else self.max_length

    @property
    def reach(self) -> int:
        """How far back an incident can begin, from the moment at which it is known of."""
        return (self.before or 0) + self.hold if self.during else self.pre_roll


class IncidentOptions(Options):
    """How much room incidents may take."""

    max_disk: PositiveSize | None = Field(
        None,
        description="Past this, the oldest incidents are deleted. Uploaded ones go first, and "
        "the newest stays. By default episodes are never deleted, and the others get 2GiB.",
    )
    ring_max_disk: PositiveSize = Field(
        1024 * MIB,
        description="The room for the recent messages of topics that only incidents want. Give "
        "it their data rate times `before` plus `after`, with some to spare. An episode needs only "
        "its `before` and ten seconds more.",
    )


class FollowedTag(Options):
    """A tag that has the last value of a signal."""

    signal: SignalText = Field(
        description="The signal or the expression whose last value the tag has."
    )


def check_tag_key(key: str) -> str:
    """Return `key` if it can be a tag's, or raise ValueError with the remedy."""
    if not _TAG_KEY.fullmatch(key):
        raise ValueError(f"{key!r} is not a tag's name; use up to 128 letters, digits, _, . or -")
    return key


def _tag_value(value: Any) -> Any:
    """Give one message for a wrong value, where pydantic would give one for each form."""
    if isinstance(value, dict) and set(value) == {"signal"} and isinstance(value["signal"], str):
        check_signal(value["signal"])
    elif type(value) is int:
        return str(value)
    elif not isinstance(value, (str, FollowedTag)):
        raise ValueError("write a tag's value as text in quotes, or like { signal: /mission.data }")
    return value


Tags = dict[
    Annotated[str, AfterValidator(check_tag_key)],
    Annotated[str | FollowedTag, BeforeValidator(_tag_value)],
]


def parse_tags(texts: Sequence[str]) -> dict[str, str]:
    """Tags from texts such as `mission=m42`. Raises UsageError."""
    for text in texts:
        if "=" not in text:
            raise UsageError(f"{text!r} is not a tag; write it like mission=m42")
    parts = (text.partition("=") for text in texts)
    return checked_tags((key.strip(), value.strip()) for key, _, value in parts)


def checked_tags(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Tags from their keys and values. Raises UsageError."""
    tags: dict[str, str] = {}
    for key, value in pairs:
        try:
            value.encode()
            if tags.setdefault(check_tag_key(key), value) != value:
                raise ValueError(f"the tag {key} is given two values; give one")
        except ValueError as error:
            raise UsageError(str(error)) from None
    return tags
