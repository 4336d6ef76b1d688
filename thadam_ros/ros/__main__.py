"""`ros2 run thadam_ros capture`, and `python -m thadam_ros.ros`."""

import sys

from thadam_ros.model.process import prepare_process


def main() -> None:
    prepare_process()
    try:
        from thadam_ros.ros.main import run_node
    except ImportError as error:
        sys.exit(
            f"error: the node cannot start ({error}); source ROS 2, and install as the README shows"
        )
    sys.exit(run_node(sys.argv[1:]))


if __name__ == "__main__":
    main()
