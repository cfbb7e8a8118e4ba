"""A page as a tree of elements. Users' text goes into text nodes, so it never becomes markup."""

import base64
from collections.abc import Iterable
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from purenet.text import printable, sharing

Content = Element | str | None
# Nothing here needs a script or the network, so the browser is told to allow neither.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(title: str, sections: list[Content], classes: Iterable[str] = ()) -> bytes:
    """Returns a self-contained HTML file. `classes` stay whole even if they look like paths."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="purenet-report-format", content="1"),
        tag("title", title),
        tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    document = tag("html", head, tag("body", tag("h1", title), *sections), lang="en")
    return f"<!DOCTYPE html>\n{_markup(document, classes)}\n".encode()


def in_notebook(*parts: Content) -> str:
    """Returns a cell's output. The classes keep MathJax from reading a name with $ as a formula."""
    return _markup(tag("div", *parts, class_="tex2jax_ignore mathjax_ignore"))


def _markup(document: Element, classes: Iterable[str] = ()) -> str:
    """Returns the HTML without paths and secrets, by whichever way a text came in."""
    shared = sharing(classes)
    for element in document.iter():
        if element.text and element.tag != "style":
            element.text = printable(shared(element.text))
        for name in {"title", "alt"} & set(element.attrib):
            element.set(name, printable(shared(element.attrib[name])))
    return tostring(document, encoding="unicode", method="html")


def tag(name: str, /, *children: Content, **attributes: str) -> Element:
    """Text goes before the elements, and None is left out. `class_` is written as `class`."""
    element = Element(name, {k.rstrip("_").replace("_", "-"): v for k, v in attributes.items()})
    element.text = "".join(child for child in children if isinstance(child, str))
    element.extend([child for child in children if isinstance(child, Element)])
    return element


def section(name: str, heading: str, *parts: Content) -> Element:
    return tag("section", tag("h2", heading), *parts, id=name)


def image(content: bytes, alt: str, **attributes: str) -> Element:
    kind = "png" if content.startswith(b"\x89PNG") else "svg+xml"
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return tag("img", src=source, alt=alt, **attributes)


def table(header: Iterable[Content], rows: Iterable[Iterable[Content]], style: str = "") -> Element:
    """A cell may be a finished `td` or `th`. The table scrolls by itself, for a phone's sake."""

    def cell(content: Content, name: str, **attributes: str) -> Element:
        if isinstance(content, Element) and content.tag in ("td", "th"):
            return content
        return tag(name, content, **attributes)

    head = tag("tr", *(cell(content, "th", scope="col") for content in header))
    body = (tag("tr", *(cell(content, "td") for content in row)) for row in rows)
    whole = tag("table", tag("thead", head), tag("tbody", *body), class_=style)
    return tag("div", whole, class_="scroll", tabindex="0")


def folded(summary: str, content: Content) -> Element:
    return tag("details", tag("summary", summary), content)


def note(text: str) -> Element:
    return tag("p", text, class_="note")


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{float(value):.5g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
