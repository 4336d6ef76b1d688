"""The `sources` section of the pipeline file."""

from __future__ import annotations

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from thadam_ros.messages.libraries import DISTROS
from thadam_ros.model.errors import suggest
from thadam_ros.model.options import (
    AMOUNT_SCHEMA,
    Id,
    Moment,
    Options,
    Switch,
    or_text,
    parse_moment,
)
from thadam_ros.model.topics import PARAMETERS_TOPIC, TopicFilter, matches_any

MQTT_PORTS = {"mqtt": 1883, "tcp": 1883, "mqtts": 8883, "ssl": 8883}


def check_distro(name: str) -> str:
    """A ROS distro's name in lower case. Raises ValueError if there is no such distro."""
    if name.lower() not in (*DISTROS, "rolling"):
        raise ValueError(f"there is no distro {name!r}; {suggest(name, DISTROS)}")
    return name.lower()


def _check_url(secret: SecretStr) -> SecretStr:
    try:
        url = urlsplit(secret.get_secret_value())
        if url.scheme in MQTT_PORTS and url.hostname and url.port != 0:
            return secret
    except ValueError:
        pass
    raise ValueError("this is not a broker's URL; write mqtt://host:1883 or mqtts://host:8883")


Instant = Annotated[Moment, BeforeValidator(parse_moment), AMOUNT_SCHEMA]


class Qos(Options):
    """The quality of service to subscribe with. What is left out follows the publishers."""

    reliability: Literal["reliable", "best_effort"] | None = Field(
        None, description="The reliability to ask for."
    )
    durability: Literal["volatile", "transient_local"] | None = Field(
        None, description="The durability to ask for."
    )
    depth: int | None = Field(
        None,
        strict=True,
        ge=1,
        le=4999,
        description="How many messages may wait to be taken, from 1 to 4,999. By default it "
        "follows their size.",
    )


class LiveTopic(Options):
    """A topic to capture, or a filter that matches several."""

    name: TopicFilter = Field(description="A topic, or a topic filter.")
    type: str | None = Field(
        None, description="Which message type to take if the topic has several."
    )
    qos: Qos = Field(
        Qos.model_construct(),
        description="The quality of service to subscribe with. What is left out follows the "
        "publishers.",
    )


_LONGEST_NODE_NAME = 200


def _node_name(text: str) -> str:
    name = "/" + text.strip().removeprefix("/")
    if not re.fullmatch(r"(/[A-Za-z_][A-Za-z0-9_]*)+", name) or len(name) > _LONGEST_NODE_NAME:
        raise ValueError(f"{text!r} is not a node's name; write one as `ros2 node list` shows it")
    return name


class LiveConfig(Options):
    """Which live topics to capture, and where to find message definitions."""

    topics: list[Annotated[LiveTopic, or_text(LiveTopic, "name")]] | None = Field(
        None,
        description="The topics to capture. Plain text stands for `name`. The default is what "
        "the datasets match.",
    )
    exclude: list[TopicFilter] = Field([], description="Filters for topics to leave out.")
    msg_dirs: list[str] = Field(
        [],
        description="Folders of message definitions, which are searched before the sourced "
        "workspace.",
    )
    auto_datasets: Switch = Field(
        False, description="Generate a dataset for each topic that has none."
    )
    with_blobs: Switch = Field(
        False,
        description="Also capture images, point clouds and the like, and keep their bytes in "
        "generated datasets.",
    )
    parameters: list[Annotated[str, AfterValidator(_node_name)]] = Field(
        [],
        max_length=200,
        description="Nodes whose parameters are kept in the table `parameters`, at the start and "
        "at each change. Parameters can hold secrets, so there are none by default.",
    )

    def selects(self, topic: str) -> bool:
        """Whether `topics` and `exclude` let this topic in."""
        if topic == PARAMETERS_TOPIC:
            return True
        listed = self.topics is None or matches_any((t.name for t in self.topics), topic)
        return listed and not matches_any(self.exclude, topic)


class BagConfig(Options):
    """Which bags to read, and which of their topics and times."""

    paths: list[str] = Field(
        [], description="Bag files, bag folders, or folders to search for bags."
    )
    topics: list[TopicFilter] | None = Field(
        None, description="Filters for the topics to read. The default is all of them."
    )
    exclude: list[TopicFilter] = Field([], description="Filters for topics to leave out.")
    start: Instant | None = Field(
        None, description="The first log time to read, or an offset such as `10s`."
    )
    end: Instant | None = Field(
        None, description="The last log time to read, or an offset such as `2m`."
    )
    msg_dirs: list[str] = Field(
        [], description="Folders with the message definitions that the bags lack."
    )
    distro: Annotated[str, AfterValidator(check_distro)] | None = Field(
        None, description="The ROS distro that recorded bags with no definitions, such as `humble`."
    )
    reader: Literal["auto", "native", "rosbag2_py"] = Field(
        "auto",
        description="`auto` reads MCAP and sqlite3 natively, and other storage through "
        "`rosbag2_py`.",
    )

    def selects(self, topic: str) -> bool:
        """Whether `topics` and `exclude` let this topic in."""
        listed = self.topics is None or matches_any(self.topics, topic)
        return listed and not matches_any(self.exclude, topic)


