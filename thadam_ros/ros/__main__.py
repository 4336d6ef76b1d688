"""`ros2 run thadam_ros capture`, and `python -m thadam_ros.ros`."""

from __future__ import annotations

import sys

from thadam_ros.system.process import import_arrow_without_pandas, prepare_process


def main() -> None:
    """Run the node on the command line's ROS arguments, and exit with its status."""
    prepare_process()
    try:
        import_arrow_without_pandas()
        from thadam_ros.ros.main import run_node
    except ImportError as error:
        sys.exit(
            f"error: the node cannot start ({error}); source ROS 2, run `make robot` in "
            "thadam_ros's folder, and build the workspace again"
        )
    sys.exit(run_node(sys.argv[1:]))


if __name__ == "__main__":
    main()
