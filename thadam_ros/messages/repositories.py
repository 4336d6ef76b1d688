"""Which repository has a ROS package, and which of a repository's files are definitions."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from thadam_ros.messages.dialects import ROS1_DISTRO
from thadam_ros.messages.libraries import SAFE_NAME, package_in
from thadam_ros.messages.schemas import MAX_DEFINITION_BYTES
from thadam_ros.messages.types import INTERFACE_KINDS
from thadam_ros.model.errors import ThadamError
from thadam_ros.system.git import Commit, Repository, branches, read_commit
from thadam_ros.system.text import decode_text, read_yaml

log = logging.getLogger(__name__)

_INDEX = Repository("https://github.com/ros/rosdistro.git")
_MAX_RELEASES = 16
_MANIFEST = "package.xml"
_WELL_KNOWN = {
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
    "example_interfaces": "ros2/example_interfaces",
    "gazebo_msgs": "ros-simulation/gazebo_ros_pkgs",
    "geographic_msgs": "ros-geographic-info/geographic_info",
    "grid_map_msgs": "ANYbotics/grid_map",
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


def well_known(package: str) -> Repository | None:
    """A package's repository, if that can be said with no network."""
    name = _WELL_KNOWN.get(package)
    return Repository(f"https://github.com/{name}.git") if name else None


class DistroIndex:
    """ROS's own list of a distro's packages, which is fetched when it is first needed."""

    def __init__(self, distro: str) -> None:
        self._distro = distro

    def repositories_of(self, package: str) -> list[Repository]:
        """The one that has a package, with the branch that is for the distro.

        One that no distro releases, as PX4's, has versions of its own, and then all are given.
        """
        if package in self._packages:
            repository, is_released = self._packages[package]
            return [repository] if is_released else _with_releases(repository)
        known = well_known(package)
        other = "ros1" if self._distro == ROS1_DISTRO else "ros2"
        usual = (self._distro, f"{self._distro}-devel", other, "HEAD")
        return _with_releases(known._replace(refs=usual)) if known else []

    @cached_property
    def _packages(self) -> dict[str, tuple[Repository, bool]]:
        name = f"{self._distro}/distribution.yaml"
        try:
            files = read_commit(_INDEX, lambda path, _: path == name).files
            document, _ = read_yaml(decode_text(files[name]))
            return dict(_listed(document["repositories"]))
        except ThadamError as error:
            log.warning("only well-known packages can be found, because %s", error)
        except (KeyError, ValueError, TypeError, AttributeError):
            log.warning("%s has no list of %s's packages that can be read", _INDEX, self._distro)
        return {}


def _with_releases(repository: Repository) -> list[Repository]:
    names: list[str] = []
    with suppress(ThadamError):  # Fetching it will say why.
        names = [own for own in branches(repository) if own.startswith("release/")]
    return [repository, *(repository._replace(refs=(own,)) for own in names[-_MAX_RELEASES:])]


def _listed(repositories: dict[str, Any]) -> Iterator[tuple[str, tuple[Repository, bool]]]:
    """Each package, with its repository and whether the distro releases it."""
    for name, entry in repositories.items():
        source = entry.get("source") or entry.get("doc") or {}
        if source.get("type") == "git" and source["url"].startswith("https://"):
            repository = Repository(source["url"], (str(source.get("version", "HEAD")),))
            packages = entry.get("release", {}).get("packages", [name])
            yield from ((package, (repository, "release" in entry)) for package in packages)


def read_definitions(repository: Repository) -> Commit:
    """Its definitions, each by a path of the form `package/msg/Name.msg`. Raises ThadamError."""

    def is_wanted(path: str, size: int) -> bool:
        own = PurePosixPath(path)
        is_named = own.suffix[1:] in (*INTERFACE_KINDS, "idl") or own.name == _MANIFEST
        return is_named and size <= MAX_DEFINITION_BYTES

    commit = read_commit(repository, is_wanted)
    files = {PurePosixPath(path): content for path, content in commit.files.items()}
    packages = {own.parent: package_in(files[own]) for own in files if own.name == _MANIFEST}
    found: dict[str, bytes] = {}
    # Of two with one name, that in the usual folder wins, and then the one nearest the top.
    for path in sorted(files, key=lambda p: (p.parent.name not in INTERFACE_KINDS, len(p.parts))):
        kind = path.parent.name if path.suffix == ".idl" else path.suffix[1:]
        above = path.parent.parent.name or PurePosixPath(repository.url).name.removesuffix(".git")
        package = next((packages[own] for own in path.parents if packages.get(own)), above)
        if SAFE_NAME.fullmatch(name := f"{package}/{kind}/{path.stem}"):
            found.setdefault(name + path.suffix, files[path])
    return Commit(commit.label, found)
