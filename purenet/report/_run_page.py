"""The page about one run: its headline, curves, a classifier's mistakes, and the manifest."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

import jax
import numpy as np

from purenet.core import Examples
from purenet.report import _plots
from purenet.report._html import (
    Content,
    counted,
    folded,
    image,
    in_notebook,
    note,
    number,
    page,
    scrolling,
    table,
    tag,
)
from purenet.runs import Run
from purenet.text import classes_in, without_secrets

_MOST_TILES = 4
_COUNTERS = ("epoch", "step", "stage")
_MOST_CELLS = 2500
NO_ANSWER = -1
_MOST_IN_A_TABLE, _MOST_IN_A_MAP = 26, 1000
_MOST_PAIRS, _MOST_MISTAKES = 10, 24
_LONGEST_LEVEL_NAME = 4
_MOST_OPEN_ROWS = 8


History = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Answers:
    """What a classifier answers to each example."""

    examples: Examples
    classes: tuple[str, ...]
    labels: np.ndarray
    predictions: np.ndarray
    """`NO_ANSWER` where the outputs hold NaN."""
    log_odds: np.ndarray
    """Of each prediction against all other classes. It ranks where probabilities round to 1."""


def run_page(
    run: Run, title: str, answers: Answers | str | None, pictures: Mapping[str, Any]
) -> bytes:
    """The HTML file. `answers` may be a text that says why the model is no classifier."""
    sections = [_headline(run, answers), _curves_section(run.history, run.step_values)]
    for name, batch in pictures.items():
        sheet = image(_plots.contact_sheet(batch), "image/png", alt=name, class_="sheet")
        sections.append(tag("section", tag("h2", name), sheet, class_="pictures"))
    classes = classes_in(run.manifest)
    if isinstance(answers, Answers):
        classes += answers.classes
        sections += [_confusion_section(answers), _mistakes_section(answers)]
    elif answers is not None:
        sections.append(note(f"There is no confusion matrix, since {answers}."))
    return page(title, [*sections, _manifest_section(without_secrets(run.manifest))], classes)


def result_html(
    history: History, step_values: Mapping[str, np.ndarray], scores: Mapping[str, float]
) -> str:
    """Returns a result's scores and curves, for a notebook."""
    figures = table(list(scores), [list(map(number, scores.values()))])
    return in_notebook(figures, *_curves_section(history, step_values)[1:])


def _headline(run: Run, answers: Answers | str | None) -> Element:
    history, figures = run.history, {}
    if isinstance(answers, Answers):
        accuracy = float((answers.labels == answers.predictions).mean())
        figures[f"accuracy on {counted(len(answers.labels), 'example')}"] = f"{accuracy:.2%}"
    last = {k: v for record in history for k, v in record.items() if isinstance(v, float)}
    losses = {name: last[name] for name in ("loss", "validation_loss") if name in last}
    for name, value in list((losses or last).items())[:_MOST_TILES]:
        label = "training loss" if name == "loss" else name.replace("validation_", "validation ")
        figures[f"last {label}"] = number(value)
    if unit_of(history) == "epoch":
        figures["epochs"] = number(len(history))
    figures["steps"] = number(history[-1]["step"] if history else 0)
    tiles = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    noun, remark = "epoch" if unit_of(history) == "epoch" else "record", ""
    if not run.finished:
        remark = "The run has not finished: it is still training, or was broken off."
        if epochs := run.finished_epochs:
            remark += f" Its weights are those with which it finished {counted(epochs, noun)}."
    elif best := run.manifest["result"].get("best_epoch"):
        remark = f"The run's weights are those of its best {noun}, {best:,}."
    header = tag("dl", *tiles, class_="tiles"), note(remark) if remark else None
    return tag("header", *header, id="headline")


def curves_png(run: Run, title: str) -> bytes:
    """A PNG with a panel for each score."""
    return _plots.panels(_curves(run.history, run.step_values), title)


def _curves_section(history: History, step_values: Mapping[str, np.ndarray]) -> Element:
    heading = tag("h2", "Curves")
    if not history:
        return tag("section", heading, note("There is no record yet."), id="curves")
    tables = {k: v for record in history for k, v in record.items() if isinstance(v, list)}
    keys = _numbers(history)
    rows = ([number(record[key]) if key in record else "" for key in keys] for record in history)
    noun = "epoch" if unit_of(history) == "epoch" else "record"
    figures = itertools.starmap(_figure, _curves(history, step_values).items())
    return tag(
        "section",
        heading,
        note(f"Training scores are means over the {noun}; validation scores are from its end."),
        tag("div", *figures, class_="charts"),
        folded(f"The scores of {counted(len(history), noun)}", table(keys, rows)),
        *itertools.starmap(_last_table, tables.items()),
        id="curves",
    )


