"""The steps that a pipeline can list under `transforms`, one module a kind."""

from __future__ import annotations

from thadam_ros.transforms.base import Step, StepOptions
from thadam_ros.transforms.cast import Cast, CastOptions
from thadam_ros.transforms.enrich import Enrich, EnrichOptions
from thadam_ros.transforms.filter import Filter, FilterOptions
from thadam_ros.transforms.joint_state import JointState, JointStateOptions
from thadam_ros.transforms.on_change import OnChange, OnChangeOptions
from thadam_ros.transforms.pose import Pose, PoseOptions
from thadam_ros.transforms.project import Project, ProjectOptions
from thadam_ros.transforms.rename import Rename, RenameOptions
from thadam_ros.transforms.sample import Sample, SampleOptions
from thadam_ros.transforms.validate import Validate, ValidateOptions
from thadam_ros.transforms.window import Window, WindowOptions

STEPS: dict[type[StepOptions], type[Step]] = {
    ValidateOptions: Validate,
    OnChangeOptions: OnChange,
    FilterOptions: Filter,
    SampleOptions: Sample,
    EnrichOptions: Enrich,
    RenameOptions: Rename,
    ProjectOptions: Project,
    CastOptions: Cast,
    PoseOptions: Pose,
    JointStateOptions: JointState,
    WindowOptions: Window,
}
