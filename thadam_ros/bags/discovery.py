"""Finding the bags at a path. Formats are told from the bytes, and metadata.yaml is a hint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import zstandard

from thadam_ros.bags import mcap_format, sqlite_reader
from thadam_ros.bags.compression import ZSTD_MAGIC
from thadam_ros.model.errors import UsageError
from thadam_ros.system.text import decode_text, read_yaml

_MAGICS = {
    mcap_format.MAGIC: "mcap",
    sqlite_reader.MAGIC: "sqlite3",
    **dict.fromkeys((b"#ROSBAG V", b"#ROSRECORD V", b"#ROSLOG V"), "ros1"),
}
_SUFFIXES = {".mcap": "mcap", ".db3": "sqlite3", ".bag": "ros1"}
_MAGIC_BYTES = 16
_MAX_METADATA_BYTES = 16 * 2**20
_SPLIT_NAMES = (r"\d+_(.+?)_\d{4}[-_]\d\d[-_]\d\d[-_T]\d\d[-_]\d\d[-_]\d\d", r"(.+)_\d+")
ROS1_TIME = r"\d{4}(?:-\d\d){5}"
_ROS1_SPLIT_NAME = rf"(.*?)(?:{ROS1_TIME})?_(?:0|[1-9]\d*)"
"""Each split has the time at which it began, unless the recorder was given a whole name."""


@dataclass(frozen=True)
class BagFile:
    """One split on disk, its storage format, and whether the whole file is zstd-compressed."""

    path: Path
    storage: str
    compressed: bool = False


@dataclass(frozen=True)
class BagFiles:
    """One recording: its splits in order, and those that metadata.yaml lists but are gone."""

    path: Path
    title: str
    files: tuple[BagFile, ...]
    missing: tuple[str, ...] = ()
    distro: str | None = None
    is_guessed: bool = False
    """Whether only their names say that the files belong together."""
    problem: str | None = None
    """Why a path that may hold a bag could not be looked into."""


def find_by_name(path: Path) -> list[BagFiles]:
    """The bag that `path` is, or every bag in and under that folder, going by names alone."""
    path = Path(os.path.abspath(path))
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if path.name == "metadata.yaml":
        path = path.parent
    if path.is_dir():
        bags = list(_search(path))
    elif file := identify(path):
        distro = _distro(_metadata(path.parent))
        bags = [BagFiles(path, stem_of(path), (file,), distro=distro)]
    else:
        raise UsageError(f"{path} is not a bag: it is not MCAP, sqlite3 or a ROS 1 bag")
    if not bags:
        raise UsageError(
            f"{path} holds no bag: there is no MCAP, sqlite3 or .bag file in or under it"
        )
    return bags


def identify(path: Path) -> BagFile | None:
    """What a file is. One too damaged to tell is taken at its name, so that it gets reported."""
    head = b""
    compressed = False
    try:
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            head = stream.read(_MAGIC_BYTES)
            compressed = head.startswith(ZSTD_MAGIC)
            if compressed:
                stream.seek(0)
                head = zstandard.ZstdDecompressor().stream_reader(stream).read(_MAGIC_BYTES)
    except (OSError, zstandard.ZstdError):
        pass
    storage = _storage_of(head, path.name)
    return BagFile(path, storage, compressed) if storage else None


def _storage_of(head: bytes, name: str) -> str | None:
    """The storage format that a file's first bytes show, or else that its name suggests."""
    for magic, storage in _MAGICS.items():
        if head.startswith(magic):
            return storage
    return _SUFFIXES.get(_finished_name(name).suffix.lower())


def _search(root: Path) -> Iterator[BagFiles]:
    """Every bag in and under `root`, less hidden folders and our own state and WAL."""
    visited: set[Path] = set()
    # Links come last, so that a bag which can be reached without one keeps its own name.
    starts = [root]
    for start in starts:
        errors: list[OSError] = []
        for parent, children, names in os.walk(start, onerror=errors.append):
            folder = Path(parent)
            if folder.resolve() in visited:
                children.clear()
                continue
            visited.add(folder.resolve())
            is_output = os.path.exists(folder / "state" / "catalog.sqlite")
            skipped = ("state", "wal") if is_output else ()
            searched = [child for child in children if child[0] != "." and child not in skipped]
            children[:] = sorted(searched, key=_natural_order)
            starts += [
                folder / child for child in children if _leads_elsewhere(folder / child, root)
            ]
            yield from _bags_in(folder, names)
        for error in errors:
            yield _unreachable(Path(error.filename), f"it cannot be listed ({error.strerror})")


def _leads_elsewhere(path: Path, root: Path) -> bool:
    """Whether `path` is a link, and not one back up to what holds `root`."""
    return os.path.islink(path) and not root.resolve().is_relative_to(path.resolve())


def _unreachable(path: Path, why: str) -> BagFiles:
    return BagFiles(path, path.name, (), problem=why)


def bags_in(folder: Path) -> Iterator[BagFiles]:
    """The recordings among the files of one folder, going by names alone."""
    return _bags_in(folder, os.listdir(folder))


