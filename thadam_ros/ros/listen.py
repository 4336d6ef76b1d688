"""Listening to the live topics for a moment, for `thadam init --live`."""

from __future__ import annotations

import time
from pathlib import Path

from thadam_ros.config.sources import BagConfig, LiveConfig
from thadam_ros.engine.watch.selection import TopicSelection
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.topic_counts import TopicCounts
from thadam_ros.ros.graph import Graph
from thadam_ros.ros.main import ros_node

LISTEN_SECONDS = 4.0


def sample_live(choice: BagConfig, with_bulky: bool) -> tuple[list[TopicSample], bool]:
    """A sample of each topic that has a publisher, and whether any had to be left out."""
    selection = {"topics": choice.topics, "exclude": choice.exclude, "auto_datasets": True}
    wanted = TopicSelection(LiveConfig.model_validate(selection | {"with_blobs": with_bulky}))
    folders = [Path(folder) for folder in choice.msg_dirs]
    definitions = Definitions()
    samples: dict[str, TopicSample] = {}
    with ros_node("thadam_init") as node:
        graph = Graph(node, wanted, folders, TopicCounts({}))
        deadline = time.monotonic() + LISTEN_SECONDS
        while time.monotonic() < deadline:
            graph.poll()
            time.sleep(0.1)
            for topic, capture in graph.captures.items():
                channel = capture.channel
                sample = samples.setdefault(topic, TopicSample.of(channel, definitions))
                messages = capture.drain()
                if messages and not sample.is_complete:
                    zeros = [0] * len(messages)
                    batch = MessageBatch.of(
                        [channel], zeros, messages.payload, messages.log_time, zeros
                    )
                    sample.observe(batch, definitions)
    return list(samples.values()), bool(graph.warn.given)
