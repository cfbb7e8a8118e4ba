"""The whole page."""

from importlib import resources
from xml.etree.ElementTree import Element, tostring

from purenet.text import printable, without_absolute_paths
from purenet.train.report._answers import Answers
from purenet.train.report._classes import percent
from purenet.train.report._history import number
from purenet.train.report._markup import counted, note, tag
from purenet.train.runs import Run

# Nothing here needs a script or the network, so the browser is told to allow neither.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(title: str, sections: list[Element]) -> bytes:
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
    _make_fit_to_share(document)
    return f"<!DOCTYPE html>\n{tostring(document, encoding='unicode', method='html')}\n".encode()


def headline(run: Run, answers: Answers | None) -> Element:
    history, figures = run.history, {}
    if answers is not None:
        accuracy = float((answers.labels == answers.guesses).mean())
        figures[f"accuracy on {counted(len(answers.labels), 'example')}"] = percent(accuracy)
    for key, name in (("loss", "training"), ("validation_loss", "validation")):
        if scores := [record[key] for record in history if key in record]:
            figures[f"last {name} loss"] = number(scores[-1])
    figures["epochs"] = number(len(history))
    figures["steps"] = number(history[-1]["step"] if history else 0)
    tiles = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    return tag("header", tag("dl", *tiles, class_="tiles"), _remark(run), id="headline")


def _make_fit_to_share(document: Element) -> None:
    """Goes over the finished page, so that it does not matter by which way a text came in."""

    def shown(text: str) -> str:
        return "\n".join(map(printable, without_absolute_paths(text).split("\n")))

    for element in document.iter():
        if element.tag != "style":
            element.text, element.tail = shown(element.text or ""), shown(element.tail or "")
        for name in {"title", "alt"} & set(element.attrib):
            element.set(name, shown(element.attrib[name]))


def _remark(run: Run) -> Element | None:
    if not run.finished:
        remark = "The run has not finished: it is still training, or was broken off."
        if epochs := run.finished_epochs:
            remark += f" Its weights are those with which it finished {counted(epochs, 'epoch')}."
        return note(remark)
    best = run.manifest["result"].get("best_epoch")
    return note(f"The run's weights are those of its best epoch, {best:,}.") if best else None
