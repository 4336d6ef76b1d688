"""What an incident says of itself. It is kept in its bag, so a copy has it too."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from thadam_ros.store.records import INCIDENTS

FACTS_FILE = "incident.json"


@dataclass(frozen=True)
class Incident:
    """One incident. Its times are log times in nanoseconds, and its window includes both ends."""

    trigger: str
    fired: int
    start: int
    end: int
    complete: bool
    """Whether all of its window is known to be in it."""
    recording: str
    key: str
    """A hash of what it was cut for."""

    def encode(self) -> bytes:
        """The content of its `FACTS_FILE`."""
        return json.dumps(asdict(self), indent=2).encode()


def read_incidents(root: Path, report: Callable[[str], None]) -> dict[Path, Incident]:
    """The incidents that a folder has now, by their bags. `report` is told of any damage."""
    adapter = TypeAdapter(Incident)
    found = {}
    for path in sorted(root.glob(f"{INCIDENTS}/*/{FACTS_FILE}")):
        try:
            found[path.parent] = adapter.validate_json(path.read_bytes())
        except FileNotFoundError:
            continue
        except (OSError, ValueError):
            report(f"{path} cannot be read, so its incident is not listed")
    return found
