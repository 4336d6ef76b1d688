"""A copy of the package that a test can add a transform to."""

import shutil

from support import ROOT

_OPENING = "_CLASSES = (\n"


def copy_with_step(folder, line):
    """Copy the package into `folder`, with `line` among its steps. The module is the caller's."""
    package = shutil.copytree(ROOT / "thadam_ros", folder / "thadam_ros")
    registry = package / "transforms/__init__.py"
    registry.write_text(registry.read_text().replace(_OPENING, _OPENING + line))
    return package
