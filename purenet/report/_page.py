"""The whole page."""

from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any
from xml.etree.ElementTree import Element, tostring

from purenet.report._classes import Answers, confusion_section, mistakes_section, percent
from purenet.report._history import curves_section, number, unit_of
from purenet.report._manifest import manifest_section
from purenet.report._markup import counted, note, picture, tag
from purenet.report._sheets import contact_sheet
from purenet.runs import Run
from purenet.text import classes_in, printable, sharing, without_secrets

_MOST_TILES = 4
# Nothing here needs a script or the network, so the browser is told to allow neither.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def run_page(
    run: Run, title: str, answers: Answers | str | None, pictures: Mapping[str, Any]
) -> bytes:
    """In place of `answers`, a text says why there are none."""
    sections = [_headline(run, answers), curves_section(run.history, run.step_values)]
    for name, batch in pictures.items():
        sheet = picture(contact_sheet(batch), "image/png", alt=name, class_="sheet")
        sections.append(tag("section", tag("h2", name), sheet, class_="pictures"))
    classes = classes_in(run.manifest)
    if isinstance(answers, Answers):
        classes += answers.classes
        sections += [confusion_section(answers), mistakes_section(answers)]
    elif answers is not None:
        sections.append(note(f"There is no confusion matrix, since {answers}."))
    return page(title, [*sections, manifest_section(without_secrets(run.manifest))], classes)


def page(title: str, sections: list[Element], classes: Iterable[str] = ()) -> bytes:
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
    _make_fit_to_share(document, classes)
    return f"<!DOCTYPE html>\n{tostring(document, encoding='unicode', method='html')}\n".encode()


def _headline(run: Run, answers: Answers | str | None) -> Element:
    history, figures = run.history, {}
    if isinstance(answers, Answers):
        accuracy = float((answers.labels == answers.guesses).mean())
        figures[f"accuracy on {counted(len(answers.labels), 'example')}"] = percent(accuracy)
    last = {k: v for record in history for k, v in record.items() if isinstance(v, float)}
    losses = {name: last[name] for name in ("loss", "validation_loss") if name in last}
    for name, value in list((losses or last).items())[:_MOST_TILES]:
        figures[
            f"last {'training ' * (name == 'loss')}{name.replace('validation_', 'validation ')}"
        ] = number(value)
    if unit_of(history) == "epoch":
        figures["epochs"] = number(len(history))
    figures["steps"] = number(history[-1]["step"] if history else 0)
    tiles = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    return tag("header", tag("dl", *tiles, class_="tiles"), _remark(run), id="headline")


def _make_fit_to_share(document: Element, classes: Iterable[str]) -> None:
    """Goes over the finished page, so that it does not matter by which way a text came in."""
    shared = sharing(classes)

    def shown(text: str) -> str:
        return text and printable(shared(text))

    for element in document.iter():
        if element.tag != "style":
            element.text, element.tail = shown(element.text or ""), shown(element.tail or "")
        for name in {"title", "alt"} & set(element.attrib):
            element.set(name, shown(element.attrib[name]))


def _remark(run: Run) -> Element | None:
    noun = "epoch" if unit_of(run.history) == "epoch" else "record"
    if not run.finished:
        remark = "The run has not finished: it is still training, or was broken off."
        if epochs := run.finished_epochs:
            remark += f" Its weights are those with which it finished {counted(epochs, noun)}."
        return note(remark)
    best = run.manifest["result"].get("best_epoch")
    return note(f"The run's weights are those of its best {noun}, {best:,}.") if best else None
