"""Finding a type's definition: in the bag, in the user's folders, in a distro or a workspace."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import starmap
from pathlib import Path
from typing import Any

from thadam_ros.messages.idl_text import parse_idl
from thadam_ros.messages.msg_text import interface_of, parse_bundle, parse_interface
from thadam_ros.messages.types import (
    INTERFACE_KINDS,
    SEQUENCE,
    Constant,
    Declarations,
    Declared,
    DefinitionError,
    FieldDeclaration,
    MessageType,
    full_name,
    resolve,
)
from thadam_ros.model.batch import Channel
from thadam_ros.system.text import decode_text

DISTROS = (
    "dashing",
    "eloquent",
    "foxy",
    "galactic",
    "humble",
    "iron",
    "jazzy",
    "kilted",
    "lyrical",
)
MAX_DEFINITION_BYTES = 4 * 2**20
_SAFE_NAME = re.compile(r"\w+/(msg|srv|action)/\w+", re.ASCII)
_REPOSITORIES = {
    "ackermann_msgs": "ros-drivers/ackermann_msgs",
    "autoware_auto_control_msgs": "tier4/autoware_auto_msgs",
    "autoware_auto_perception_msgs": "tier4/autoware_auto_msgs",
    "autoware_auto_planning_msgs": "tier4/autoware_auto_msgs",
    "autoware_auto_vehicle_msgs": "tier4/autoware_auto_msgs",
    "autoware_control_msgs": "autowarefoundation/autoware_msgs",
    "autoware_perception_msgs": "autowarefoundation/autoware_msgs",
    "autoware_planning_msgs": "autowarefoundation/autoware_msgs",
    "autoware_vehicle_msgs": "autowarefoundation/autoware_msgs",
    "can_msgs": "ros-industrial/ros_canopen",
    "control_msgs": "ros-controls/control_msgs",
    "controller_manager_msgs": "ros-controls/ros2_control",
    "gazebo_msgs": "ros-simulation/gazebo_ros_pkgs",
    "geographic_msgs": "ros-geographic-info/geographic_info",
    "irobot_create_msgs": "iRobotEducation/irobot_create_msgs",
    "map_msgs": "ros-planning/navigation_msgs",
    "mavros_msgs": "mavlink/mavros",
    "moveit_msgs": "moveit/moveit_msgs",
    "nav2_msgs": "ros-navigation/navigation2",
    "px4_msgs": "PX4/px4_msgs",
    "turtlebot3_msgs": "ROBOTIS-GIT/turtlebot3_msgs",
    "velodyne_msgs": "ros-drivers/velodyne",
    "vision_msgs": "ros-perception/vision_msgs",
}


class Definitions:
    """Resolves types. With no `distro`, as in live capture, only files on disk are used."""

    def __init__(self, msg_dirs: Sequence[Path] = (), distro: str | None = None) -> None:
        self._msg_dirs = msg_dirs
        self.distro = distro
        self._types: dict[tuple[str, bytes], MessageType] = {}

    def of(self, channel: Channel) -> MessageType:
        """The type of a CDR channel. Raises DefinitionError, with the remedy, if it has none."""
        key = (channel.type_name, channel.schema)
        if key not in self._types:
            self._types[key] = self._resolve(full_name(channel.type_name), channel)
        return self._types[key]

    def _resolve(self, name: str, channel: Channel) -> MessageType:
        """Prefer the channel's own definition, and fall back on the others if it is unusable."""
        try:
            return self._resolve_embedded(name, channel)
        except DefinitionError as first_error:
            if not channel.schema:
                raise
            try:
                return resolve(name, self._find)
            except DefinitionError:
                raise first_error from None

    def _resolve_embedded(self, name: str, channel: Channel) -> MessageType:
        embedded = _embedded(name, channel)

        def find(part: str) -> Declared:
            return embedded[part] if part in embedded else self._find(part)

        return resolve(name, find)

    def _find(self, name: str) -> Declared:
        for found in self._candidates(name):
            if name in found:
                return found[name]
        remedy = "give the folder of its package"
        if repository := repository_of(name):
            remedy = f"clone the robot's version of {repository} and give that folder"
        raise DefinitionError(
            f"there is no definition of {name}; source the workspace that has it, "
            f"or {remedy} with --msg-dir (msg_dirs in a pipeline file)"
        )

    def _candidates(self, name: str) -> Iterator[Declarations]:
        """The declarations that may hold `name`, in order of precedence."""
        interface = interface_of(name)
        if not _SAFE_NAME.fullmatch(interface):
            return
        package, kind, stem = interface.split("/")

        def inside(folders: Iterable[Path]) -> Iterator[Declarations]:
            for folder in folders:
                for path in (folder / f"{stem}.{kind}", folder / f"{stem}.idl"):
                    if os.path.isfile(path):
                        yield _read_file(interface, path)

        yield from inside(self._user_folders.get((package, kind), ()))
        if self.distro:
            yield _standard_types(self.distro)
        prefixes = filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
        yield from inside(Path(prefix, "share", package, kind) for prefix in prefixes)
        if package in ("service_msgs", "unique_identifier_msgs"):
            # Service events name these, and they have never changed.
            yield _standard_types(DISTROS[-1])

    @cached_property
    def _user_folders(self) -> dict[tuple[str, str], list[Path]]:
        """The msg, srv and action folders at or under the user's folders, by package."""
        found: dict[tuple[str, str], list[Path]] = {}
        for root in self._msg_dirs:
            for folder, children, _ in os.walk(root.resolve()):
                children[:] = sorted(child for child in children if not child.startswith("."))
                path = Path(folder)
                if path.name in INTERFACE_KINDS:
                    found.setdefault((_package_name(path.parent), path.name), []).append(path)
        return found