def _bags_in(folder: Path, names: list[str]) -> Iterator[BagFiles]:
    """The recordings among the files of one folder. Each is either the folder or loose files."""
    metadata = _metadata(folder)
    listed = _listed_names(metadata)
    plugin = str(metadata.get("storage_identifier") or "")
    for name in sorted(set(names) - set(listed)):
        if name[0] != "." and os.path.islink(folder / name) and not os.path.exists(folder / name):
            yield _unreachable(folder / name, "it is a link to nothing that can be reached")
    groups: dict[str, list[BagFile]] = {}
    of_ros1: dict[str | Path, list[BagFile]] = {}
    for file in _splits_in(folder, names, listed, plugin):
        if file.storage == "ros1":
            numbered = re.fullmatch(_ROS1_SPLIT_NAME, stem_of(file.path))
            of_ros1.setdefault(numbered[1] if numbered else file.path, []).append(file)
        else:
            groups.setdefault(_recording_name(file.path), []).append(file)
    for splits in of_ros1.values():
        yield BagFiles(splits[0].path, stem_of(splits[0].path), tuple(splits), is_guessed=True)
    if listed and not groups:
        yield BagFiles(folder, folder.name, (), tuple(listed))
    for title, splits in groups.items():
        own = [name for name in listed if _recording_name(Path(name)) == title]
        present = {_decompressed_name(split.path.name) for split in splits}
        missing = tuple(name for name in own if _decompressed_name(name) not in present)
        is_split = len(splits) > 1 or stem_of(splits[0].path) == f"{title}_0"
        fills_folder = len(groups) == 1 and (bool(listed) or is_split)
        if own or fills_folder or title == folder.name:
            distro = _distro(metadata)
            yield BagFiles(folder, folder.name, tuple(splits), missing, distro, is_guessed=not own)
        else:
            name = title if len(splits) > 1 else stem_of(splits[0].path)
            yield BagFiles(splits[0].path, name, tuple(splits), is_guessed=True)


def _splits_in(folder: Path, names: list[str], listed: list[str], plugin: str) -> Iterator[BagFile]:
    """A folder's bag files in order. A listed one of unknown format is taken for the plugin's."""
    for name in sorted(names, key=_natural_order):
        decompressed = _decompressed_name(name)
        compressed = name != decompressed
        # `ros2 bag play` leaves a decompressed twin beside each compressed split.
        has_twin = compressed and decompressed in names
        is_named_as_a_split = name in listed or _recording_name(Path(name)) == folder.name
        if (name[0] == "." and not is_named_as_a_split) or has_twin:
            continue
        if file := identify(folder / name):
            yield file
        elif name in listed and plugin:
            yield BagFile(folder / name, plugin, compressed)


def _metadata(folder: Path) -> dict[str, Any]:
    """What a folder's metadata.yaml says, or nothing if it cannot be read."""
    try:
        with (folder / "metadata.yaml").open("rb") as stream:
            document, _ = read_yaml(decode_text(stream.read(_MAX_METADATA_BYTES)))
        return dict(document["rosbag2_bagfile_information"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _listed_names(metadata: dict[str, Any]) -> list[str]:
    paths = metadata.get("relative_file_paths")
    if not isinstance(paths, list):
        return []
    return [PurePosixPath(str(path)).name for path in paths]


def _distro(metadata: dict[str, Any]) -> str | None:
    distro = metadata.get("ros_distro")
    return str(distro) if distro else None


def _decompressed_name(name: str) -> str:
    return re.sub(r"\.zstd?$", "", name)


def _finished_name(name: str) -> Path:
    """A file's name once it is decompressed, and closed by ROS 1's recorder."""
    return Path(re.sub(r"(?<=\.bag)\.active$", "", _decompressed_name(name)))


def split_number(path: Path) -> int | None:
    """The number in a split's name, under either of rosbag2's naming schemes."""
    stem = stem_of(path)
    pattern = r"(\d+)_.*" if re.fullmatch(_SPLIT_NAMES[0], stem) else r".*_(\d+)"
    match = re.fullmatch(pattern, stem)
    return int(match[1]) if match else None


def stem_of(path: Path) -> str:
    """A file's name without the suffixes of its format and compression."""
    return os.fsencode(_finished_name(path.name).stem).decode(errors="replace")


def _recording_name(path: Path) -> str:
    """A split's name without its number, under either of rosbag2's naming schemes."""
    stem = stem_of(path)
    for pattern in _SPLIT_NAMES:
        if match := re.fullmatch(pattern, stem):
            return match[1]
    return stem


def _natural_order(name: str) -> list[str | int]:
    """Sorts runs of digits as numbers, so that `bag_2` comes before `bag_10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def is_bag_name(name: str) -> bool:
    """Whether a file of this name may be part of a bag, which may be compressed."""
    return name == "metadata.yaml" or _finished_name(name).suffix in _SUFFIXES


def wal_format(path: Path) -> int | None:
    """The format of a file of our write-ahead log, or None if its header names none."""
    with path.open("rb") as stream:
        match = re.search(rb"thadam_ros \S+ wal/(\d{1,9})", stream.read(256))
    return int(match[1]) if match else None
