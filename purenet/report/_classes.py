"""The sections on what a classifier gets right and wrong."""

import dataclasses
from xml.etree.ElementTree import Element

import jax
import numpy as np

from purenet.core import Examples
from purenet.report import _plots
from purenet.report._markup import counted, folded, note, picture, scrolling, table, tag
from purenet.report._sheets import thumbnails

NO_ANSWER = -1
_MOST_IN_A_TABLE, _MOST_IN_A_MAP = 26, 1000
_MOST_PAIRS, _MOST_MISTAKES = 10, 24
_LONGEST_LEVEL_NAME = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Answers:
    """What a classifier answers to each example."""

    examples: Examples
    classes: tuple[str, ...]
    labels: np.ndarray
    guesses: np.ndarray
    """`NO_ANSWER` where the outputs hold NaN."""
    log_odds: np.ndarray
    """Of each guess against all other classes. It still ranks where probabilities round to 1."""

    def mistakes(self) -> np.ndarray:
        """The examples with a wrong answer, the most confident first."""
        rows = np.flatnonzero((self.guesses != self.labels) & (self.guesses != NO_ANSWER))
        return rows[np.argsort(-self.log_odds[rows], kind="stable")]

    def confidence(self, row: int) -> float:
        return float(np.exp(-np.logaddexp(0, -self.log_odds[row])))


def confusion_section(answers: Answers) -> Element:
    names, count = answers.classes, len(answers.classes)
    answered = answers.guesses != NO_ANSWER
    cells = answers.labels[answered] * count + answers.guesses[answered]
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
            parts.append(picture(svg, "image/svg+xml", alt="confusion matrix", class_="map"))
        parts += _pairs(names, cells)
    parts.append(folded("The scores of each class", _class_scores(answers)))
    return tag("section", *parts, id="confusion")


def mistakes_section(answers: Answers) -> Element:
    heading, mistakes = tag("h2", "Most confident mistakes"), answers.mistakes()
    if not mistakes.size:
        perfect = (answers.guesses == answers.labels).all()
        text = "No mistakes." if perfect else "No mistakes but the outputs that are NaN."
        return tag("section", heading, note(text), id="mistakes")
    rows = mistakes[:_MOST_MISTAKES]
    facts = [
        (
            str(row),
            answers.classes[answers.labels[row]],
            answers.classes[answers.guesses[row]],
            percent(answers.confidence(row)),
        )
        for row in rows
    ]
    pictures = [
        np.asarray(leaf)
        for leaf in jax.tree.leaves(answers.examples.read(rows)[0])
        if leaf.ndim == 4 and leaf.shape[3] in (1, 3, 4)
    ]
    if pictures:
        cards = map(_card, thumbnails(pictures[0]), facts)
        shown = tag("div", *cards, class_="cards")
    else:
        shown = table(("example", "label", "predicted", "confidence"), facts)
    text = f"{len(rows)} of {counted(len(mistakes), 'mistake')}. Examples are counted from 0."
    return tag("section", heading, note(text), shown, id="mistakes")


def percent(share: float) -> str:
    return f"{share:.2%}"


def _card(png: bytes, facts: tuple[str, str, str, str]) -> Element:
    row, label, guess, confidence = facts
    caption = tag(
        "figcaption",
        tag("div", "predicted ", tag("b", guess)),
        tag("div", "label ", tag("b", label)),
        tag("div", f"{confidence} · #{row}", class_="note"),
    )
    return tag("figure", picture(png, "image/png", alt=f"example {row}"), caption)


def _matrix(names: tuple[str, ...], matrix: np.ndarray, shares: np.ndarray) -> Element:
    def cell(row: int, column: int) -> Element:
        if not matrix[row, column]:
            return tag("td", "0", class_="none")
        color = "0 114 178" if row == column else "213 94 0"
        return tag(
            "td",
            f"{matrix[row, column]:,}",
            style=f"background: rgb({color} / {0.6 * shares[row, column] ** 0.4:.2f})",
            title=f"{names[row]} → {names[column]}: {percent(shares[row, column])}",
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
    labels, guesses = answers.labels, answers.guesses
    present, predicted, right = (
        np.bincount(values, minlength=len(answers.classes))
        for values in (labels, guesses[guesses != NO_ANSWER], labels[labels == guesses])
    )
    rows = [
        (
            str(index),
            answers.classes[index],
            f"{present[index]:,}",
            *(percent(right[index] / n[index]) if n[index] else "" for n in (present, predicted)),
        )
        for index in np.flatnonzero(present + predicted)
    ]
    return table(("number", "class", "examples", "recall", "precision"), rows)
