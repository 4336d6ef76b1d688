"""The base class and the value types of all that a pipeline file or a caller can say."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from thadam_ros.model.columns import DERIVED_IDS, FieldType
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import LATEST, NANOSECONDS, SECOND, TimeFormat

_DURATIONS = NANOSECONDS | {"m": 60 * SECOND, "h": 3600 * SECOND, "d": 86400 * SECOND}
_SIZES = {
    "": 1,
    "B": 1,
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", 1)},
    "kB": 1000,
}
_COUNTS = {"": 1, "k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6}
_MAX_AMOUNT = 2**61
MIB = 2**20

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Sequence[AnyPath]
Filters = str | Sequence[str] | None
Moment = int | str
"""Nanoseconds since 1970, or as text such as `5000ns`, an offset from a recording's start."""
MomentLike = int | float | str | datetime | timedelta
DurationLike = int | float | str | timedelta


class Options(BaseModel):
    """A mapping in the pipeline file. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _note_keys(cls, data: Any, info: ValidationInfo) -> Any:
        """Tell a caller that passes a context which keys each mapping may have."""
        if info.context is not None:
            keys = [field.alias or name for name, field in cls.model_fields.items()]
            info.context[id(data)] = keys
        return data

    def plain(self) -> dict[str, Any]:
        """These options as data that reads back equal.

        Defaults are left out, so that a new option does not change any stored hash.
        """
        return self.model_dump(by_alias=True, exclude_defaults=True)


Model = TypeVar("Model", bound=Options)


def listed(given: Any) -> list[Any]:
    """An argument that may be one text or path, or several, as a list."""
    return [given] if isinstance(given, (str, os.PathLike)) else list(given)


def is_url(place: object) -> bool:
    """Whether a source is named by a URL, and not by a path."""
    return isinstance(place, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9]+://", place))


def checked(model: type[Model], keys: Mapping[str, Any]) -> Model:
    """Options from a command line or a call, where None means not given. Raises UsageError."""
    try:
        return model.model_validate(
            {key: value for key, value in keys.items() if value is not None}
        )
    except ValidationError as failure:
        lines = []
        for error in failure.errors():
            cause = error.get("ctx", {}).get("error", error["msg"])
            lines.append(": ".join(map(str, (*error["loc"][:1], cause))))
        raise UsageError("\n".join(lines)) from None


def digest(*settings: object) -> str:
    """A hash of JSON-like settings, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _quantity(units: Mapping[str, int], what: str) -> Callable[[object], int]:
    """A parser of a number followed by one of `units`. `what` ends its error message."""

    def parse(value: object) -> int:
        match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) ?([A-Za-z]*)", str(value).strip())
        if not match or match[2] not in units:
            shown = "an empty value" if value is None else repr(value)
            raise ValueError(f"{shown} is not {what}")
        amount = Decimal(match[1]) * units[match[2]]
        if amount > _MAX_AMOUNT:
            raise ValueError(f"{value!r} is too large; use a smaller amount")
        if units is _COUNTS and amount != int(amount):
            raise ValueError(f"{value!r} is not a whole number; round it")
        return int(amount)

    return parse


parse_duration = _quantity(_DURATIONS, "a duration; write a number and a unit, like 100ms or 1.5h")
parse_size = _quantity(_SIZES, "a size; write bytes, or a number and a unit, like 64MiB or 2GB")
parse_count = _quantity(_COUNTS, "a count; write one like 5000 or 500k")


def parse_signed_duration(value: object) -> int:
    """`parse_duration`, for one that may have a sign."""
    text = str(value).strip()
    return -parse_duration(text[1:]) if text.startswith("-") else parse_duration(text.lstrip("+"))


def parse_limit(value: object) -> int:
    """`parse_duration`, for a limit that the word `none` lifts."""
    return LATEST if _is_lifted(value) else parse_duration(value)


def _is_lifted(limit: object) -> bool:
    return isinstance(limit, str) and limit.strip().lower() == "none"


def or_text(model: type[Options], key: str) -> BeforeValidator:
    """Lets plain text stand for a mapping that has that text under `key`."""
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else value,
        json_schema_input_type=model | str,
    )


