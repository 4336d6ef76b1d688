"""The `quarantine` and `sinks` sections of the pipeline file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from thadam_ros.model.options import (
    AMOUNT_SCHEMA,
    MIB,
    Count,
    Duration,
    Id,
    OnFull,
    Options,
    PositiveDuration,
    PositiveSize,
    Size,
    Switch,
    parse_duration,
)
from thadam_ros.model.times import SECOND

_PORTABLE = {"timestamp_unit": "micros", "unsigned": "signed", "column_names": "underscore"}


def _seconds_or_duration(value: object) -> int:
    return parse_duration(f"{value:f}s" if type(value) in (int, float) else value)


class QuarantineOptions(Options):
    """How much room the rejected messages may take."""

    max_disk: Size = 256 * MIB


class Rotation(Options):
    """When a file is finished and the next one begun."""

    max_bytes: PositiveSize = 128 * MIB
    max_rows: Count | None = None
    max_age: Annotated[
        int,
        Field(gt=0),
        BeforeValidator(_seconds_or_duration),
        PlainSerializer(lambda nanoseconds: f"{nanoseconds}ns"),
        AMOUNT_SCHEMA,
    ] = 300 * SECOND


@dataclass(frozen=True)
class Dialect:
    """The choices that change a file's schema."""

    micros: bool = False
    signed: bool = False
    underscore: bool = False

    @property
    def is_portable(self) -> bool:
        """Whether every engine reads such files."""
        return self.micros and self.signed and self.underscore


class ParquetOptions(Options):
    """Which datasets a Parquet sink takes, and how it writes them."""

    datasets: list[str] | None = Field(None, description="The default is all of them.")
    compression: Literal["zstd", "snappy", "lz4", "none", "auto"] = "auto"
    row_group_bytes: PositiveSize = 8 * MIB
    rotation: Rotation = Rotation()
    max_disk: PositiveSize | None = None
    on_full: OnFull = "block"
    keep_for: PositiveDuration | None = Field(
        None, description="Live only. Delete files this long after they were written."
    )
    compact_after: Duration | None = Field(
        None, description="Live only. Merge a day's files once it has had no new one for this long."
    )
    timestamp_unit: Literal["nanos", "micros"] = "nanos"
    unsigned: Literal["native", "signed"] = "native"
    column_names: Literal["dotted", "underscore"] = "dotted"
    portable: Switch = Field(False, exclude=True, description="micros, signed and underscore.")

    @model_validator(mode="before")
    @classmethod
    def _spell_out_portable(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("portable") is not True:
            return data
        if clashes := [key for key, value in _PORTABLE.items() if data.get(key, value) != value]:
            raise ValueError(
                f"portable sets {clashes[0]}: {_PORTABLE[clashes[0]]}; remove one of them"
            )
        for key, value in _PORTABLE.items():
            data.setdefault(key, value)
        return data

    @property
    def dialect(self) -> Dialect:
        return Dialect(*(getattr(self, key) == value for key, value in _PORTABLE.items()))


class SinkOptions(Options):
    """A folder of tables in the data folder."""

    id: Id
    kind: Literal["parquet"] = "parquet"
    config: ParquetOptions = ParquetOptions()
