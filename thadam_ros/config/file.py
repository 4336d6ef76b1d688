"""The pipeline file as a whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

from pydantic import Discriminator, Field, Tag

from thadam_ros.config.expect import Rules
from thadam_ros.config.sources import Source
from thadam_ros.config.triggers import IncidentOptions, Tags, TriggerOptions
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.model.options import Options, Size
from thadam_ros.store.options import QuarantineOptions, SinkOptions
from thadam_ros.transforms import STEPS
from thadam_ros.transforms.base import StepOptions
from thadam_ros.upload.options import UploadSink
from thadam_ros.wal.options import WalOptions

if TYPE_CHECKING:
    AnyStep = StepOptions
else:
    AnyStep = Annotated[Union[tuple(STEPS)], Field(discriminator="kind")]  # noqa: UP007


def _kind_of_sink(sink: Any) -> Any:
    return (
        sink.get("kind", "parquet") if isinstance(sink, dict) else getattr(sink, "kind", "parquet")
    )


AnySink = Annotated[
    Annotated[SinkOptions, Tag("parquet")] | Annotated[UploadSink, Tag("object_store")],
    Discriminator(_kind_of_sink),
]


class General(Options):
    """Settings for the whole pipeline: what it is called, and where it writes."""

    name: str | None = Field(None, description="A label for people. It has no effect.")
    node_id: str | None = Field(
        None,
        min_length=1,
        description="The robot's name, which begins each live file's name. The default is the "
        "host name.",
    )
    data_dir: str | None = Field(
        None,
        description="The data folder. The default is `$ROS_HOME/thadam`, which is usually "
        "`~/.ros/thadam`.",
    )
    min_free_disk: Size = Field(
        2**30,
        description="While the disk has less room than this, nothing more is written, unless a "
        "sink with `on_full: drop_oldest` deletes as much.",
    )
    tags: Tags = Field(
        {},
        max_length=1000,
        description="Labels for what is recorded. Each is a fixed value, which is set at every "
        "start, or follows a signal.",
    )


class PipelineFile(Rules):
    """A thadam_ros pipeline."""

    version: Literal[1] = Field(description="The version of this file's format.")
    pipeline: General = Field(
        General(), description="What the pipeline is called, and where it writes."
    )
    sources: list[Source] = Field(
        min_length=1,
        description="Where messages come from: one `ros2_live` source at most, and any number "
        "of the other kinds. Bags are read first.",
    )
    datasets: list[DatasetOptions] = Field(
        [],
        description="The tables to make. A pipeline needs at least one unless `auto_datasets` "
        "is on.",
    )
    transforms: list[AnyStep] = Field(
        [],
        description="Steps that check, filter or change the rows of a dataset, in the order "
        "listed.",
    )
    sinks: list[AnySink] = Field(
        [SinkOptions(id="parquet")],
        min_length=1,
        description="Where the tables go. The default is one Parquet sink called `parquet`.",
    )
    wal: WalOptions = Field(
        WalOptions(),
        description="The write-ahead log (WAL), which holds live messages until they are in "
        "Parquet files.",
    )
    quarantine: QuarantineOptions = Field(
        QuarantineOptions(), description="The tables of rejected messages."
    )
    triggers: list[TriggerOptions] = Field(
        [],
        max_length=1000,
        description="Events around which the messages are kept as a bag, called an incident.",
    )
    incidents: IncidentOptions = Field(
        IncidentOptions(), description="How much room incidents may take."
    )


def json_schema() -> dict[str, Any]:
    """The JSON Schema of the pipeline file, for editors."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {**dialect, **_without_defaults(PipelineFile.model_json_schema())}


def _without_defaults(node: Any) -> Any:
    """A schema with no defaults, which are in nanoseconds and bytes and no use in an editor."""
    if isinstance(node, dict):
        return {key: _without_defaults(value) for key, value in node.items() if key != "default"}
    if isinstance(node, list):
        return [_without_defaults(value) for value in node]
    return node