def format_size(size: float) -> str:
    """A number of bytes for people to read, such as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _name_matching(pattern: str, rule: str) -> AfterValidator:
    def check(name: str) -> str:
        if not re.fullmatch(pattern, name):
            raise ValueError(f"{name!r} is not a valid name; use {rule}")
        return name

    return AfterValidator(check)


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or value != value:
        raise ValueError(f"{value!r} is not a number; write one like -40 or 1.5e-3")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _field_type(value: object) -> FieldType:
    return value if isinstance(value, FieldType) else FieldType.parse(str(value))


TEXT_SCHEMA = WithJsonSchema({"type": "string"})
AMOUNT_SCHEMA = WithJsonSchema({"type": ["string", "number"]})
AS_NANOSECONDS = PlainSerializer(lambda nanoseconds: f"{nanoseconds}ns")

Duration = Annotated[int, BeforeValidator(parse_duration), AS_NANOSECONDS, TEXT_SCHEMA]
"""Nanoseconds."""
PositiveDuration = Annotated[
    int, Field(gt=0), BeforeValidator(parse_duration), AS_NANOSECONDS, TEXT_SCHEMA
]
Size = Annotated[int, BeforeValidator(parse_size), AMOUNT_SCHEMA]
PositiveSize = Annotated[int, Field(gt=0), BeforeValidator(parse_size), AMOUNT_SCHEMA]
Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count), AMOUNT_SCHEMA]
Number = Annotated[
    float, PlainValidator(_number), PlainSerializer(_number), WithJsonSchema({"type": "number"})
]
"""Whole numbers stay exact."""
Switch = Annotated[bool, Field(strict=True)]
OnFull = Literal["block", "drop_oldest"]
Type = Annotated[FieldType, PlainValidator(_field_type), PlainSerializer(str), TEXT_SCHEMA]
FieldId = Annotated[int, Field(strict=True, ge=1000, lt=DERIVED_IDS.start)]

Id = Annotated[
    str,
    _name_matching(
        r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}", "up to 128 letters, digits, _ or -, not _ or - first"
    ),
]
LevelName = Annotated[
    str, _name_matching(r"[A-Za-z][A-Za-z0-9_]*", "a letter, then letters, digits or _")
]
ColumnName = Annotated[
    str,
    _name_matching(
        r"[A-Za-z][A-Za-z0-9_]*(\.[A-Za-z][A-Za-z0-9_]*)*",
        "dot-separated parts, each a letter and then letters, digits or _",
    ),
]


def duration_of(value: DurationLike) -> int:
    """The nanoseconds in text with a unit, a number of seconds or a timedelta. Or ValueError."""
    if isinstance(value, timedelta):
        return parse_duration(f"{value // timedelta(microseconds=1)}us")
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return parse_duration(f"{Decimal(str(value)):f}s")
    return parse_duration(value)


def optional_duration(what: str, value: DurationLike | None) -> int | None:
    """The nanoseconds of an option, if it was given. Raises UsageError."""
    try:
        return None if value is None else duration_of(value)
    except ValueError as error:
        raise UsageError(f"{what}: {error}") from None


def optional_limit(what: str, value: DurationLike | None) -> int | None:
    """`optional_duration` for a limit, which the word `none` lifts."""
    return LATEST if _is_lifted(value) else optional_duration(what, value)


def parse_moment(value: object) -> Moment:
    """Raises ValueError with the remedy. A whole number is nanoseconds, and a fraction seconds."""
    if isinstance(value, timedelta):
        return f"{duration_of(value)}ns"
    text = value.isoformat() if isinstance(value, datetime) else str(value).strip()
    if re.fullmatch(r"[0-9.]+ ?[a-z]+", text):
        return f"{parse_duration(text)}ns"
    is_seconds = re.fullmatch(r"[0-9]+\.[0-9]*", text)
    is_other_fraction = not is_seconds and "." in text and ":" not in text
    time = None if is_other_fraction else TimeFormat("s" if is_seconds else None).parse(text)
    if time is None:
        raise ValueError(
            f"{value!r} is not a time; write an offset like 10s, whole nanoseconds, "
            "or one like 2026-01-31T12:00:00Z"
        )
    return time


def are_reversed(start: Moment | None, end: Moment | None) -> bool:
    """Whether a start is after an end, whatever the recording."""
    if isinstance(start, str) and isinstance(end, str):
        return parse_duration(start) > parse_duration(end)
    return isinstance(start, int) and isinstance(end, int) and start > end
