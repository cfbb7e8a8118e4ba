"""A page as a tree of elements. Users' text goes into text nodes, so it never becomes markup."""

import base64
from collections.abc import Iterable, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from purenet.text import printable, sharing

Content = Element | str | None
# Nothing here needs a script or the network, so the browser is told to allow neither.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(title: str, sections: list[Element], classes: Iterable[str] = ()) -> bytes:
    """A self-contained HTML file. `classes` are names that stay whole if they look like paths."""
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
    return f"<!DOCTYPE html>\n{markup(document, classes)}\n".encode()


def markup(document: Element, classes: Iterable[str] = ()) -> str:
    """Returns the HTML without paths and secrets, by whichever way a text came in."""
    shared = sharing(classes)

    def shown(text: str) -> str:
        return text and printable(shared(text))

    for element in document.iter():
        if element.tag != "style":
            element.text, element.tail = shown(element.text or ""), shown(element.tail or "")
        for name in {"title", "alt"} & set(element.attrib):
            element.set(name, shown(element.attrib[name]))
    return tostring(document, encoding="unicode", method="html")


def in_notebook(*parts: Content) -> str:
    """Returns a cell's output. The classes keep MathJax from reading a name with $ as a formula."""
    return markup(tag("div", *parts, class_="tex2jax_ignore mathjax_ignore"))


def tag(name: str, /, *children: Content, **attributes: str) -> Element:
    """`class_` is written as `class`, and `http_equiv` as `http-equiv`. None is left out."""
    element = Element(name, {k.rstrip("_").replace("_", "-"): v for k, v in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child is not None:
            element.text = (element.text or "") + child
    return element


def image(content: bytes, media_type: str, *, alt: str, **attributes: str) -> Element:
    source = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return tag("img", src=source, alt=alt, **attributes)


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], **attributes: str) -> Element:
    head = tag("thead", tag("tr", *(tag("th", name, scope="col") for name in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return scrolling(tag("table", head, body, **attributes))


def scrolling(content: Element) -> Element:
    """A box that scrolls by itself, by keyboard too, so that a phone's page keeps its width."""
    return tag("div", content, class_="scroll", tabindex="0")


def folded(summary: str, content: Content) -> Element:
    return tag("details", tag("summary", summary), content)


def note(text: str) -> Element:
    return tag("p", text, class_="note")


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{float(value):.5g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
