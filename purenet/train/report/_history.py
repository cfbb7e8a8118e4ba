"""The section on how the scores moved."""

import itertools
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from purenet.train.report import _plots
from purenet.train.report._markup import counted, folded, note, picture, table, tag

History = list[dict[str, Any]]
_COUNTERS = ("epoch", "step", "stage")


def curves_section(history: History, step_losses: np.ndarray) -> Element:
    heading = tag("h2", "Curves")
    if not history:
        return tag("section", heading, note("No epoch has finished yet."), id="curves")
    keys = list(dict.fromkeys(key for record in history for key in record))
    measures = [
        key
        for key in keys
        if key not in _COUNTERS and not (key.startswith("validation_") and key[11:] in keys)
    ]
    figures = [_figure(name, history, step_losses) for name in measures]
    rows = ([number(record[key]) if key in record else "" for key in keys] for record in history)
    return tag(
        "section",
        heading,
        note("Training scores are means over the epoch; validation scores are from its end."),
        tag("div", *figures, class_="charts"),
        folded(f"The scores of {counted(len(history), 'epoch')}", table(keys, rows)),
        id="curves",
    )


def number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{float(value):.5g}"


def _figure(name: str, history: History, step_losses: np.ndarray) -> Element:
    lines = [_line(history, key) for key in (name, f"validation_{name}")]
    missing = sum(int(np.isnan(values).sum()) for _, values in lines)
    turns = [
        before["epoch"] + 0.5
        for before, after in itertools.pairwise(history)
        if before.get("stage") != after.get("stage")
    ]
    batches = _batches(history, step_losses) if name == "loss" else None
    svg, logarithmic = _plots.curves(lines[0], lines[1], batches, turns, history[-1]["epoch"])
    remarks = ["logarithmic scale"] if logarithmic else []
    if missing:
        remarks.append(f"{counted(missing, 'score')} NaN or infinite, and not drawn")
    return tag(
        "figure",
        tag("figcaption", tag("b", name), " ", tag("span", "; ".join(remarks), class_="note")),
        picture(svg, "image/svg+xml", alt=f"{name} by epoch"),
    )


def _line(history: History, key: str) -> _plots.Line:
    """An epoch without the score is passed over; one where it is not finite leaves a gap."""
    points = [(record["epoch"], float(record[key])) for record in history if key in record]
    epochs, values = np.reshape(points, (-1, 2)).T
    return epochs, np.where(np.isfinite(values), values, np.nan)


def _batches(history: History, step_losses: np.ndarray) -> _plots.Line:
    ends, epochs = ([0, *(record[key] for record in history)] for key in ("step", "epoch"))
    losses = np.asarray(step_losses, np.float64)[: ends[-1]]
    return np.interp(np.arange(1, len(losses) + 1), ends, epochs), losses
