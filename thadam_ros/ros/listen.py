"""Listening to the live topics for a moment, for `thadam init --live`."""

from __future__ import annotations

import time
from pathlib import Path

from thadam_ros.config.sources import BagConfig, LiveConfig
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import MessageBatch
from thadam_ros.ros.graph import Graph
from thadam_ros.ros.main import ros_node

LISTEN_SECONDS = 4.0


def sample_live(choice: BagConfig, with_bulky: bool) -> tuple[list[TopicSample], bool]:
    """A sample of each topic that has a publisher, and whether any had to be left out."""
    selection = {"topics": choice.topics, "exclude": choice.exclude, "auto_datasets": True}
    definitions, samples = Definitions(), dict[str, TopicSample]()
    with ros_node("thadam_init") as node:
        folders = [Path(folder) for folder in choice.msg_dirs]
        graph = Graph(node, LiveConfig.model_validate(selection), (), folders, {}, with_bulky)
        deadline = time.monotonic() + LISTEN_SECONDS
        while time.monotonic() < deadline:
            graph.poll()
            time.sleep(0.1)
            for topic, capture in graph.captures.items():
                channel, entries = capture.stream.channel, capture.drain()
                sample = samples.setdefault(topic, TopicSample.of(channel, definitions))
                if entries and not sample.is_complete:
                    times, zeros = [entry[0] for entry in entries], [0] * len(entries)
                    payloads = [entry[3] for entry in entries]
                    sample.observe(
                        MessageBatch.of([channel], zeros, payloads, times, zeros), definitions
                    )
    return list(samples.values()), bool(graph.warn.given)
