"""`python -m thadam_ros` is the `thadam` command."""

from thadam_ros.cli.main import program

if __name__ == "__main__":
    program()
