"""The tests that need nothing but the package's own requirements."""

import thadam_ros
from support import missing_test_packages, require
from support.bags import poses, write_mcap


def test_a_bag_converts(tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", poses(3))
    assert thadam_ros.convert(bag, tmp_path / "out").added_rows == 3


def test_the_other_tests_have_their_packages():
    missing = ", ".join(missing_test_packages())
    require(not missing, f"the other tests need {missing}; install thadam_ros[test]")
