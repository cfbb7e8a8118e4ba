"""HTML as a tree. Strings become text nodes and attribute values, so none can turn into markup."""

import base64
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Content = Element | str | None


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


def picture(content: bytes, media_type: str, *, alt: str, **attributes: str) -> Element:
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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
