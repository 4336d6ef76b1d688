"""`auto_datasets` while capturing: a dataset for each topic, once its first messages are in."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from thadam_ros.engine.live.reconfigure import LivePipeline
from thadam_ros.engine.live.recording import LiveRecording
from thadam_ros.engine.watch.selection import live_selection
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.errors import ThadamError


class NewTopics:
    """Samples each ROS channel when it first appears, and adds its dataset to the live pipeline."""

    def __init__(
        self, live: LivePipeline, automatic: AutoDatasets | None, recording: LiveRecording
    ) -> None:
        self.left_out: Mapping[str, str] = {}
        """A line on each topic that is received and has no table. It is replaced whole."""
        self._recording = recording
        self._live = live
        self._automatic = automatic
        self._definitions = Definitions()
        self._sampled: set[Channel] = set()

    def restart(self, automatic: AutoDatasets | None) -> None:
        """Look at every channel afresh, since the pipeline has been read again."""
        self._automatic = automatic
        self._sampled.clear()
        self.left_out = {}

    def add_datasets(self, batch: MessageBatch, cursor: int) -> None:
        """Give the new channels of `batch` their tables, which start at `cursor`, before it."""
        if not (self._automatic and self._live.pipeline.is_automatic):
            return
        samples = self._sample_new_channels(batch)
        if not samples:
            return
        try:
            pipeline, problems = self._automatic.extended(self._live.pipeline, samples)
            if pipeline is not self._live.pipeline:
                self._live.adopt(pipeline, cursor)
        except ThadamError as error:
            problems = [f"{sample.channel.topic} gets no dataset: {error}" for sample in samples]
        with suppress(OSError):  # The next commit tries again.
            self.save()
        for problem in problems:
            self._live.warn(problem)
            self._recording.add_problem(problem)
        tables = self._live.pipeline.tables
        for channel in (sample.channel for sample in samples if problems):
            if not any(table.takes(channel) for table in tables):
                line = f"{channel.topic} is received, but has no table; the log says why"
                self.left_out = {**self.left_out, channel.topic: line}

    def save(self) -> None:
        """Write the generated datasets to their file, unless it has them all."""
        if self._automatic:
            self._automatic.save()

    def _sample_new_channels(self, batch: MessageBatch) -> list[TopicSample]:
        samples = []
        selection = None
        for index in batch.counts():
            channel = batch.channels[index]
            if channel not in self._sampled and not channel.origin:
                self._sampled.add(channel)
                selection = selection or live_selection(self._live.pipeline)
                if selection.is_only_followed(channel):
                    continue
                sample = TopicSample.of(channel, self._definitions)
                sample.observe(batch.keep(batch.channel == index), self._definitions)
                samples.append(sample)
        return samples
