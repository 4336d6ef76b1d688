"""The pipeline file as a whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

from pydantic import Discriminator, Field, Tag

from thadam_ros.checks.options import Rules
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

    name: str | None = None
    node_id: str | None = Field(None, min_length=1, description="The default is the host name.")
    data_dir: str | None = Field(None, description="The default is $ROS_HOME/thadam.")
    min_free_disk: Size = Field(2**30, description="Below this nothing more is written.")
    tags: Tags = Field({}, max_length=1000, description="Labels for what is recorded.")


class PipelineFile(Rules):
    """A thadam_ros pipeline."""

    version: Literal[1]
    pipeline: General = General()
    sources: list[Source] = Field(min_length=1)
    datasets: list[DatasetOptions] = []
    transforms: list[AnyStep] = []
    sinks: list[AnySink] = Field([SinkOptions(id="parquet")], min_length=1)
    wal: WalOptions = WalOptions()
    quarantine: QuarantineOptions = QuarantineOptions()
    triggers: list[TriggerOptions] = Field([], max_length=1000)
    incidents: IncidentOptions = IncidentOptions()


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
