import os
import re
import shutil
import sys
from glob import glob
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.install_scripts import install_scripts

NAME = "thadam_ros"
HERE = Path(__file__).resolve().parent
VERSION = re.search(r'^VERSION = "(.+)"', (HERE / NAME / "version.py").read_text(), re.M)[1]

IS_COLCON = "COLCON" in os.environ
ROBOT_VENV = HERE / ".venv-robot"
SHIPPED_VENV = f"opt/{NAME}"
FIRST_LINES = f"""#!/bin/sh
'''exec' "$(dirname "$0")/../../{SHIPPED_VENV}/bin/python" "$0" "$@"
' '''
"""
"""A shell runs the second line, which Python takes for a string."""

# colcon runs this file with the system's Python. With --symlink-install, the programs must start
# the one that `make robot` gave the libraries to, and setuptools takes their first line from here.
if ROBOT_VENV.exists():
    sys.executable = str(ROBOT_VENV / "bin/python")


class InstallScripts(install_scripts):
    """Puts a copy of the robot's venv beside the programs, so that install/ can be shipped."""

    def run(self) -> None:
        super().run()
        if IS_COLCON and ROBOT_VENV.exists():
            copy_venv(Path(self.install_dir).parents[1] / SHIPPED_VENV)
            for path in map(Path, self.get_outputs()):
                path.write_text(FIRST_LINES + path.read_text().partition("\n")[2])


def copy_venv(target: Path) -> None:
    """All of it but its links to this folder. Where hard links can be made, it takes no room."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    is_same_disk = target.stat().st_dev == ROBOT_VENV.stat().st_dev
    shutil.copytree(
        ROBOT_VENV,
        target,
        symlinks=True,
        ignore=shutil.ignore_patterns(f"__editable__*{NAME}*", f"{NAME}-*"),
        copy_function=os.link if is_same_disk else shutil.copy2,
        dirs_exist_ok=True,
    )


EXTRAS = {
    "align": ["duckdb>=1.1"],
    "dask": ["dask[distributed]"],
    "iceberg": ["pyiceberg[sql-sqlite]>=0.11"],
    "lerobot": ["av>=15", "duckdb>=1.1", "pillow"],
    "metrics": ["prometheus-client>=0.14"],
    "mqtt": ["paho-mqtt>=2"],
    "protobuf": ["protobuf>=6.32", 'ptars>=0.0.25; python_version < "3.15"'],
    "report": ["plotly>=5"],
}
EXTRAS["desk"] = [*EXTRAS["align"], *EXTRAS["protobuf"], *EXTRAS["report"], "pandas", "pillow"]
EVERY_EXTRA = [requirement for extra in EXTRAS.values() for requirement in extra]
# launch_testing's plugin crashes pytest 9.1 and later.
PYTEST = ["pytest>=7,<9.1", "pytest-timeout", "pytest-xdist>=3.8"]
STORES = ["moto[s3]", "flask", "flask-cors", "gcp-storage-emulator"]
TEST = [
    *PYTEST,
    *STORES,
    "foxglove-schemas-protobuf",
    "hypothesis",
    "jsonschema",
    "junitparser",
    "mcap-ros2-support",
    "playwright",
]
READERS = ["fastparquet", "polars", "psutil", "scipy", "evo", "pymap3d", "geojson", "pypcd4"]

setup(
    name=NAME,
    version=VERSION,
    description="Typed, checked, query-ready Parquet from ROS 2 topics and bags",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={NAME: ["py.typed", "pages/*.css", "pages/*.js", "reports/*.js"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.launch.py")),
        (f"share/{NAME}/config", glob("config/*.*")),
        *([("bin", ["resource/thadam"])] if IS_COLCON else []),
    ],
    cmdclass={"install_scripts": InstallScripts},
    install_requires=[
        "apsw>=3.44",
        "argcomplete",
        "lz4",
        "mcap>=1.1",
        "numpy>=1.21.5",
        # pyarrow 26 and later do not import under the NumPy 1.x that these distros ship.
        'pyarrow>=25,<26; python_version < "3.13"',
        'pyarrow>=25; python_version >= "3.13"',
        "pydantic>=2.10,<3",
        "pyyaml",
        "rich",
        "rosbags>=0.11.3",
        "xxhash>=3",
        "zlib-ng",
        "zstandard",
    ],
    extras_require={
        **EXTRAS,
        "all": EVERY_EXTRA,
        "test": [*EVERY_EXTRA, *TEST, *READERS],
        "lint": ["import-linter", "mypy", "ruff", "types-PyYAML"],
    },
    entry_points={
        "console_scripts": [
            f"thadam = {NAME}.cli.main:program",
            f"capture = {NAME}.ros.__main__:main",
        ],
        "ros2cli.command": [f"thadam = {NAME}.cli.ros2_command:ThadamCommand"],
    },
)
