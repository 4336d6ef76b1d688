"""The manual's examples are run, and its links and error codes are checked."""

import json
import re
import textwrap

import pytest

from support import ROOT
from support.bags import json_message, message
from support.pipelines import Outcome, parse, same
from thadam_ros.model.options import parse_duration
from thadam_ros.transforms import STEPS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HEAD = "version: 1\nsources: [{ id: robot, kind: ros2_live }]\n"


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


def examples(name):
    found = re.findall(
        r"```yaml\n([^`]*)```\n\n```text\n([^`]*)```", (ROOT / "docs" / name).read_text()
    )
    return [
        pytest.param(name, *example, id=re.search(r": (\w+)", example[0])[1]) for example in found
    ]


@pytest.mark.parametrize(
    ("page", "settings", "story"), [*examples("datasets.md"), *examples("transforms.md")]
)
def test_an_example_gives_the_rows_that_it_shows(page, settings, story, tmp_path):
    if page == "transforms.md":
        (tmp_path / "robots.csv").write_text(blocks(ROOT / "docs" / page, "csv")[0])
        settings = f"{blocks(ROOT / 'docs' / page, 'yaml')[0]}transforms:\n{textwrap.indent(settings, '  ')}"
    messages = []
    for at, topic, kind, content in re.findall(
        r"(?m)^in +(\S+) (\S+) (?:(\S+/\S+) )?(\{.*)", story
    ):
        time, value = parse_duration(at), json.loads(content)
        messages.append(
            message(topic, kind, time, **value) if kind else json_message(topic, time, value)
        )
    result = Outcome(f"{HEAD}datasets:\n{settings}", messages, base=tmp_path)
    shown = [json.loads(row) for row in re.findall(r"(?m)^out +(.*)", story)]
    assert shown
    assert same(
        [{name: row[name] for name in own} for row, own in zip(result.rows, shown, strict=True)],
        shown,
    )
    assert list(result.rejects.values()) == re.findall(r"(?m)^rejected (.*)", story)


def test_every_kind_of_step_has_an_example():
    shown = {
        kind
        for example in examples("transforms.md")
        for kind in re.findall(r"kind: (\w+)", example.values[1])
    }
    assert len(shown) == len(STEPS)


def test_whole_pipelines_are_valid(monkeypatch):
    monkeypatch.setenv("BROKER_PASSWORD", "x")
    whole = [
        block for page in PAGES for block in blocks(page, "yaml") if block.startswith("version:")
    ]
    assert len([parse(block) for block in whole]) >= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
            ]


def test_every_error_code_is_explained():
    source = "".join(path.read_text() for path in (ROOT / "thadam_ros").rglob("*.py"))
    families = (
        "config|decode|schema|enrich|disk|sink|wal|table|ros|signal|incident|ring|compact|upload"
    )
    used = set(re.findall(rf'"((?:{families})\.[a-z_]+)"', source)) | set(
        re.findall(rf' \[((?:{families})\.[a-z_]+)\]"', source)
    )
    listed = (ROOT / "docs/operations.md").read_text().partition("## Error codes")[2]
    file_names = {"incident.json", "ring.latched"}
    assert used - file_names == set(re.findall(rf"`((?:{families})\.[a-z_]+)`", listed))
