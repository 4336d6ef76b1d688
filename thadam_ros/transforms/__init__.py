"""The steps that a pipeline can list under `transforms`, one module a kind."""

from __future__ import annotations

from pkgutil import resolve_name

from thadam_ros.transforms.base import Step, StepOptions

_CLASSES = (
    "validate:Validate",
    "on_change:OnChange",
    "filter:Filter",
    "sample:Sample",
    "enrich:Enrich",
    "derive:Derive",
    "rename:Rename",
    "project:Project",
    "cast:Cast",
    "pose:Pose",
    "joint_state:JointState",
    "window:Window",
)
"""Every step, as `module:class`. A new kind needs its module, and one line here."""

STEPS: dict[type[StepOptions], type[Step]] = {
    step.options_type: step for step in (resolve_name(f"{__name__}.{name}") for name in _CLASSES)
}
