"""The places outside a bag that have definitions: folders, a distro and a workspace."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import starmap
from pathlib import Path
from typing import Any, Protocol

from thadam_ros.messages.dialects import ROS1_DISTRO
from thadam_ros.messages.idl_text import parse_idl
from thadam_ros.messages.msg_text import interface_of, parse_interface
from thadam_ros.messages.schemas import MAX_DEFINITION_BYTES
from thadam_ros.messages.types import (
    INTERFACE_KINDS,
    PLACEHOLDER_FIELD,
    SEQUENCE,
    TF_MESSAGE,
    Constant,
    Declarations,
    Declared,
    DefinitionError,
    FieldDeclaration,
)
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
SAFE_NAME = re.compile(r"\w+/(msg|srv|action)/\w+", re.ASCII)
"""That of a type which may be looked for as a path."""


class Library(Protocol):
    """Has definitions."""

    @property
    def label(self) -> str:
        """What a message calls it."""

    def find(self, name: str) -> Declared | None:
        """One type's declarations, if it has them. Raises DefinitionError for a bad file."""


class Folders:
    """The packages at or under some folders, whether as source or as installed."""

    def __init__(self, roots: Sequence[Path], label: str, is_ros1: bool) -> None:
        self.label = label
        self._roots = roots
        self._is_ros1 = is_ros1

    def find(self, name: str) -> Declared | None:
        interface = interface_of(name)
        if not SAFE_NAME.fullmatch(interface):
            return None
        package, kind, stem = interface.split("/")
        for folder in self._folders_of(package, kind):
            for path in (folder / f"{stem}.{kind}", folder / f"{stem}.idl"):
                if os.path.isfile(path) and name in (found := self._read(interface, path)):
                    return found[name]
        return None

    def _folders_of(self, package: str, kind: str) -> Iterable[Path]:
        return self._all_folders.get((package, kind), ())

    @cached_property
    def _all_folders(self) -> dict[tuple[str, str], list[Path]]:
        """The msg, srv and action folders, by package."""
        found: dict[tuple[str, str], list[Path]] = {}
        for root in self._roots:
            for folder, children, _ in os.walk(root.resolve()):
                children[:] = sorted(child for child in children if not child.startswith("."))
                path = Path(folder)
                if path.name in INTERFACE_KINDS:
                    found.setdefault((_package_at(path.parent), path.name), []).append(path)
        return found

    def _read(self, interface: str, path: Path) -> Declarations:
        try:
            if path.stat().st_size > MAX_DEFINITION_BYTES:
                raise ValueError("it is larger than 4 MiB")
            text = decode_text(path.read_bytes())
            if path.suffix == ".idl":
                return parse_idl(interface, text)
            return parse_interface(interface, text, self._is_ros1)
        except (OSError, ValueError, DefinitionError) as error:
            raise DefinitionError(f"{path} cannot be read: {error}") from error


class Workspace(Folders):
    """The ROS 2 workspace that is sourced."""

    def __init__(self) -> None:
        super().__init__((), "the workspace", is_ros1=False)

    def _folders_of(self, package: str, kind: str) -> Iterable[Path]:
        prefixes = filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
        return (Path(prefix, "share", package, kind) for prefix in prefixes)


def package_in(manifest: bytes) -> str | None:
    """The name that a package.xml gives."""
    match = re.search(rb"<name>\s*(\w+)\s*</name>", manifest)
    return match[1].decode() if match else None


def _package_at(folder: Path) -> str:
    try:
        return package_in((folder / "package.xml").read_bytes()) or folder.name
    except OSError:
        return folder.name


@dataclass(frozen=True)
class Standard:
    """A distro's standard types, or those of some of its `packages`."""

    distro: str
    packages: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"ROS {self.distro}"

    def find(self, name: str) -> Declared | None:
        if self.packages and name.partition("/")[0] not in self.packages:
            return None
        return _standard_types(self.distro).get(name)


@cache
def _standard_types(distro: str) -> Declarations:
    """Those in the tables that rosbags bundles."""
    known = f"ros2_{distro if distro in DISTROS else DISTROS[-1]}"
    module = f"ros1_{distro}" if distro == ROS1_DISTRO else known
    store = importlib.import_module(f"rosbags.typesys.stores.{module}")
    types: Declarations = {
        name: [
            *starmap(Constant, constants),
            *(_from_rosbags(own, *node) for own, node in fields if own != PLACEHOLDER_FIELD),
        ]
        for name, (constants, fields) in store.FIELDDEFS.items()
    }
    transforms = FieldDeclaration("transforms", "geometry_msgs/msg/TransformStamped", SEQUENCE)
    types.setdefault(TF_MESSAGE, [transforms])  # ROS 1's table lacks it.
    return types


def _from_rosbags(name: str, kind: Any, detail: Any) -> FieldDeclaration:
    if kind.name in ("ARRAY", "SEQUENCE"):
        element = _from_rosbags(name, *detail[0])
        length, bound = (detail[1], 0) if kind.name == "ARRAY" else (SEQUENCE, detail[1])
        return FieldDeclaration(name, element.type, length, bound, element.most_letters)
    if kind.name == "BASE":
        return FieldDeclaration(name, detail[0], most_letters=detail[1])
    return FieldDeclaration(name, detail)
