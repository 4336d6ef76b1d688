"""The user's cache of the definitions that `thadam definitions --fetch` has brought.

<distro>/<version>/<package>/msg/Name.msg   the files of one commit of one repository
<distro>/<version>/source                   where those came from, for people
<distro>/<epoch>.chosen                     the versions fetched for one bag, the best first
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from thadam_ros.messages.dialects import ROS1_DISTRO
from thadam_ros.messages.libraries import Folders
from thadam_ros.system import disk


class Fetched:
    """The part of the cache that is for one distro."""

    def __init__(self, distro: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        # A bag names its own distro, which must not lead out of the cache.
        self.root = Path(home, "thadam_ros", "definitions", distro if distro.isalpha() else "other")
        self._is_ros1 = distro == ROS1_DISTRO

    def libraries(self, epoch: str) -> tuple[list[Folders], list[Folders]]:
        """The versions that were fetched for the bag with this epoch, and then the others."""
        sources = {}
        with suppress(OSError):
            for path in sorted(self.root.glob("[!.]*/source")):
                label = path.read_text(errors="replace")
                sources[path.parent.name] = Folders([path.parent], label, self._is_ros1)
        chosen = [sources.pop(name) for name in self._chosen(epoch) if name in sources]
        return chosen, list(sources.values())

    def add(self, source: str, files: Mapping[str, bytes]) -> str:
        """Keep some files, by their paths from `package` down. Returns their version."""
        version = xxhash.xxh3_64_hexdigest(source.encode(errors="replace"))
        if not (self.root / version).exists():
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=self.root) as scratch:
                draft = Path(scratch, version)
                for name, content in {**files, "source": source.encode(errors="replace")}.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(content)
                    disk.sync(draft / name)  # An empty file would be a type with no fields.
                draft.rename(self.root / version)
        return version

    def choose(self, epoch: str, version: str, is_preferred: bool) -> None:
        """Have a bag use a version, before or after those that it has."""
        versions = dict.fromkeys([*[version] * is_preferred, *self._chosen(epoch), version])
        disk.replace_file(self.root / f"{epoch}.chosen", "\n".join(versions).encode())

    def _chosen(self, epoch: str) -> list[str]:
        try:
            return (self.root / f"{epoch}.chosen").read_text(errors="replace").split()
        except OSError:
            return []