def unit_of(history: History) -> str:
    return "epoch" if all("epoch" in record for record in history[:1]) else "step"


def line_of(history: History, key: str, unit: str) -> _plots.Line:
    """A record without the score is passed over; one where it is not finite leaves a gap."""
    points = [(record[unit], float(record[key])) for record in history if key in record]
    places, values = np.reshape(points, (-1, 2)).T
    return places, np.where(np.isfinite(values), values, np.nan)


def _numbers(history: History) -> list[str]:
    """The keys of the entries that are one number, and no table."""
    items = (item for record in history for item in record.items())
    return list(dict.fromkeys(key for key, value in items if not isinstance(value, list)))


def _last_table(name: str, values: list[Any]) -> Element:
    array = np.atleast_2d(values)
    if array.ndim > 2 or array.size > _MOST_CELLS:
        return note(f"{name} has shape {np.shape(values)}; its values are in metrics.jsonl.")
    rows = ([str(index), *map(number, row)] for index, row in enumerate(array.tolist()))
    return folded(f"The last {name}", table(["", *map(str, range(array.shape[1]))], rows))


def _curves(history: History, step_values: Mapping[str, np.ndarray]) -> dict[str, _plots.Curve]:
    keys, unit = _numbers(history), unit_of(history)
    names = dict.fromkeys(key.removeprefix("validation_") for key in keys if key not in _COUNTERS)
    turns = [
        (before[unit] + after[unit]) / 2
        for before, after in itertools.pairwise(history)
        if before.get("stage") != after.get("stage")
    ]
    ends, places = ([0, *(record[key] for record in history)] for key in ("step", unit))

    def batches(values: np.ndarray) -> _plots.Line:
        values = np.asarray(values, np.float64)[: ends[-1]]
        return np.interp(np.arange(1, len(values) + 1), ends, places), values

    return {
        name: _plots.Curve(
            training=line_of(history, name, unit),
            validation=line_of(history, f"validation_{name}", unit),
            batches=batches(step_values[name]) if name in step_values else None,
            turns=turns,
            unit=unit,
            end=places[-1],
        )
        for name in names
    }


def _figure(name: str, curve: _plots.Curve) -> Element:
    remarks = ["logarithmic scale"] if curve.is_logarithmic else []
    if missing := sum(
        int(np.isnan(values).sum()) for _, values in (curve.training, curve.validation)
    ):
        remarks.append(f"{counted(missing, 'score')} NaN or infinite, and not drawn")
    return tag(
        "figure",
        tag("figcaption", tag("b", name), " ", tag("span", "; ".join(remarks), class_="note")),
        image(_plots.curve(curve), "image/svg+xml", alt=f"{name} by {curve.unit}"),
    )


def _confusion_section(answers: Answers) -> Element:
    names, count = answers.classes, len(answers.classes)
    answered = answers.predictions != NO_ANSWER
    cells = answers.labels[answered] * count + answers.predictions[answered]
    parts = [tag("h2", "Confusion matrix")]
    if not answered.all():
        silent = counted(int((~answered).sum()), "example")
        parts.append(note(f"The outputs are NaN for {silent}: counted as wrong, and not shown."))
    if count <= _MOST_IN_A_MAP:
        matrix = np.bincount(cells, minlength=count**2).reshape(count, count)
        shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    if count <= _MOST_IN_A_TABLE:
        parts.append(note("A row is a true class, and a column a predicted one."))
        parts.append(scrolling(_matrix(names, matrix, shares)))
    else:
        if count <= _MOST_IN_A_MAP:
            svg = _plots.heat_map(shares)
            parts.append(image(svg, "image/svg+xml", alt="confusion matrix", class_="map"))
        parts += _pairs(names, cells)
    parts.append(folded("The scores of each class", _class_scores(answers)))
    return tag("section", *parts, id="confusion")