class MqttTopic(Options):
    """An MQTT topic filter to subscribe to."""

    filter: TopicFilter = Field(description="A topic filter.")
    qos: Literal[0, 1] = Field(1, description="The MQTT quality of service.")


class Tls(Options):
    """The certificates for a TLS connection to the broker."""

    ca_file: str | None = Field(
        None, description="The certificates to trust. The default is the system's."
    )
    cert_file: str | None = Field(None, description="A client certificate.")
    key_file: str | None = Field(None, description="The key of the client certificate.")


class MqttConfig(Options):
    """How to reach an MQTT broker, and what to subscribe to.

    It is never stored, so that credentials stay out of the data folder.
    """

    url: Annotated[SecretStr, AfterValidator(_check_url)] = Field(
        exclude=True, description="`mqtt://host:1883`, or `mqtts://host:8883` for TLS."
    )
    client_id: str | None = Field(
        None,
        description="Keep it fixed, because the broker keeps the session under it. The default "
        "is `thadam-<node_id>-<source id>`.",
    )
    topics: list[Annotated[MqttTopic, or_text(MqttTopic, "filter")]] | None = Field(
        None,
        description="The topics to subscribe to. Plain text stands for `filter`. The default is "
        "what the datasets match.",
    )
    clean_start: Switch = Field(
        False, description="Discard what the broker queued while this client was away."
    )
    username: SecretStr | None = Field(
        None,
        exclude=True,
        description="The default is the one in the URL. It reaches no log or stored file.",
    )
    password: SecretStr | None = Field(
        None,
        exclude=True,
        description="The default is the one in the URL. It reaches no log or stored file.",
    )
    tls: Tls | None = Field(None, description="The certificates for a TLS connection.")


class LiveSource(Options):
    """Messages from live ROS 2 topics.

    - A new topic is found within a third of a second of its discovery. With a hundred topics, a
      change of publishers can take a few seconds to be seen.
    - Each subscription is keep-last, and holds 4,000 messages, or 32 of a bulky type. While a
      topic's messages are large, going by the median of the last 32, its queue shrinks to about 64
      MiB, but never below 32 messages.
    - A topic whose lifespan is 250 ms or less is drained four times in each lifespan, so that its
      messages do not expire, and gets a warning.
    - With `auto_datasets`, two topics such as `/imu/data` and `/imu_data` would get one table name.
      The first to be heard gets it, and the log gives the other's.
    - In the table `parameters`, `value` is text, with a list as JSON, and is null once a parameter
      is deleted. `type` is its ROS type, and `number` has the value of an integer or a double.
      Changes are kept during a pause too. Each node is also asked every 30 s, which finds a change
      that it did not announce. One that does not answer delays nothing, and after 10 s makes the
      status WARN.
    """

    id: Id = Field(description="The name by which datasets refer to this source.")
    kind: Literal["ros2_live"]
    config: LiveConfig = LiveConfig.model_construct()


class BagSource(Options):
    """Messages from recorded bags. The kind `mcap` is the same as `rosbag2`."""

    id: Id = Field(description="The name by which datasets refer to this source.")
    kind: Literal["rosbag2", "mcap"]
    config: BagConfig = BagConfig.model_construct()


class MqttSource(Options):
    """JSON messages from an MQTT broker.

    - It speaks MQTT 3.1.1, and reconnects for as long as it runs. It warns if the broker grants
      only QoS 0 where 1 was asked for.
    - A topic's retained message, which a broker repeats at every connect, is skipped if it equals
      the topic's last message, or if the session has kept that topic's QoS 1 messages.
    - Filters that overlap are joined into one subscription, and what only the wider one matches is
      discarded. A filter that you remove is unsubscribed at the next start.
    - Its messages are logged on the wall clock, so under `use_sim_time` the pipeline can have no
      rules, triggers or tags. An MQTT topic that those name must be among the source's.
    """

    id: Id = Field(description="The name by which datasets refer to this source.")
    kind: Literal["mqtt"]
    config: MqttConfig | None = Field(None, exclude=True)


Source = Annotated[LiveSource | BagSource | MqttSource, Field(discriminator="kind")]
