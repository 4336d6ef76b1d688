"""Every example in the manual gives what the manual shows."""

import doctest
import json
import re
import shutil

import pytest
import yaml

import thadam_ros
from demo.sample_bags import write_sample_bags
from support.bags import json_message, message
from support.manual import DOCS, PAGES, blocks, console_examples, saved_files
from support.pipelines import Outcome, parse, same
from thadam_ros.join.database import keeps_nanoseconds
from thadam_ros.model.options import parse_duration
from thadam_ros.transforms.kinds import BUILT_IN


@pytest.fixture(scope="module")
def sample_bags(tmp_path_factory):
    write_sample_bags(folder := tmp_path_factory.mktemp("samples"))
    return folder


@pytest.fixture
def samples(sample_bags, tmp_path, monkeypatch):
    """The working folder, which has the sample bags."""
    monkeypatch.chdir(folder := shutil.copytree(sample_bags, tmp_path / "samples"))
    return folder


@pytest.mark.parametrize("page", list(filter(console_examples, PAGES)), ids=lambda page: page.name)
def test_commands_print_what_is_shown(page, samples):
    if page.name == "README.md" and not keeps_nanoseconds():
        pytest.skip("its query shows nanoseconds, which this DuckDB does not have")
    for name, text in saved_files(page).items():
        (samples / name).write_text(text.replace("pipeline: {", "pipeline: { min_free_disk: 1MiB,"))
    for example in console_examples(page):
        example.assert_holds()


def written(folder):
    """A plot has a random id in it, so only the names of pages are compared."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder): path.suffix == ".html" or path.read_bytes() for path in files}


def test_the_recipes_give_the_same_from_converted_folders(samples, tmp_path, monkeypatch):
    recipes = console_examples(DOCS / "recipes.md")
    assert len(recipes) >= 9
    bags = {
        name: samples / name
        for name in (
            "bags/monday.mcap",
            "bags",
            "errands",
            "errands/slow.mcap",
            "errands/fast.mcap",
        )
    }
    folders = {name: tmp_path / f"out{number}" for number, name in enumerate(bags)}
    for name, bag in bags.items():
        thadam_ros.convert(bag, folders[name], with_blobs=True)
    for kind, sources in (("bags", bags), ("folders", folders)):
        (tmp_path / kind).mkdir()
        monkeypatch.chdir(tmp_path / kind)
        for recipe in recipes:
            recipe.assert_holds(sources)
    assert written(tmp_path / "bags") == written(tmp_path / "folders") != {}


@pytest.mark.parametrize(
    "text",
    blocks(DOCS / "reference/python.md", "pycon"),
    ids=lambda text: re.findall(r"thadam_ros\.(\w+)", text)[-1],
)
def test_a_python_example(text, samples):
    example = doctest.DocTestParser().get_doctest(text, {"thadam_ros": thadam_ros}, "", None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert failed == 0 < tried


def stories(name):
    """Each piece of a pipeline that is followed by the messages that go in and the rows that come out."""
    found = re.findall(r"```yaml\n([^`]*)```\n\n```text\n([^`]*)```", (DOCS / name).read_text())
    return [pytest.param(*example, id=re.search(r": (\w+)", example[0])[1]) for example in found]


def assert_story_holds(story, base, **sections):
    messages = []
    for at, topic, kind, content in re.findall(
        r"(?m)^in +(\S+) (\S+) (?:(\S+/\S+) )?(\{.*)", story
    ):
        time = parse_duration(at)
        value = json.loads(content)
        messages.append(
            message(topic, kind, time, **value) if kind else json_message(topic, time, value)
        )
    content = {"version": 1, "sources": [{"id": "robot", "kind": "ros2_live"}], **sections}
    result = Outcome(content, messages, base=base)
    shown = [json.loads(row) for row in re.findall(r"(?m)^out +(.*)", story)]
    given = [{name: row[name] for name in own} for row, own in zip(result.rows, shown, strict=True)]
    assert shown
    assert same(given, shown), given
    assert list(result.rejects.values()) == re.findall(r"(?m)^rejected (.*)", story)


@pytest.mark.parametrize(("settings", "story"), stories("datasets.md"))
def test_a_dataset_gives_the_rows_that_are_shown(settings, story, tmp_path):
    assert_story_holds(story, tmp_path, datasets=yaml.safe_load(settings))


@pytest.mark.parametrize(("settings", "story"), stories("transforms.md"))
def test_a_step_gives_the_rows_that_are_shown(settings, story, tmp_path):
    page = DOCS / "transforms.md"
    (tmp_path / "robots.csv").write_text(blocks(page, "csv")[0])
    steps = yaml.safe_load(settings)
    datasets = [
        own for own in yaml.safe_load(blocks(page, "yaml")[1]) if own["id"] == steps[0]["dataset"]
    ]
    assert_story_holds(story, tmp_path, datasets=datasets, transforms=steps)


def test_every_kind_of_step_has_a_heading():
    headings = " ".join(re.findall(r"(?m)^## .*", (DOCS / "transforms.md").read_text()))
    assert len(set(re.findall(r"`(\w+)`", headings))) == len(BUILT_IN)


def test_whole_pipelines_are_valid(monkeypatch):
    monkeypatch.setenv("BROKER_PASSWORD", "x")
    pages = [page for page in PAGES if page.name != "writing-a-transform.md"]
    whole = [text for page in pages for text in blocks(page, "yaml") if text.startswith("version:")]
    assert len([parse(text) for text in whole]) >= 4
