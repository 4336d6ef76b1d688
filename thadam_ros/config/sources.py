"""The `sources` section of the pipeline file."""

from __future__ import annotations

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from thadam_ros.messages.definitions import DISTROS
from thadam_ros.model.errors import suggest
from thadam_ros.model.instants import Moment, parse_moment
from thadam_ros.model.options import AMOUNT_SCHEMA, Id, Options, Switch, or_text
from thadam_ros.model.topics import TopicFilter, matches_any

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

    reliability: Literal["reliable", "best_effort"] | None = None
    durability: Literal["volatile", "transient_local"] | None = None
    depth: int | None = Field(None, strict=True, ge=1, le=4999)


class LiveTopic(Options):
    """A topic to capture, or a filter that matches several."""

    name: TopicFilter
    type: str | None = Field(None, description="Which type to take if the topic has several.")
    qos: Qos = Qos()


class LiveConfig(Options):
    """Which live topics to capture, and where to find message definitions."""

    topics: list[Annotated[LiveTopic, or_text(LiveTopic, "name")]] | None = Field(
        None, description="The default is what the datasets match."
    )
    exclude: list[TopicFilter] = []
    msg_dirs: list[str] = []
    auto_datasets: Switch = False
    with_blobs: Switch = Field(False, description="Generate datasets for images and the like too.")

    def selects(self, topic: str) -> bool:
        """Whether `topics` and `exclude` let this topic in."""
        listed = self.topics is None or matches_any((t.name for t in self.topics), topic)
        return listed and not matches_any(self.exclude, topic)


class BagConfig(Options):
    """Which bags to read, and which of their topics and times."""

    paths: list[str] = []
    topics: list[TopicFilter] | None = None
    exclude: list[TopicFilter] = []
    start: Instant | None = None
    end: Instant | None = None
    msg_dirs: list[str] = []
    distro: Annotated[str, AfterValidator(check_distro)] | None = None
    reader: Literal["auto", "native", "rosbag2_py"] = "auto"

    def selects(self, topic: str) -> bool:
        """Whether `topics` and `exclude` let this topic in."""
        listed = self.topics is None or matches_any(self.topics, topic)
        return listed and not matches_any(self.exclude, topic)


class MqttTopic(Options):
    """An MQTT topic filter to subscribe to."""

    filter: TopicFilter
    qos: Literal[0, 1] = 1


class Tls(Options):
    """The certificates for a TLS connection to the broker."""

    ca_file: str | None = Field(None, description="The default is the system's certificates.")
    cert_file: str | None = None
    key_file: str | None = None


class MqttConfig(Options):
    """How to reach an MQTT broker, and what to subscribe to.

    It is never stored, so that credentials stay out of the data folder.
    """

    url: Annotated[SecretStr, AfterValidator(_check_url)] = Field(exclude=True)
    client_id: str | None = Field(None, description="The default is thadam-<node_id>-<source id>.")
    topics: list[Annotated[MqttTopic, or_text(MqttTopic, "filter")]] | None = Field(
        None, description="The default is what the datasets match."
    )
    clean_start: Switch = False
    username: SecretStr | None = Field(None, exclude=True)
    password: SecretStr | None = Field(None, exclude=True)
    tls: Tls | None = None


class LiveSource(Options):
    """Messages from live ROS 2 topics."""

    id: Id
    kind: Literal["ros2_live"]
    config: LiveConfig = LiveConfig()


class BagSource(Options):
    """Messages from recorded bags."""

    id: Id
    kind: Annotated[Literal["rosbag2", "mcap"], Field(description="The two are the same.")]
    config: BagConfig = BagConfig()


class MqttSource(Options):
    """JSON messages from an MQTT broker."""

    id: Id
    kind: Literal["mqtt"]
    config: MqttConfig | None = Field(None, exclude=True)


Source = Annotated[LiveSource | BagSource | MqttSource, Field(discriminator="kind")]