def _mistakes_section(answers: Answers) -> Element:
    heading, is_wrong = tag("h2", "Most confident mistakes"), answers.predictions != answers.labels
    mistakes = np.flatnonzero(is_wrong & (answers.predictions != NO_ANSWER))
    if not mistakes.size:
        text = "No mistakes but the outputs that are NaN." if is_wrong.any() else "No mistakes."
        return tag("section", heading, note(text), id="mistakes")
    rows = mistakes[np.argsort(-answers.log_odds[mistakes], kind="stable")[:_MOST_MISTAKES]]
    facts = [
        (
            str(row),
            answers.classes[answers.labels[row]],
            answers.classes[answers.predictions[row]],
            f"{np.exp(-np.logaddexp(0, -answers.log_odds[row])):.2%}",
        )
        for row in rows
    ]
    images = [
        np.asarray(leaf)
        for leaf in jax.tree.leaves(answers.examples.read(rows)[0])
        if leaf.ndim == 4 and leaf.shape[3] in (1, 3, 4)
    ]
    if images:
        cards = map(_card, _plots.thumbnails(images[0]), facts)
        shown = tag("div", *cards, class_="cards")
    else:
        shown = table(("example", "label", "predicted", "confidence"), facts)
    text = f"{len(rows)} of {counted(len(mistakes), 'mistake')}. Examples are counted from 0."
    return tag("section", heading, note(text), shown, id="mistakes")


def _card(png: bytes, facts: tuple[str, str, str, str]) -> Element:
    row, label, predicted, confidence = facts
    caption = tag(
        "figcaption",
        tag("div", "predicted ", tag("b", predicted)),
        tag("div", "label ", tag("b", label)),
        tag("div", f"{confidence} · #{row}", class_="note"),
    )
    return tag("figure", image(png, "image/png", alt=f"example {row}"), caption)


def _matrix(names: tuple[str, ...], matrix: np.ndarray, shares: np.ndarray) -> Element:
    def cell(row: int, column: int) -> Element:
        if not matrix[row, column]:
            return tag("td", "0", class_="none")
        color = "0 114 178" if row == column else "213 94 0"
        return tag(
            "td",
            f"{matrix[row, column]:,}",
            style=f"background: rgb({color} / {0.6 * shares[row, column] ** 0.4:.2f})",
            title=f"{names[row]} → {names[column]}: {shares[row, column]:.2%}",
        )

    def header(name: str, scope: str) -> Element:
        return tag("th", tag("span", name), scope=scope, title=name)

    head = tag("tr", tag("td"), *(header(name, "col") for name in names))
    rows = [
        tag("tr", header(name, "row"), *(cell(row, column) for column in range(len(names))))
        for row, name in enumerate(names)
    ]
    style = "matrix turned" if max(map(len, names)) > _LONGEST_LEVEL_NAME else "matrix"
    return tag("table", tag("thead", head), tag("tbody", *rows), class_=style)


def _pairs(names: tuple[str, ...], cells: np.ndarray) -> list[Element]:
    """The largest cells off the diagonal."""
    count = len(names)
    wrong, sizes = np.unique(cells[cells // count != cells % count], return_counts=True)
    rows = [
        (names[wrong[place] // count], names[wrong[place] % count], f"{sizes[place]:,}")
        for place in np.argsort(-sizes, kind="stable")[:_MOST_PAIRS]
    ]
    header = ("label", "predicted", "examples")
    return [tag("h3", "Most often confused"), table(header, rows)] if rows else []


def _class_scores(answers: Answers) -> Element:
    labels, predictions = answers.labels, answers.predictions
    present, predicted, right = (
        np.bincount(values, minlength=len(answers.classes))
        for values in (labels, predictions[predictions != NO_ANSWER], labels[labels == predictions])
    )
    rows = [
        (
            str(index),
            answers.classes[index],
            f"{present[index]:,}",
            *(f"{right[index] / n[index]:.2%}" if n[index] else "" for n in (present, predicted)),
        )
        for index in np.flatnonzero(present + predicted)
    ]
    return table(("number", "class", "examples", "recall", "precision"), rows)


def _manifest_section(manifest: dict[str, Any]) -> Element:
    """It goes by no list of fields, so it shows the manifest of any version."""
    parts, rest = [tag("h2", "Manifest")], {}
    manifest.pop("probes", None)  # Mere digits.
    for name, value in manifest.items():
        if value and isinstance(value, dict | list):
            parts += [tag("h3", name), tag("div", _json_element(value))]
        else:
            rest[name] = value
    parts += [tag("h3", "other"), tag("div", _json_element(rest))]
    return tag("section", *parts, id="manifest")


def _json_element(value: Any) -> Content:
    if value and isinstance(value, dict):
        pairs = ((tag("dt", name), tag("dd", _json_element(part))) for name, part in value.items())
        return tag("dl", *(element for pair in pairs for element in pair))
    if value and isinstance(value, list) and all(isinstance(row, dict) for row in value):
        header = list(dict.fromkeys(name for row in value for name in row))
        rows = table(
            header, ([_json_element(row.get(name, "")) for name in header] for row in value)
        )
        return rows if len(value) <= _MOST_OPEN_ROWS else folded(f"{len(value):,} rows", rows)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
