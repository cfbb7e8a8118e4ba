"""The page about one run: its headline, curves, a classifier's mistakes, and the manifest."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from purenet.core import Examples
from purenet.report import _html, _plots
from purenet.report._html import Content, counted, folded, image, note, number, section, table, tag
from purenet.report._plots import History, StepValues
from purenet.runs import Run
from purenet.text import classes_in, without_secrets

NO_ANSWER = -1
_MOST_TILES = 4  # Of scores in the headline.
_MOST_CELLS = 2500  # Of a score that is an array.
_MOST_OPEN_ROWS = 8  # A longer table of the manifest is folded.
_MOST_IN_A_TABLE, _MOST_IN_A_MAP = 26, 1000  # Classes of a confusion matrix.
_MOST_PAIRS, _MOST_MISTAKES = 10, 24
_LONGEST_LEVEL_NAME = 4  # Longer names of classes are turned upright.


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
    """Returns the HTML file. `answers` may be a text that says why the model is no classifier."""
    parts: list[Content] = [tag("header", *_headline(run, answers), id="headline")]
    parts.append(section("curves", "Curves", *_curves(run.history, run.step_values)))
    for name, batch in pictures.items():
        sheet = image(_plots.contact_sheet(batch), name, class_="sheet")
        parts.append(tag("section", tag("h2", name), sheet, class_="pictures"))
    classes = classes_in(run.manifest)
    if isinstance(answers, Answers):
        classes += answers.classes
        parts.append(section("confusion", "Confusion matrix", *_confusion(answers)))
        parts.append(section("mistakes", "Most confident mistakes", *_mistakes(answers)))
    elif answers is not None:
        parts.append(note(f"There is no confusion matrix, since {answers}."))
    parts.append(section("manifest", "Manifest", *_manifest(without_secrets(run.manifest))))
    return _html.page(title, parts, classes)


def result_html(history: History, step_values: StepValues, scores: Mapping[str, float]) -> str:
    """Returns a result's scores and curves, for a notebook."""
    figures = table(scores, [map(number, scores.values())])
    return _html.in_notebook(figures, *_curves(history, step_values))


def _noun(history: History) -> str:
    return "epoch" if _plots.unit_of(history) == "epoch" else "record"


def _headline(run: Run, answers: Answers | str | None) -> Iterator[Content]:
    history, noun = run.history, _noun(run.history)
    figures: dict[str, str] = {}
    if isinstance(answers, Answers):
        accuracy = np.mean(answers.labels == answers.predictions)
        figures[f"accuracy on {counted(len(answers.labels), 'example')}"] = f"{accuracy:.2%}"
    last = {k: v for record in history for k, v in record.items() if isinstance(v, float)}
    losses = {name: last[name] for name in ("loss", "validation_loss") if name in last}
    for name, value in list((losses or last).items())[:_MOST_TILES]:
        label = "training loss" if name == "loss" else name.replace("validation_", "validation ")
        figures[f"last {label}"] = number(value)
    if noun == "epoch":
        figures["epochs"] = number(len(history))
    figures["steps"] = number(history[-1]["step"] if history else 0)
    tiles = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    yield tag("dl", *tiles, class_="tiles")
    if not run.finished:
        yield note("The run has not finished: it is still training, or was broken off.")
        if epochs := run.finished_epochs:
            yield note(f"Its weights are those with which it finished {counted(epochs, noun)}.")
    elif best := run.manifest["result"].get("best_epoch"):
        yield note(f"The run's weights are those of its best {noun}, {best:,}.")


def _curves(history: History, step_values: StepValues) -> Iterator[Content]:
    def figure(name: str) -> Content:
        scores = [record.get(key, 0) for record in history for key in (name, f"validation_{name}")]
        caption = tag("figcaption", tag("b", name))
        if missing := int(np.sum(~np.isfinite(np.array(scores, float)))):
            remark = f" {counted(missing, 'score')} NaN or infinite, and not drawn"
            caption.append(tag("span", remark, class_="note"))
        svg = _plots.curve(history, step_values, name)
        return tag("figure", caption, image(svg, f"{name} by {_plots.unit_of(history)}"))

    if not history:
        yield note("There is no record yet.")
        return
    noun, keys = _noun(history), _plots.scalar_keys(history)
    yield note(f"Training scores are means over the {noun}; validation scores are from its end.")
    yield tag("div", *map(figure, _plots.curve_names(history)), class_="charts")
    rows = ([number(record.get(key)) for key in keys] for record in history)
    yield folded(f"The scores of {counted(len(history), noun)}", table(keys, rows))
    arrays = {k: v for record in history for k, v in record.items() if isinstance(v, list)}
    for name, values in arrays.items():
        array = np.atleast_2d(values)
        if array.ndim > 2 or array.size > _MOST_CELLS:
            yield note(f"{name} has shape {np.shape(values)}; its values are in metrics.jsonl.")
        else:
            rows = ([str(index), *map(number, row)] for index, row in enumerate(array.tolist()))
            yield folded(f"The last {name}", table(["", *map(str, range(array.shape[1]))], rows))


