"""Telling one computer from another, even if its disk is a copy of the other's."""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

Machine = dict[str, list[str]]
"""Hashes of what is known of a computer, by the kind of fact."""

_SERIALS = ("/sys/class/dmi/id/product_uuid", "/sys/firmware/devicetree/base/serial-number")
_PERMANENT_ADDRESS = b"0"


def this_machine() -> Machine:
    """What this process can see. A container hides some of it."""
    cards = [
        device.parent
        for device in Path("/sys/class/net").glob("*/device")
        if _contents([device.parent / "addr_assign_type"]) == [_PERMANENT_ADDRESS]
    ]
    facts = {
        "installation": _contents([Path("/etc/machine-id")]),
        "board": _contents(map(Path, _SERIALS)),
        "network": _contents(card / "address" for card in cards),
        "name": [socket.gethostname().encode()],
    }
    return {
        kind: sorted(hashlib.sha256(b"thadam" + value).hexdigest()[:16] for value in values)
        for kind, values in facts.items()
        if values
    }


def is_same_machine(first: Machine, second: Machine) -> bool:
    """Whether nothing that is known of both tells them apart. One shared network card will do."""
    return all(set(first[kind]) & set(second[kind]) for kind in first.keys() & second.keys())


def _contents(paths: Iterable[Path]) -> list[bytes]:
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(path.read_bytes().strip())
    return list(filter(None, found))
