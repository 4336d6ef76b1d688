"""The manual is current and complete, and its links lead somewhere."""

import re
import shlex

import pytest

from support import ROOT
from support.manual import DOCS, PAGES
from thadam_ros.cli.main import COMMANDS, command_parser
from tools import reference

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def test_the_reference_pages_are_current():
    stored = {path: path.read_text() for path in reference.FOLDER.iterdir()}
    assert stored == reference.pages(), "run `make docs`"


def test_every_released_key_is_in_the_reference():
    released = (ROOT / "test/released_interface.txt").read_text()
    keys = set(re.findall(r"(?m)^config \S*\.(\w+)$", released)) - {"kind", "config"}
    listed = re.findall(
        r"(?m)^\| \[?`(?:\S*\.)?(\w+)`", (reference.FOLDER / "pipeline.md").read_text()
    )
    assert len(keys) > 100
    assert keys - set(listed) == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_examples_that_it_accepts(name):
    parser = command_parser(name)
    examples = re.findall(rf"(?m)^ +thadam {name}\b((?:'.*'|[^>\n])*)", parser.format_help())
    assert examples
    for example in examples:
        parser.parse_args(shlex.split(example))
    assert all(action.help for action in parser._actions)


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [
                re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
            ]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*\.md)", PAGES[0].read_text()))
    assert linked == {str(page.relative_to(ROOT)) for page in PAGES[1:]}


@each_page
def test_every_column_has_a_heading(page):
    for headings in re.findall(r"(?m)^\|(.*)\|\n\|---", prose(page)):
        assert all(heading.strip() for heading in headings.split("|")), headings


@each_page
def test_wal_is_spelt_out_by_the_paragraph_that_first_has_it(page):
    before, wal, after = page.read_text().partition("WAL")
    assert not wal or "write-ahead log" in " ".join((before + after.partition("\n\n")[0]).split())


def test_every_error_code_is_explained():
    source = "".join(path.read_text() for path in (ROOT / "thadam_ros").rglob("*.py"))
    families = "config|decode|schema|enrich|disk|sink|wal|table|ros|signal|incident|ring|compact|upload|move"
    code = rf"((?:{families})\.[a-z_]+)"
    used = {*re.findall(rf'"{code}"', source), *re.findall(rf' \[{code}\]"', source)}
    listed = (DOCS / "troubleshooting.md").read_text().partition("## Error codes")[2]
    file_names = {"incident.json", "ring.latched"}
    assert used - file_names == set(re.findall(f"`{code}`", listed))
