"""The whole page."""

from importlib import resources
from xml.etree.ElementTree import Element, tostring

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
    text = f"<!DOCTYPE html>\n{tostring(document, encoding='unicode', method='html')}\n"
    return text.encode("utf-8", "backslashreplace")  # A file's name may be no valid Unicode.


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


def _remark(run: Run) -> Element | None:
    if not run.finished:
        return note("The run has not finished: it is still training, or was broken off.")
    best = run.manifest["result"].get("best_epoch")
    return note(f"The run's weights are those of its best epoch, {best:,}.") if best else None
