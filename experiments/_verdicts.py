"""How `predict` writes its answers. Names stay text, in a terminal and in a spreadsheet."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image
from rich.cells import cell_len

from experiments._pictures import fitted
from purenet.text import printable

_SHADES = " .:-=+*#%@"
_WIDEST_DRAWING, _TILE_SIDE, _TILES_ACROSS = 36, 84, 10
# A formula starts a cell; where a spreadsheet splits at semicolons, so does what follows one.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    file: str
    row: int | None
    """Which picture of a table, from 1."""
    guesses: Sequence[tuple[str, float]]
    """Classes with their confidence, the likeliest first. Empty where there is no answer."""
    seen: np.ndarray | None = None


def as_table(verdicts: Sequence[Verdict], top: int, *, drawings: bool) -> str:
    rows = _cells(verdicts, top, "{:.2%}")
    if all(verdict.row is None for verdict in verdicts):
        rows = [[row[0], *row[2:]] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    to_the_right = [name.startswith(("row", "confidence")) for name in rows[0]]
    lines = []
    for row, verdict in zip(rows, [None, *verdicts], strict=True):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(row, gaps, to_the_right, strict=True)
        lines.append("  ".join(gap + c if right else c + gap for c, gap, right in cells).rstrip())
        if drawings and verdict is not None and verdict.seen is not None:
            lines += _drawing(verdict.seen)
    return "\n".join(lines) + "\n"


def as_csv(verdicts: Sequence[Verdict], top: int) -> str:
    text = io.StringIO()
    rows = _cells(verdicts, top, "{:.6f}")
    csv.writer(text, lineterminator="\n").writerows(map(_no_formula, row) for row in rows)
    return text.getvalue()


def as_png(pictures: Sequence[np.ndarray]) -> bytes:
    """The pictures in reading order, magnified by a whole factor."""
    height, width, channels = pictures[0].shape
    factor, across = max(_TILE_SIDE // max(height, width), 1), min(len(pictures), _TILES_ACROSS)
    height, width = height * factor + 2, width * factor + 2
    sheet = np.full((-(-len(pictures) // across) * height, across * width, channels), 128, np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // across * height, index % across * width
        tile = np.round(picture * 255).repeat(factor, 0).repeat(factor, 1)
        sheet[top + 1 : top + height - 1, left + 1 : left + width - 1] = tile
    file = io.BytesIO()
    Image.fromarray(sheet[..., :3] if channels >= 3 else sheet[..., 0]).save(file, "png")
    return file.getvalue()


def _cells(verdicts: Sequence[Verdict], top: int, confidence: str) -> list[list[str]]:
    endings = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    rows = [["file", "row", *(name + end for end in endings for name in ("class", "confidence"))]]
    for verdict in verdicts:
        row = [printable(verdict.file), str(verdict.row or "")]
        for name, share in verdict.guesses:
            row += [printable(name), confidence.format(share)]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    return rows


def _no_formula(cell: str) -> str:
    return cell if _NEGATIVE_NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)


def _drawing(picture: np.ndarray) -> list[str]:
    """A character is twice as high as wide, so it stands for two pixels."""
    width = min(picture.shape[1], _WIDEST_DRAWING)
    height = max(round(picture.shape[0] * width / picture.shape[1] / 2), 1)
    levels = np.round(fitted(picture, (height, width, 1))[..., 0] * (len(_SHADES) - 1)).astype(int)
    edge = f"+{'-' * width}+"
    return [edge, *(f"|{''.join(_SHADES[level] for level in row)}|" for row in levels), edge]
