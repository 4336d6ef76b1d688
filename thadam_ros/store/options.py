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


def seconds_or_duration(value: object) -> int:
    """The nanoseconds in a duration, or in a bare number of seconds."""
    return parse_duration(f"{value:f}s" if type(value) in (int, float) else value)


class QuarantineOptions(Options):
    """How much room the rejected messages may take."""

    max_disk: Size = Field(
        256 * MIB, description="Past this, rejected messages are counted and not stored."
    )


class Rotation(Options):
    """When a file is finished and the next one begun."""

    max_bytes: PositiveSize = Field(
        128 * MIB, description="A file is finished after the row group that takes it to this size."
    )
    max_rows: Count | None = Field(
        None, description="A file is finished at exactly this many rows."
    )
    max_age: Annotated[
        int,
        Field(gt=0),
        BeforeValidator(seconds_or_duration),
        PlainSerializer(lambda nanoseconds: f"{nanoseconds}ns"),
        AMOUNT_SCHEMA,
    ] = Field(
        300 * SECOND,
        description="In live capture, a file is finished this long after it was begun. A bare "
        "number is seconds.",
    )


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

    datasets: list[str] | None = Field(
        None,
        description="The ids of the datasets that go into this sink. The default is all of them.",
    )
    compression: Literal["zstd", "snappy", "lz4", "none", "auto"] = Field(
        "auto",
        description="`auto` is zstd, except on event IDs and on float columns where it saves "
        "under a tenth.",
    )
    row_group_bytes: PositiveSize = Field(
        8 * MIB,
        description="How many bytes of rows, before encoding, are gathered and then written at "
        "once.",
    )
    rotation: Rotation = Field(
        Rotation.model_construct(), description="When a file is finished and the next one begun."
    )
    max_disk: PositiveSize | None = Field(
        None,
        description="The most room that this sink's files may take. There is no limit by default.",
    )
    on_full: OnFull = Field(
        "block",
        description="Whether the sink waits for room or deletes its oldest files, at its "
        "`max_disk` and, in live capture, at `min_free_disk`.",
    )
    keep_for: PositiveDuration | None = Field(
        None,
        description="In live capture, delete files and rejects this long after they were "
        "written, whatever their rows' times. A file that waits for upload is kept.",
    )
    compact_after: Duration | None = Field(
        None,
        description="In live capture, merge a day's files into files of up to "
        "`rotation.max_bytes`, once nothing has been written to that day for this long.",
    )
    timestamp_unit: Literal["nanos", "micros"] = Field(
        "nanos", description="The precision of times. `micros` rounds down."
    )
    unsigned: Literal["native", "signed"] = Field(
        "native", description="`signed` widens unsigned types, and stores `u64` as `decimal(20,0)`."
    )
    column_names: Literal["dotted", "underscore"] = Field(
        "dotted", description="`underscore` writes `pose.x` as `pose_x`."
    )
    portable: Switch = Field(
        False,
        exclude=True,
        description="Sets `micros`, `signed` and `underscore`, which Spark, Athena and Iceberg "
        "need.",
    )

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
    """A folder of tables in the data folder. This is the default kind.

    - Only the files that it wrote count towards `max_disk`. A full sink first deletes files that
      have been uploaded. With `block`, no other file is deleted for room.
    - With `drop_oldest`, files are deleted once the commit that needs the room has succeeded. A
      tenth of `max_disk` is set aside and divided among the tables. Each keeps its newest file, and
      as many before that as fit in its part, so a small topic such as `/tf_static` survives.
    - At `min_free_disk`, `drop_oldest` deletes as much as the node writes, and commits early enough
      that the WAL takes about an eighth of its room. The oldest incidents go too, once they take
      half of that room or the tables have no more to give. If another program fills the disk, the
      node keeps the size that it had.
    - `keep_for` goes by a clock that does not leap, and time with the power off counts if the wall
      clock says that it was a week or less. Tags never expire. Nor do the files with the last
      messages of a latched topic other than `/rosout`, or the newest file of such a topic's table.
    """

    id: Id = Field(
        description="The name of the sink's folder. `quarantine`, `snapshots`, `state` and "
        "`wal` are taken, and so is `incidents` in a pipeline that has triggers."
    )
    kind: Literal["parquet"] = "parquet"
    config: ParquetOptions = ParquetOptions.model_construct()
