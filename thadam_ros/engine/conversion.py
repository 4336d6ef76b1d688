"""Where release 0.1 kept `Result`. New code imports it from `thadam_ros`."""

from thadam_ros.engine.result import Result

__all__ = ["Result"]
