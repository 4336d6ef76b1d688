"""What `validate` can say about a pipeline before it runs."""

from __future__ import annotations

import logging
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.engine.offline.bag_runs import bag_sources
from thadam_ros.engine.offline.jobs import bag_definitions
from thadam_ros.engine.tables.writer import MAX_HELD_BYTES
from thadam_ros.messages.codecs import decoder_for
from thadam_ros.model.errors import Checks, UnreadableError, suggest
from thadam_ros.model.topics import matches

log = logging.getLogger(__name__)

_BASE_BYTES = 160 * 2**20
"""The interpreter, the libraries, and the batches in hand."""


def memory_estimate(pipeline: Pipeline) -> int:
    held = sum(table.sink.config.row_group_bytes for table in pipeline.tables)
    return _BASE_BYTES + 2 * min(held, MAX_HELD_BYTES) + sum(t.state_bytes for t in pipeline.tables)


def check_against_bag(path: Path, pipeline: Pipeline, checks: Checks) -> None:
    """Report each dataset that cannot read the types that its topics have in a bag."""
    for source, config, files in bag_sources(pipeline, [path], {}):
        with Bag(files, config.reader) as bag:
            definitions = bag_definitions(bag, config, pipeline.base)
            channels = [channel for channel in bag.survey.counts if config.selects(channel.topic)]
        for problem in bag.problems:
            log.warning("%s", problem)
        for i, dataset in enumerate(pipeline.datasets):
            options, place = dataset.options, checks.at("datasets", i)
            if options.match.source != source:
                continue
            matched = [
                channel for channel in channels if matches(options.match.topic, channel.topic)
            ]
            if not matched:
                remedy = suggest(options.match.topic, (channel.topic for channel in channels))
                log.warning(
                    "%s: no topic of the bag matches %s; %s",
                    options.id,
                    options.match.topic,
                    remedy,
                )
            for channel in matched:
                try:
                    decoder_for(channel, options.decode, definitions)
                except UnreadableError as error:
                    place.at("match").error(f"{channel.topic} cannot be read: {error}")
                    continue
                if options.decode == "ros2":
                    dataset.check_against(definitions.of(channel), place)