def _confusion(answers: Answers) -> Iterator[Content]:
    names, count = answers.classes, len(answers.classes)
    answered = answers.predictions != NO_ANSWER
    labels, predictions = answers.labels[answered], answers.predictions[answered]
    cells = labels * count + predictions
    if not answered.all():
        silent = counted(int((~answered).sum()), "example")
        yield note(f"The outputs are NaN for {silent}: counted as wrong, and not shown.")
    if count <= _MOST_IN_A_MAP:
        matrix = np.bincount(cells, minlength=count**2).reshape(count, count)
        shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
        if count <= _MOST_IN_A_TABLE:
            yield note("A row is a true class, and a column a predicted one.")
            yield _matrix(names, matrix, shares)
        else:
            yield image(_plots.heat_map(shares), "confusion matrix", class_="map")
    wrong, sizes = np.unique(cells[labels != predictions], return_counts=True)
    if count > _MOST_IN_A_TABLE and wrong.size:
        largest = np.argsort(-sizes, kind="stable")[:_MOST_PAIRS]
        pairs = ((*divmod(wrong[place], count), sizes[place]) for place in largest)
        rows = ((names[label], names[guess], f"{size:,}") for label, guess, size in pairs)
        yield tag("h3", "Most often confused")
        yield table(("label", "predicted", "examples"), rows)
    yield folded("The scores of each class", _class_scores(answers))


def _class_scores(answers: Answers) -> Content:
    labels, predictions, count = answers.labels, answers.predictions, len(answers.classes)
    present = np.bincount(labels, minlength=count)
    predicted = np.bincount(predictions[predictions != NO_ANSWER], minlength=count)
    right = np.bincount(labels[labels == predictions], minlength=count)
    rows = []
    for index in np.flatnonzero(present + predicted):
        rates = (f"{right[index] / n:.2%}" if n else "" for n in (present[index], predicted[index]))
        rows.append((str(index), answers.classes[index], f"{present[index]:,}", *rates))
    return table(("number", "class", "examples", "recall", "precision"), rows)


def _matrix(names: tuple[str, ...], matrix: np.ndarray, shares: np.ndarray) -> Content:
    def cell(row: int, column: int) -> Content:
        if not matrix[row, column]:
            return tag("td", "0", class_="none")
        color = "0 114 178" if row == column else "213 94 0"
        share = shares[row, column]
        style = f"background: rgb({color} / {0.6 * share**0.4:.2f})"
        title = f"{names[row]} → {names[column]}: {share:.2%}"
        return tag("td", f"{matrix[row, column]:,}", style=style, title=title)

    def header(index: int, scope: str) -> Content:
        return tag("th", tag("span", names[index]), scope=scope, title=names[index])

    indices = range(len(names))
    rows = ([header(row, "row"), *(cell(row, column) for column in indices)] for row in indices)
    style = "matrix turned" if max(map(len, names)) > _LONGEST_LEVEL_NAME else "matrix"
    return table([tag("td"), *(header(column, "col") for column in indices)], rows, style)


def _mistakes(answers: Answers) -> Iterator[Content]:
    is_wrong = answers.predictions != answers.labels
    mistakes = np.flatnonzero(is_wrong & (answers.predictions != NO_ANSWER))
    if not mistakes.size:
        yield note(
            "No mistakes but the outputs that are NaN." if is_wrong.any() else "No mistakes."
        )
        return
    rows = mistakes[np.argsort(-answers.log_odds[mistakes], kind="stable")[:_MOST_MISTAKES]]
    yield note(f"{len(rows)} of {counted(len(mistakes), 'mistake')}. Examples are counted from 0.")
    facts = []
    for row in rows:
        label = answers.classes[answers.labels[row]]
        guess = answers.classes[answers.predictions[row]]
        confidence = np.exp(-np.logaddexp(0, -answers.log_odds[row]))
        facts.append((str(row), label, guess, f"{confidence:.2%}"))
    leaves = jax.tree.leaves(answers.examples.read(rows)[0])
    if images := [leaf for leaf in leaves if leaf.ndim == 4 and leaf.shape[3] in (1, 3, 4)]:
        yield tag(
            "div", *map(_card, _plots.thumbnails(np.asarray(images[0])), facts), class_="cards"
        )
    else:
        yield table(("example", "label", "predicted", "confidence"), facts)


def _card(png: bytes, facts: tuple[str, str, str, str]) -> Content:
    row, label, guess, confidence = facts
    lines = tag("div", "predicted ", tag("b", guess)), tag("div", "label ", tag("b", label))
    caption = tag("figcaption", *lines, tag("div", f"{confidence} · #{row}", class_="note"))
    return tag("figure", image(png, f"example {row}"), caption)


def _manifest(manifest: dict[str, Any]) -> Iterator[Content]:
    """It goes by no list of fields, so it shows the manifest of any version."""
    manifest.pop("probes", None)  # Mere digits.
    groups = {name: v for name, v in manifest.items() if v and isinstance(v, dict | list)}
    rest = {name: value for name, value in manifest.items() if name not in groups}
    for name, value in [*groups.items(), ("other", rest)]:
        yield tag("h3", name)
        yield tag("div", _json(value))


def _json(value: Any) -> Content:
    if value and isinstance(value, dict):
        pairs = ((tag("dt", name), tag("dd", _json(part))) for name, part in value.items())
        return tag("dl", *(element for pair in pairs for element in pair))
    if value and isinstance(value, list) and all(isinstance(row, dict) for row in value):
        header = list(dict.fromkeys(name for row in value for name in row))
        rows = table(header, ([_json(row.get(name, "")) for name in header] for row in value))
        return rows if len(value) <= _MOST_OPEN_ROWS else folded(f"{len(value):,} rows", rows)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
