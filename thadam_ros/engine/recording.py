"""Where release 0.1 kept `Control`. New code imports it from `thadam_ros`."""

from thadam_ros.engine.result import Control

__all__ = ["Control"]
