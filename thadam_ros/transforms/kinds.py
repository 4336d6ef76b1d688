"""Finding the step of a kind: one of ours, or one that an installed package has registered.

A pipeline file names only the kind, so it can have nothing imported that no package has offered.
"""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from thadam_ros.model.errors import suggest
from thadam_ros.transforms.base import Holds, Step, StepOptions

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "thadam_ros.transforms"
BUILT_IN = (
    "validate", "on_change", "filter", "sample", "enrich", "derive", "rename", "project", "cast",
    "pose", "joint_state", "window",
)  # fmt: skip
"""Each has a module of its name, and in that a class of its name, such as `OnChange`."""


class MissingStepError(ValueError):
    """There is no step of some kind that can be used here."""


def registered() -> dict[str, list[EntryPoint]]:
    """What the installed packages offer, by kind. None can take the place of one of ours."""
    from importlib.metadata import entry_points  # It is slow to import, and seldom needed.

    found: dict[str, dict[str, EntryPoint]] = {}
    for point in entry_points(group=GROUP):
        found.setdefault(point.name, {})[point.value] = point
    return {kind: [*own.values()] for kind, own in sorted(found.items()) if kind not in BUILT_IN}


@cache
def step_of(kind: str) -> type[Step]:
    """The class of a kind of step. Raises MissingStepError."""
    if kind in BUILT_IN:
        step: type[Step] = resolve_name(f"{__package__}.{kind}:{kind.title().replace('_', '')}")
        return step
    offers = registered()
    if kind not in offers:
        remedy = suggest(kind, [*BUILT_IN, *offers])
        if not remedy.endswith("?"):
            remedy = f"install the package that has it, or {remedy}"
        raise MissingStepError(f"there is no kind {kind!r} here; {remedy}")
    point, *others = offers[kind]
    if others:
        places = " and ".join(own.value for own in offers[kind])
        raise MissingStepError(f"the kind {kind!r} is both {places}; uninstall one")
    try:
        return _checked(point.load())
    except (Exception, SystemExit) as error:
        raise MissingStepError(
            f"the kind {kind!r} cannot be loaded from {point.value}: {error!r}; mend or reinstall "
            f"{point.dist.name if point.dist else 'its package'}"
        ) from error


def _checked(found: object) -> type[Step]:
    if not (isinstance(found, type) and issubclass(found, Step)):
        raise TypeError("it is not a subclass of Step")
    options = found.options_type
    if not (issubclass(options, StepOptions) and options.model_fields["kind"].is_required()):
        raise TypeError("its options_type must be a StepOptions that gives kind no default")
    if (found.save is Step.save) != (found.load is Step.load):
        raise TypeError("it needs both save and load, or neither")
    if found.holds is Holds.ROWS and found.held_positions is Step.held_positions:
        raise TypeError("it holds rows, and so needs held_positions")
    options.model_rebuild()
    return found