def _package_name(folder: Path) -> str:
    try:
        manifest = (folder / "package.xml").read_text(errors="replace")
    except OSError:
        return folder.name
    match = re.search(r"<name>\s*(\w+)\s*</name>", manifest)
    return match[1] if match else folder.name


def _embedded(name: str, channel: Channel) -> Declarations:
    """The types in the schema that a channel carries."""
    if len(channel.schema) > MAX_DEFINITION_BYTES:
        raise DefinitionError(f"the definition of {name} is larger than 4 MiB")
    text = channel.schema.decode(errors="replace")
    if not text.strip():
        # The definition of a message with no fields is empty, but so is a missing one.
        return {name: []} if text and channel.schema_encoding == "ros2msg" else {}
    if channel.schema_encoding in ("ros2idl", "omgidl"):
        return parse_idl(name, text)
    return parse_bundle(name, text)


def _read_file(interface: str, path: Path) -> Declarations:
    try:
        if path.stat().st_size > MAX_DEFINITION_BYTES:
            raise ValueError("it is larger than 4 MiB")
        text = decode_text(path.read_bytes())
        parse = parse_idl if path.suffix == ".idl" else parse_interface
        return parse(interface, text)
    except (OSError, ValueError, DefinitionError) as error:
        raise DefinitionError(f"{path} cannot be read: {error}") from error


@cache
def _standard_types(distro: str) -> Declarations:
    """A distro's standard types, from the tables that rosbags bundles."""
    known = distro if distro in DISTROS else DISTROS[-1]
    store = importlib.import_module(f"rosbags.typesys.stores.ros2_{known}")
    return {
        name: [
            *starmap(Constant, constants),
            *(_from_rosbags(field, *node) for field, node in fields),
        ]
        for name, (constants, fields) in store.FIELDDEFS.items()
    }


def _from_rosbags(name: str, kind: Any, detail: Any) -> FieldDeclaration:
    if kind.name in ("ARRAY", "SEQUENCE"):
        element = _from_rosbags(name, *detail[0])
        length = detail[1] if kind.name == "ARRAY" else SEQUENCE
        return FieldDeclaration(name, element.type, length)
    type_name = detail[0] if kind.name == "BASE" else detail
    return FieldDeclaration(name, type_name)


def repository_of(type_name: str) -> str | None:
    """The address of the repository that defines a type, if it is well known."""
    repository = _REPOSITORIES.get(type_name.partition("/")[0])
    return repository and f"https://github.com/{repository}"
