"""The dataset that keeps other nodes' parameters, which a pipeline gets by naming those nodes."""

from __future__ import annotations

from thadam_ros.config.file import PipelineFile
from thadam_ros.config.sources import LiveSource
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.model.columns import FIRST_FIELD_ID
from thadam_ros.model.topics import PARAMETERS_TOPIC

_COLUMNS = {"node": "str", "name": "str", "type": "str", "value": "str", "number": "f64"}


def with_parameters_dataset(options: PipelineFile) -> PipelineFile:
    """`options` with that dataset, if they need it and declare none of their own."""
    sources = [own for own in options.sources if isinstance(own, LiveSource)]
    is_declared = any(own.match.topic == PARAMETERS_TOPIC for own in options.datasets)
    if is_declared or not (sources and sources[0].config.parameters):
        return options
    fields = [
        {"id": id, "name": name, "type": kind}
        for id, (name, kind) in enumerate(_COLUMNS.items(), FIRST_FIELD_ID)
    ]
    match = {"source": sources[0].id, "topic": PARAMETERS_TOPIC}
    is_taken = any(own.id.lower() == "parameters" for own in options.datasets)
    id = "node_parameters" if is_taken else "parameters"
    dataset = {"id": id, "match": match, "decode": "json", "fields": fields}
    datasets = [*options.datasets, DatasetOptions.model_validate(dataset)]
    return options.model_copy(update={"datasets": datasets})
