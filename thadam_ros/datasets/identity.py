"""Identity levels: the columns, made from the topic, that say which asset a row is from."""

from __future__ import annotations

import re

from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.errors import Checks, suggest
from thadam_ros.model.topics import topic_levels

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_TOPIC_LEVEL = re.compile(r"topic\.([0-9]{1,4})")


class Identity:
    """A dataset's identity columns, and the templates that give their values."""

    def __init__(self, options: DatasetOptions, checks: Checks) -> None:
        self._filter = options.match.topic
        self._templates = {name: level.template for name, level in options.identity.items()}
        self.columns = tuple(
            Column(level.id, name, FieldType("str"), role="identity")
            for name, level in options.identity.items()
        )
        for name, template in self._templates.items():
            self._check(template, checks.at(name, "template"))

    def value(self, level: str, topic: str, recording: str, node_id: str) -> str:
        """One identity level's value for a topic.

        A topic level that a `#` filter's topic does not reach is empty.
        """
        levels = topic_levels(self._filter, topic)

        def fill(match: re.Match[str]) -> str:
            if number := _TOPIC_LEVEL.fullmatch(match[1]):
                index = int(number[1])
                return levels[index] if index < len(levels) else ""
            return recording if match[1] == "recording" else node_id

        return _PLACEHOLDER.sub(fill, self._templates[level])

    def _check(self, template: str, checks: Checks) -> None:
        levels = self._filter.split("/")
        if set(_PLACEHOLDER.sub("", template)) & set("{}"):
            checks.error("a brace in the template has no partner; write one like '{topic.1}'")
        for name in _PLACEHOLDER.findall(template):
            number = _TOPIC_LEVEL.fullmatch(name)
            if number is None:
                if name not in ("recording", "node_id"):
                    choices = ("topic.1", "recording", "node_id")
                    checks.error(f"there is no placeholder {{{name}}}; {suggest(name, choices)}")
            elif int(number[1]) == 0 and not levels[0]:
                checks.error(
                    f"{{topic.0}} is the empty text before the first / of {self._filter}; "
                    "the first name is {topic.1}"
                )
            elif int(number[1]) >= len(levels) and levels[-1] != "#":
                checks.error(
                    f"{self._filter} has no level {number[1]}; "
                    f"its last is {{topic.{len(levels) - 1}}}"
                )
