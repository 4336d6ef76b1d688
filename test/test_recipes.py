"""Each recipe of the manual prints what it shows, from bags and from their converted folder."""

import re
import shlex
import sys

import pytest

import thadam_ros
from support import ROOT
from support.robot_bag import write_fleet

RECIPES = re.findall(
    r"(?s)```console\n\$ thadam (.*?[^\\])\n(.*?)```", (ROOT / "docs/recipes.md").read_text()
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """For bags and for data folders, what the manual's two names stand for."""
    root = tmp_path_factory.mktemp("recipes")
    write_fleet(root / "bags")
    bags = {"monday.mcap": root / "bags/monday.mcap", "bags/": root / "bags"}
    folders = {name: root / f"out{number}" for number, name in enumerate(bags)}
    for name, bag in bags.items():
        thadam_ros.convert(bag, folders[name], with_blobs=True)
    return bags, folders


def written(folder):
    """A plot has a random id in it, so only the names of pages are compared."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder): path.suffix == ".html" or path.read_bytes() for path in files}


@pytest.mark.parametrize(("command", "shown"), RECIPES, ids=lambda text: text.split()[0])
def test_a_recipe(command, shown, sources, tmp_path, thadam, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for number, names in enumerate(sources):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        words = shlex.split(command.replace("\\\n", ""))
        assert thadam(*(names.get(word, word) for word in words))[:2] == (0, shown)
    assert written(tmp_path / "0") == written(tmp_path / "1")


def test_every_recipe_was_found():
    assert len(RECIPES) == (ROOT / "docs/recipes.md").read_text().count("```console") >= 9
