"""A classifier's answers for users' files. Names stay text, in a terminal and in a spreadsheet."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence

import numpy as np

from experiments._digits import fitted
from purenet.text import aligned, printable

_SHADES, _WIDEST_DRAWING = " .:-=+*#%@", 36
# A formula starts a cell; where a spreadsheet splits at semicolons, so does what follows one.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    file: str
    row: int | None
    """Which image of a table, from 1."""
    guesses: Sequence[tuple[str, float]]
    """Classes with their confidence, the likeliest first. Empty where there is no answer."""
    seen: np.ndarray | None = None


def predictions_table(predictions: Sequence[Prediction], top: int, *, drawings: bool) -> str:
    rows = _cells(predictions, top, "{:.2%}")
    if all(prediction.row is None for prediction in predictions):
        rows = [[row[0], *row[2:]] for row in rows]
    numbers = [n for n, name in enumerate(rows[0]) if name.startswith(("row", "confidence"))]
    header, *answers = aligned(rows, right=numbers)
    lines = [header]
    for line, prediction in zip(answers, predictions, strict=True):
        lines.append(line)
        if drawings and prediction.seen is not None:
            lines += _drawing(prediction.seen)
    return "\n".join(lines)


def predictions_csv(predictions: Sequence[Prediction], top: int) -> str:
    text, rows = io.StringIO(), _cells(predictions, top, "{:.6f}")
    csv.writer(text, lineterminator="\n").writerows(map(_no_formula, row) for row in rows)
    return text.getvalue().removesuffix("\n")


def _cells(predictions: Sequence[Prediction], top: int, confidence: str) -> list[list[str]]:
    endings = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    rows = [["file", "row", *(name + end for end in endings for name in ("class", "confidence"))]]
    for prediction in predictions:
        row = [printable(prediction.file), str(prediction.row or "")]
        for name, share in prediction.guesses:
            row += [printable(name), confidence.format(share)]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    return rows


def _no_formula(cell: str) -> str:
    return cell if _NEGATIVE_NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)


def _drawing(image: np.ndarray) -> list[str]:
    """A character is twice as high as wide, so it stands for two pixels."""
    width = min(image.shape[1], _WIDEST_DRAWING)
    height = max(round(image.shape[0] * width / image.shape[1] / 2), 1)
    levels = np.round(fitted(image, (height, width, 1))[..., 0] * (len(_SHADES) - 1)).astype(int)
    edge = f"+{'-' * width}+"
    return [edge, *(f"|{''.join(_SHADES[level] for level in row)}|" for row in levels), edge]
