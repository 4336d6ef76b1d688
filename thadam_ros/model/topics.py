"""Topic filters: `+` stands for one level and a final `#` for the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

PARAMETERS_TOPIC = "/thadam/parameters"
"""What the node puts other nodes' parameters into its WAL as. Nobody publishes it."""
CLOCK_TOPIC = "/clock"


def check_filter(pattern: str) -> str:
    """Return `pattern` if it is a topic filter, or raise ValueError with the remedy."""
    levels = pattern.split("/")
    if not pattern:
        raise ValueError("a topic filter cannot be empty; write # for every topic")
    partial_wildcard = any(len(level) > 1 and set(level) & set("+#") for level in levels)
    if "#" in levels[:-1] or partial_wildcard:
        raise ValueError(
            f"{pattern!r} is not a topic filter; + must be a whole level, and # the whole last one"
        )
    if "*" in levels:
        raise ValueError(f"{pattern!r} is not a topic filter; write + or # instead of *")
    return pattern


TopicFilter = Annotated[str, AfterValidator(check_filter)]


def topic_levels(pattern: str, topic: str) -> list[str]:
    """The levels of `topic`, numbered as those of `pattern` are."""
    if not pattern.startswith("/"):
        topic = topic.removeprefix("/")
    return topic.split("/")


def matches(pattern: str, topic: str) -> bool:
    """Whether a filter accepts `topic`."""
    if pattern == topic:
        return True
    wanted = pattern.split("/")
    levels = topic_levels(pattern, topic)
    if wanted[-1] == "#":
        wanted.pop()
        levels = levels[: len(wanted)]
    return len(wanted) == len(levels) and all(
        want in ("+", level) for want, level in zip(wanted, levels, strict=True)
    )


def matches_any(patterns: Iterable[str], topic: str) -> bool:
    """Whether any of these filters accepts `topic`."""
    return any(matches(pattern, topic) for pattern in patterns)


def has_wildcard(pattern: str) -> bool:
    """Whether a filter has a `+` or `#` level."""
    return not {"+", "#"}.isdisjoint(pattern.split("/"))


def tf_topics(namespace: str | None) -> tuple[str, str]:
    """The static topic and the other, in a namespace."""
    prefix = f"/{namespace.strip('/')}" if namespace and namespace.strip("/") else ""
    return f"{prefix}/tf_static", f"{prefix}/tf"


def is_tf_topic(topic: str) -> bool:
    """Whether a topic is some namespace's `tf` or `tf_static`."""
    return topic.rpartition("/")[2] in ("tf", "tf_static")


def is_static_tf(topic: str) -> bool:
    """Whether a topic is some namespace's `tf_static`."""
    return topic.rpartition("/")[2] == "tf_static"


def may_join_root_tf(topic: str) -> bool:
    """Whether Foxglove's transforms on a topic belong with /tf, and not to some namespace."""
    return not is_tf_topic(topic) or "/" not in topic.removeprefix("/")
