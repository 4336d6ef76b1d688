"""Running a pipeline's triggers and tags over a bag whose tables have been made."""

from __future__ import annotations

from thadam_ros.bags.bag import Bag
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.topics import bag_selection
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.conversion.sources import ConvertOptions, SourceBag
from thadam_ros.incidents.bag_feed import BagFeed, Foreseen
from thadam_ros.incidents.bag_log import BagLog
from thadam_ros.incidents.conditions import conditions_of, joined_tags
from thadam_ros.incidents.time_range import TimeRange
from thadam_ros.model.errors import Problem
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import RecordingEntry


def watch_bag(
    pipeline: Pipeline,
    folder: DataFolder,
    source: SourceBag,
    recording: RecordingEntry,
    options: ConvertOptions,
) -> list[Problem]:
    """Add a recording's incidents and tags to the folder, and return what stood in the way."""
    config = source.config
    feed = BagFeed(pipeline, folder, recording, options.overwrite)
    if not (pipeline.options.triggers or pipeline.followed_tags):
        feed.label()
        return []
    foreseen = Foreseen()
    if any(conditions_of(pipeline)) or joined_tags(pipeline):
        assert options.foresee
        foreseen = options.foresee(pipeline, source)
    with Bag(source.files, config.reader) as bag:
        definitions = bag_definitions(bag, config, pipeline.base)
        own = BagLog(bag, definitions, bag_selection(pipeline, source.source, config))
        times = TimeRange(bag, config.start, config.end)
        return feed.run(own, times, foreseen, options.control.stop)
