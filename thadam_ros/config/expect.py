"""The `expect` and `ignore` lists of a pipeline file or a rules file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from thadam_ros.model.errors import suggest
from thadam_ros.model.finding_codes import CODES
from thadam_ros.model.findings import Finding
from thadam_ros.model.options import Duration, Number, Options, PositiveDuration
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import check_filter, has_wildcard, matches
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.syntax import Signal, SignalError
from thadam_ros.signals.terms import is_of_one_table
from thadam_ros.timing.gaps import GRACE

_KEYS = {
    "topic": ("min_rate", "max_rate", "window", "max_gap", "max_latency"),
    "signal": ("min", "max"),
    "never": ("hold",),
    "tf": ("max_gap", "namespace"),
}


def is_one_topic(name: str) -> bool:
    """Whether a rule can be about a topic of this name."""
    return bool(name.strip("/")) and not has_wildcard(name) and "*" not in name


def _check_topic(name: str) -> str:
    if not is_one_topic(name):
        raise ValueError(f"{name!r} is not one topic's name; write one like /scan")
    return name


def _check_name_or_filter(text: str) -> str:
    """A topic that is not from ROS may have a `+` or a `#` within a level."""
    return text if re.search(r"[^/][+#]|[+#][^/]", text) else check_filter(text)


@contextmanager
def _as_mistake() -> Iterator[None]:
    try:
        yield
    except SignalError as error:
        raise ValueError(str(error)) from None


def check_signal(text: str) -> str:
    """Return `text` if it is an expression that can be followed, or raise ValueError."""
    from thadam_ros.signals.follower import check_followable  # Most pipelines have no expression.

    with _as_mistake():
        expression = parse_expression(text)
        for signal in (own for own in expression.signals if has_wildcard(own.source.text)):
            name = signal.source.text
            raise signal.source.error(f"{name!r} is not one topic's name; write one for each topic")
        if not is_of_one_table(expression.root):
            check_followable(expression.root)
    return text


def check_condition(text: str) -> str:
    """`check_signal` for a condition."""
    from thadam_ros.signals.spans import check_condition_form

    with _as_mistake():
        check_condition_form(parse_expression(check_signal(text)))
    return text


@lru_cache(1024)
def _signals_of(text: str) -> tuple[Signal, ...]:
    """The node asks for these with each report of its health."""
    return tuple(parse_expression(text).signals)


def _check_code(code: str) -> str:
    if code not in CODES:
        raise ValueError(f"there is no finding {code!r}; {suggest(code, CODES)}")
    return code


TopicName = Annotated[str, AfterValidator(_check_topic)]
SignalText = Annotated[str, AfterValidator(check_signal)]
ConditionText = Annotated[str, AfterValidator(check_condition)]


class Expectation(Options):
    """What a topic, a signal or a TF lookup must do, or what must never be so. Give one.

    A rule follows each series by itself. The node judges rules as messages arrive, once `grace` has
    passed after its start. There a rule is broken while the present silence, the latest window or
    the latest samples break it, and rules on `tf` are left to `thadam check`. Rates and gaps go by
    `/clock` where that is captured, and go back to log time if it stops and has no publisher.
    """

    topic: TopicName | None = Field(None, description="A topic that must have messages.")
    signal: SignalText | None = Field(
        None,
        description="A signal or an expression whose every sample must be between `min` and `max`. "
        "NaN is not.",
    )
    never: ConditionText | None = Field(
        None, description="A condition that must never be true for as long as `hold`."
    )
    hold: Duration = Field(0, description="How long the condition of `never` may be true.")
    tf: list[str] | None = Field(None, description="Two frames that TF must connect.")
    min_rate: Number | None = Field(
        None, description="The lowest rate of the `topic` over any `window`, in Hz."
    )
    max_rate: Number | None = Field(
        None, description="The highest rate of the `topic` over any `window`, in Hz."
    )
    window: PositiveDuration = Field(
        5 * SECOND, description="The span over which rates are measured."
    )
    max_gap: PositiveDuration | None = Field(
        None,
        description="The longest silence of the `topic`, or of any edge between the `tf` "
        "frames. Silences before the first message and after the last count.",
    )
    max_latency: Duration | None = Field(
        None,
        description="99% of the messages of the `topic` must be logged at most this long after "
        "their header stamps.",
    )
    min: Number | None = Field(None, description="The lowest value of the `signal`.")
    max: Number | None = Field(None, description="The highest value of the `signal`.")
    namespace: str | None = Field(
        None, description="For a `tf` rule, read this namespace's `tf` and `tf_static`."
    )
    severity: Literal["error", "warning"] = Field(
        "error", description="What a broken rule counts as."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Expectation:
        kinds = [kind for kind in _KEYS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(
                "a rule is about one topic, one signal, one tf or one never; give one of them"
            )
        allowed = _KEYS[kinds[0]]
        given = self.model_fields_set - {*kinds, "severity"}
        if others := sorted(given - set(allowed)):
            raise ValueError(f"a {kinds[0]} rule has no {others[0]}; use {', '.join(allowed)}")
        if empty := sorted(key for key in given if getattr(self, key) is None):
            raise ValueError(f"{empty[0]} is empty; fill it in, or remove the key")
        if self.tf is not None and len(self.tf) != 2:
            raise ValueError("tf takes two frames; write it like [map, base_link]")
        if any(rate is not None and rate <= 0 for rate in (self.min_rate, self.max_rate)):
            raise ValueError("a rate must be above 0; write it in Hz")
        for low, high in ((self.min, self.max), (self.min_rate, self.max_rate)):
            if low is not None and high is not None and low > high:
                raise ValueError("the minimum is above the maximum; swap them")
        return self

    @property
    def expression(self) -> str | None:
        """Its `signal` or its `never`."""
        return self.signal or self.never

    @property
    def signals(self) -> tuple[Signal, ...]:
        """Those of its expression."""
        return _signals_of(self.expression) if self.expression else ()

    @property
    def reads_tf(self) -> bool:
        """Whether it needs a TF tree, which only `check` has."""
        return bool(self.tf) or any(signal.frames for signal in self.signals)

    def is_about(self, topic: str) -> bool:
        """Whether it is a rule for this topic."""
        return self.topic is not None and matches(self.topic, topic)


class Ignore(Options):
    """Findings that do not count: those with a code, those on some topics, or both."""

    code: Annotated[str, AfterValidator(_check_code)] | None = Field(
        None, description="The code of the findings to hide."
    )
    topic: Annotated[str, AfterValidator(_check_name_or_filter)] | None = Field(
        None, description="A filter for the topics whose findings are hidden."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Ignore:
        if self.code is None and self.topic is None:
            raise ValueError("this would ignore everything; give a code or a topic")
        return self

    def covers(self, found: Finding) -> bool:
        """Whether this finding is to be ignored."""
        on_topic = self.topic is None or bool(found.topic and matches(self.topic, found.topic))
        return on_topic and self.code in (None, found.code)


class Rules(Options):
    """What is expected of a recording."""

    expect: list[Expectation] = Field(
        [],
        max_length=10_000,
        description="Rules that a recording must keep. `thadam check --rules` judges a "
        "recording by them, and the node its own health.",
    )
    ignore: list[Ignore] = Field(
        [],
        max_length=10_000,
        description="Findings that do not count, in `thadam check` or the node's health.",
    )
    grace: Duration = Field(
        GRACE,
        description="Timing is not judged this near to the start or the end of a recording, up "
        "to a quarter of its length.",
    )

    def ignores(self, found: Finding) -> bool:
        """Whether this finding does not count."""
        return any(rule.covers(found) for rule in self.ignore)
