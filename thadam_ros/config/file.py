"""The pipeline file as a whole."""

from __future__ import annotations

import logging
import operator
from collections.abc import Iterable
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import (
    Discriminator,
    Field,
    PlainSerializer,
    PlainValidator,
    Tag,
    ValidationInfo,
    create_model,
)
from pydantic_core import PydanticKnownError

from thadam_ros.config.expect import Rules
from thadam_ros.config.metrics import MetricsOptions
from thadam_ros.config.sources import Source
from thadam_ros.config.triggers import IncidentOptions, Tags, TriggerOptions
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.model.errors import nearest
from thadam_ros.model.options import Options, Size
from thadam_ros.store.options import QuarantineOptions, SinkOptions
from thadam_ros.transforms.base import StepOptions
from thadam_ros.transforms.kinds import BUILT_IN, MissingStepError, registered, step_of
from thadam_ros.upload.options import UploadSink
from thadam_ros.wal.options import WalOptions

log = logging.getLogger(__name__)


def _step_options(given: Any, info: ValidationInfo) -> StepOptions:
    """Each kind has a model of its own, and only those that a file names are loaded."""
    if not isinstance(given, dict):
        return StepOptions.model_validate(given)
    if "kind" not in given:
        raise PydanticKnownError("union_tag_not_found", {"discriminator": "kind"})
    return step_of(str(given["kind"])).options_type.model_validate(given, context=info.context)


AnyStep = Annotated[
    StepOptions, PlainValidator(_step_options), PlainSerializer(lambda step: step.plain())
]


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
        General.model_construct(), description="What the pipeline is called, and where it writes."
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
        [SinkOptions.model_construct(id="parquet")],
        min_length=1,
        description="Where the tables go. The default is one Parquet sink called `parquet`.",
    )
    wal: WalOptions = Field(
        WalOptions.model_construct(),
        description="The write-ahead log (WAL), which holds live messages until they are in "
        "Parquet files.",
    )
    quarantine: QuarantineOptions = Field(
        QuarantineOptions.model_construct(), description="The tables of rejected messages."
    )
    triggers: list[TriggerOptions] = Field(
        [],
        max_length=1000,
        description="Events around which the messages are kept as a bag, called an incident.",
    )
    incidents: IncidentOptions = Field(
        IncidentOptions.model_construct(), description="How much room incidents may take."
    )
    metrics: MetricsOptions | None = Field(
        None, description="Where the node serves metrics to Prometheus. By default it does not."
    )


def idle_steps(options: PipelineFile) -> list[str]:
    """A line on each dataset that steps name, and that has not been generated."""
    ids = {dataset.id for dataset in options.datasets}
    names = dict.fromkeys(step.dataset for step in options.transforms if step.dataset not in ids)
    return [
        f"a step names the dataset {name}, which has not been generated"
        + (f"; did you mean {near!r}?" if (near := nearest(name, ids)) else "")
        for name in names
    ]


def model_with(kinds: Iterable[str]) -> type[PipelineFile]:
    """The file's model with these kinds of step spelled out, for the schema and the reference."""
    models = []
    for kind in kinds:
        try:
            own = step_of(kind).options_type
        except MissingStepError as error:
            log.warning("%s", error)
            continue
        tag: Any = (Literal[kind], ...)
        models.append(create_model(own.__name__, __base__=own, __doc__=own.__doc__, kind=tag))
    step: Any = Annotated[reduce(operator.or_, models), Field(discriminator="kind")]
    transforms = (list[step], PipelineFile.model_fields["transforms"])
    return create_model(
        "PipelineFile", __base__=PipelineFile, __doc__=PipelineFile.__doc__, transforms=transforms
    )


def json_schema() -> dict[str, Any]:
    """The JSON Schema of the pipeline file, for editors. It has the installed packages' steps."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    model = model_with([*BUILT_IN, *registered()])
    return {**dialect, **_without_defaults(model.model_json_schema())}


def _without_defaults(node: Any) -> Any:
    """A schema with no defaults, which are in nanoseconds and bytes and no use in an editor."""
    if isinstance(node, dict):
        return {key: _without_defaults(value) for key, value in node.items() if key != "default"}
    if isinstance(node, list):
        return [_without_defaults(value) for value in node]
    return node
