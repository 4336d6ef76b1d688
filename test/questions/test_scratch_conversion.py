"""A question on a bag opens it once, and goes through no pipeline file."""

import yaml

import thadam_ros
from support.bags import poses, write_mcap
from thadam_ros.bags.bag import Bag


def test_export_opens_the_bag_once_and_parses_no_yaml(tmp_path, monkeypatch):
    bag = write_mcap(tmp_path / "a.mcap", poses(5))
    opened, open_bag = [], Bag.__init__
    monkeypatch.setattr(Bag, "__init__", lambda *given: opened.append(open_bag(*given)))
    monkeypatch.delattr(yaml, "parse")
    assert thadam_ros.export(bag, "x=/pose.pose.position.x")["x"].to_pylist() == [0, 1, 2, 3, 4]
    assert len(opened) == 1
