"""The launch file under launch_testing. It needs the package to be built and sourced."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import pytest

from support import has_module
from support.mix import assert_captured, publish_command, shipped_config
from support.pipelines import save


def why_not():
    if not has_module("launch_testing"):
        return "launch_testing is not installed"
    prefixes = os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)
    if not any(Path(prefix, "lib/thadam_ros/capture").exists() for prefix in prefixes):
        return "thadam_ros is not in a sourced workspace"
    return None


if why_not():

    def test_capture_launch():
        pytest.skip(why_not())

else:
    import launch_testing
    from ament_index_python import get_package_share_path
    from launch import LaunchDescription
    from launch.actions import IncludeLaunchDescription
    from launch.launch_description_sources import PythonLaunchDescriptionSource

    @pytest.mark.launch_test
    def generate_test_description():
        folder = tempfile.TemporaryDirectory()
        arguments = {
            "config": str(save(Path(folder.name, "c.yaml"), shipped_config())),
            "data_dir": folder.name,
        }
        path = get_package_share_path("thadam_ros") / "launch/capture.launch.py"
        included = IncludeLaunchDescription(
            PythonLaunchDescriptionSource(str(path)), launch_arguments=arguments.items()
        )
        return LaunchDescription([included, launch_testing.actions.ReadyToTest()]), {
            "folder": folder,
            "sent": {},
        }

    class WhileRunning(unittest.TestCase):
        def test_the_workload_finds_a_subscriber_on_every_topic(self, sent):
            sent.update(json.loads(subprocess.check_output(publish_command(20)))["sent"])
            self.assertEqual(len(sent), 4)

    @launch_testing.post_shutdown_test()
    class AfterShutdown(unittest.TestCase):
        def test_it_stopped_cleanly_with_every_row(self, proc_info, folder, sent):
            launch_testing.asserts.assertExitCodes(proc_info)
            with folder:
                assert_captured(Path(folder.name), sent)
