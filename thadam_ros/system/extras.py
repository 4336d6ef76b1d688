"""Optional dependencies, which are imported only by the commands that need them."""

from __future__ import annotations

import importlib
import shlex
import sys
from types import ModuleType

from thadam_ros.model.errors import ThadamError


def import_extra(module: str, requirement: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ThadamError(
            f"{purpose} needs a package that is missing ({error}); "
            f"install it with: {_install_command(requirement)}"
        ) from error


def _install_command(requirement: str) -> str:
    """For this very Python. ROS's compiled packages break if pip changes NumPy under them."""
    numpy = f"numpy=={importlib.import_module('numpy').__version__}"
    return shlex.join([sys.executable, "-m", "pip", "install", requirement, numpy])
