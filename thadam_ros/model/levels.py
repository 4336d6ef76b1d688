"""The levels of ROS's log messages and of its diagnostics."""

LOG_WARNING = 30
LOG_ERROR = 40
LOG_LEVELS = {10: "DEBUG", 20: "INFO", LOG_WARNING: "WARN", LOG_ERROR: "ERROR", 50: "FATAL"}
ROS1_LOG_LEVELS = (1, 2, 4, 8, 16)
FOXGLOVE_LOG_LEVELS = (1, 2, 3, 4, 5)
"""The same five, as others number them."""
DIAGNOSTIC_ERROR = 2
DIAGNOSTIC_STALE = 3
DIAGNOSTIC_LEVELS = {0: "OK", 1: "WARN", DIAGNOSTIC_ERROR: "ERROR", DIAGNOSTIC_STALE: "STALE"}
