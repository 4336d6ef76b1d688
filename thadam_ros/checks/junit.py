"""Findings as a JUnit file, which CI systems show as tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from thadam_ros.model.errors import printable
from thadam_ros.model.findings import Finding


def fails(found: Finding, strict: bool) -> bool:
    """Whether a finding fails the check."""
    return found.severity == "error" or (strict and found.severity == "warning")


def junit_file(recordings: Sequence[str], findings: Sequence[Finding], strict: bool) -> bytes:
    """A suite for each recording, with a test for each finding and one for the whole."""
    root = ElementTree.Element("testsuites", name="thadam check")
    general = [None] if any(own.recording is None for own in findings) else []
    for recording in (*general, *recordings):
        own = [found for found in findings if found.recording == recording]
        _add_suite(root, printable(recording or "source"), own, strict)
    for key in ("tests", "failures", "errors"):
        root.set(key, str(sum(int(suite.attrib[key]) for suite in root)))
    ElementTree.indent(root)
    data: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return data + b"\n"


def _add_suite(
    root: ElementTree.Element, name: str, findings: Sequence[Finding], strict: bool
) -> None:
    failures = sum(fails(found, strict) for found in findings)
    suite = ElementTree.SubElement(root, "testsuite", name=name, failures=str(failures), errors="0")
    titles = Counter[str]()
    for found in findings:
        title = printable(f"{found.code} {found.topic or ''}".strip())
        titles[title] += 1
        title += f" ({titles[title]})" if titles[title] > 1 else ""
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
        message = printable(found.message)
        if fails(found, strict):
            ElementTree.SubElement(case, "failure", type=found.code, message=message).text = message
        else:
            ElementTree.SubElement(case, "system-out").text = f"{found.severity}: {message}"
    if not failures:
        ElementTree.SubElement(suite, "testcase", classname=name, name="no errors")
    suite.set("tests", str(len(suite)))
