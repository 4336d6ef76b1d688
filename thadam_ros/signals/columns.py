"""Finding the columns that a dotted path names, however a table spells them."""

from __future__ import annotations

from collections.abc import Sequence

from thadam_ros.model.errors import nearest, suggest
from thadam_ros.signals.syntax import Signal

_MATRICES = frozenset("dkrpDKRP")
"""Those of a camera's calibration, which only ROS 2 writes in lower case."""


def column_named(names: Sequence[str], dotted: str) -> str | None:
    """The column with this name, which a portable table spells with underscores."""
    other = dotted.swapcase() if dotted in _MATRICES else dotted.replace(".", "_")
    return next((name for name in (dotted, other) if name in names), None)


def members_at(names: Sequence[str], path: Sequence[str]) -> dict[str, str]:
    """The column at a path, or else those under it, each by the rest of its name."""
    dotted = ".".join(path)
    if not path:
        return {name: name for name in names if not name.startswith("_")}
    if name := column_named(names, dotted):
        return {"": name}
    prefixes = [f"{dotted}."]
    if not any("." in name for name in names):
        prefixes.append(dotted.replace(".", "_") + "_")
    return {name[len(p) :]: name for p in prefixes for name in names if name.startswith(p)}


def find_members(signal: Signal, names: Sequence[str]) -> dict[str, str]:
    """`members_at` the signal's path. Raises, with the nearest name, at the first wrong part."""
    path = [word.text for word in signal.path]
    if members := members_at(names, path):
        return members
    known = max(
        count for count in range(len(path) or 1) if not count or members_at(names, path[:count])
    )
    if not path:
        raise signal.error(signal.source.at, "it has no columns but those of the envelope")
    under = members_at(names, path[:known])
    choices = dict.fromkeys(rest.partition(".")[0] for rest in under if rest)
    if not any("." in name for name in names) and (whole := nearest("_".join(path[known:]), under)):
        choices = {whole: None}
    word = signal.path[known]
    remedy = suggest(word.text, choices) if choices else f"{'.'.join(path[:known])} has no parts"
    raise signal.error(word.at, f"there is no {word.text!r} here; {remedy}")
