"""HTML in which a recording's text stays text, and the page around it, which needs no network."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from thadam_ros.model.errors import printable
from thadam_ros.system.process import import_extra


class Html(str):
    """Text that is markup already."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. An underscore in an attribute's name is a hyphen, or is dropped at its end."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(c if isinstance(c, Html) else escape(printable(str(c))) for c in children)
    return Html(f"<{name}{spelt}>{inner}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str) -> Html:
    """A table that scrolls sideways on a narrow screen."""
    head = tag("thead", tag("tr", *(tag("th", text) for text in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scroll")


def plots(data: object) -> list[Html]:
    """The place where plots.js draws, and what it draws there."""
    # With no < in it, no text of the recording's can end the script element.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return [tag("div", class_="plots"), tag("script", Html(text), type="application/json")]


def asset(package: str, name: str) -> Html:
    """A script or a style sheet."""
    return Html((files(package) / name).read_text("utf-8"))


def plotly_script(needed_for: str) -> Html:
    """Plotly's library. Raises, with the remedy, if that is not installed."""
    return Html(import_extra("plotly.offline", "plotly", needed_for).get_plotlyjs())


def document(title: str, body: Sequence[Html], plotly: Html, script: Html) -> bytes:
    """A whole page. Its `script` runs last, and can use plots.js."""
    head = [
        Html('<meta charset="utf-8"><link rel="icon" href="data:,">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", title),
        tag("style", asset(__package__, "page.css")),
    ]
    scripts = [tag("script", own) for own in (plotly, asset(__package__, "plots.js"), script)]
    page = tag(
        "html", tag("head", *head), tag("body", tag("h1", title), *body, *scripts), lang="en"
    )
    return f"<!doctype html>\n{page}\n".encode(errors="replace")
