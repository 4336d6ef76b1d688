"""What `validate` can say about a pipeline before it runs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.conversion.sources import source_bags
from thadam_ros.messages.codecs import decoder_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import Checks, UnreadableError, suggest
from thadam_ros.tables.table_set import MAX_HELD_BYTES

log = logging.getLogger(__name__)

_BASE_BYTES = 160 * 2**20
"""The interpreter, the libraries, and the batches in hand."""


def memory_estimate(pipeline: Pipeline) -> int:
    """About how many bytes the pipeline takes while it runs."""
    held = sum(table.sink.config.row_group_bytes for table in pipeline.tables)
    state = sum(table.state_bytes for table in pipeline.tables)
    return _BASE_BYTES + 2 * min(held, MAX_HELD_BYTES) + state


def check_against_bag(path: Path, pipeline: Pipeline, checks: Checks) -> None:
    """Report each dataset that cannot read the types that its topics have in a bag."""
    for source, config, files in source_bags(pipeline, [path], BagConfig()):
        with Bag(files, config.reader) as bag:
            definitions = bag_definitions(bag, config, pipeline.base)
            channels = [channel for channel in bag.contents.counts if config.selects(channel.topic)]
        for problem in bag.problems:
            log.warning("%s", problem)
        tables = {table.id: table for table in pipeline.tables_of(source)}
        for i, dataset in enumerate(pipeline.options.datasets):
            if dataset.id in tables:
                _check_dataset(tables[dataset.id], channels, definitions, checks.at("datasets", i))


def _check_dataset(
    table: TablePlan, channels: Sequence[Channel], definitions: Definitions, checks: Checks
) -> None:
    dataset = table.dataset
    options = dataset.options
    pattern = options.match.topic
    matched = [channel for channel in channels if options.match.accepts(channel.topic)]
    if not matched:
        remedy = suggest(pattern, (channel.topic for channel in channels))
        log.warning("%s: no topic of the bag matches %s; %s", options.id, pattern, remedy)
    for channel in filter(table.takes, matched):
        try:
            decoder_for(channel, options.decode, definitions)
        except UnreadableError as error:
            checks.at("match").error(f"{channel.topic} cannot be read: {error}")
            continue
        if options.decode == "ros2":
            dataset.check_against(definitions.of(channel), checks)
