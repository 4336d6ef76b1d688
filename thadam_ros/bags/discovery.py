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
from thadam_ros.text.decoding import decode_text
from thadam_ros.text.yaml_tree import read_yaml

_MAGICS = {mcap_format.MAGIC: "mcap", sqlite_reader.MAGIC: "sqlite3", b"#ROSBAG V": "ros1"}
_SUFFIXES = {".mcap": "mcap", ".db3": "sqlite3"}
_MAX_METADATA_BYTES = 16 * 2**20
_SPLIT_NAMES = (r"\d+_(.+?)_\d{4}[-_]\d\d[-_]\d\d[-_T]\d\d[-_]\d\d[-_]\d\d", r"(.+)_\d+")


@dataclass(frozen=True)
class BagFile:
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


def find_bags(path: Path) -> list[BagFiles]:
    """The bag that `path` is, or every bag in and under that folder."""
    path = Path(os.path.abspath(path))
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if path.name == "metadata.yaml":
        path = path.parent
    if path.is_dir():
        bags = list(_search(path))
    elif file := identify(path):
        bags = [BagFiles(path, _stem(path), (file,), distro=_distro(_metadata(path.parent)))]
    else:
        raise UsageError(f"{path} is not a bag: it is neither MCAP nor sqlite3")
    if not bags:
        raise UsageError(f"{path} holds no bag: there is no MCAP or sqlite3 file in or under it")
    return bags


def identify(path: Path) -> BagFile | None:
    """What a file is. One too damaged to tell is taken at its name, so that it gets reported."""
    head, compressed = b"", False
    try:
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            head = stream.read(16)
            if compressed := head.startswith(ZSTD_MAGIC):
                stream.seek(0)
                head = zstandard.ZstdDecompressor().stream_reader(stream).read(16)
    except (OSError, zstandard.ZstdError):
        pass
    by_name = _SUFFIXES.get(Path(_unpacked_name(path.name)).suffix.lower())
    storage = next((name for magic, name in _MAGICS.items() if head.startswith(magic)), by_name)
    return BagFile(path, storage, compressed) if storage else None


def _search(root: Path) -> Iterator[BagFiles]:
    for name, folders, names in os.walk(root):
        folder = Path(name)
        is_output = (folder / "state" / "catalog.sqlite").exists()
        skipped = ("state", "wal") if is_output else ()
        folders[:] = sorted((f for f in folders if f[0] != "." and f not in skipped), key=_natural)
        yield from _bags_in(folder, names)


def _bags_in(folder: Path, names: list[str]) -> Iterator[BagFiles]:
    metadata = _metadata(folder)
    listed = [PurePosixPath(str(entry)).name for entry in _listed(metadata)]
    plugin = str(metadata.get("storage_identifier") or "")
    files = []
    for name in sorted(names, key=_natural):
        # `ros2 bag play` leaves a decompressed twin beside each compressed split.
        if name[0] == "." or (name != _unpacked_name(name) and _unpacked_name(name) in names):
            continue
        if file := identify(folder / name):
            files.append(file)
        elif name in listed and plugin:
            files.append(BagFile(folder / name, plugin, name != _unpacked_name(name)))
    groups: dict[str, list[BagFile]] = {}
    for file in files:
        groups.setdefault(_recording_name(file.path), []).append(file)
    if listed and not files:
        yield BagFiles(folder, folder.name, (), tuple(listed))
    for title, splits in groups.items():
        own = [name for name in listed if _recording_name(Path(name)) == title]
        present = {_unpacked_name(split.path.name) for split in splits}
        missing = tuple(name for name in own if _unpacked_name(name) not in present)
        is_split = len(splits) > 1 or _stem(splits[0].path) == f"{title}_0"
        is_folder = bool(own) or (len(groups) == 1 and (bool(listed) or is_split))
        if is_folder or title == folder.name:
            yield BagFiles(folder, folder.name, tuple(splits), missing, _distro(metadata))
        else:
            name = title if len(splits) > 1 else _stem(splits[0].path)
            yield BagFiles(splits[0].path, name, tuple(splits))


def _metadata(folder: Path) -> dict[str, Any]:
    try:
        with (folder / "metadata.yaml").open("rb") as stream:
            document, _ = read_yaml(decode_text(stream.read(_MAX_METADATA_BYTES)))
        return dict(document["rosbag2_bagfile_information"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _listed(metadata: dict[str, Any]) -> list[Any]:
    listed = metadata.get("relative_file_paths")
    return listed if isinstance(listed, list) else []


def _distro(metadata: dict[str, Any]) -> str | None:
    return str(metadata.get("ros_distro") or "") or None


def _unpacked_name(name: str) -> str:
    return re.sub(r"\.zstd?$", "", name)


def _stem(path: Path) -> str:
    return os.fsencode(Path(_unpacked_name(path.name)).stem).decode(errors="replace")


def _recording_name(path: Path) -> str:
    """A split's name without its number, under either of rosbag2's naming schemes."""
    stem = _stem(path)
    matches = (re.fullmatch(pattern, stem) for pattern in _SPLIT_NAMES)
    return next((match[1] for match in matches if match), stem)


def _natural(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]
