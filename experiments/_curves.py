"""The picture of the learning curves."""

import io
import textwrap
from typing import Any

import numpy as np

import purenet as pn

_TRAIN_COLOR, _HELD_OUT_COLOR = "#0072B2", "#D55E00"  # Told apart with any color vision.
_MOST_MARKERS = 40


def draw(result: pn.Result, title: str, held_out: str) -> bytes:
    """Loss, and accuracy if there is one, as a PNG. `held_out` names the validation data."""
    # Imported late, so that --help is quick. A bare Figure needs no display.
    from matplotlib import ticker
    from matplotlib.figure import Figure

    history = result.history
    names = [name for name in ("loss", "accuracy") if name in history[0]]
    figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
    lines = (textwrap.fill(line, 110, max_lines=3) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontsize=11, parse_math=False)
    panels = figure.subplots(1, len(names), sharex=True, squeeze=False)[0]
    loss = panels[0]

    positions = np.arange(1, len(result.step_losses) + 1) / history[0]["step"]
    loss.plot(positions, result.step_losses, color=_TRAIN_COLOR, alpha=0.25, lw=0.7, label="batch")
    for axes, name in zip(panels, names, strict=True):
        _plot(axes, history, name, "o-", _TRAIN_COLOR, "training, mean of the epoch")
        label = f"{held_out}, after the epoch"
        _plot(axes, history, f"validation_{name}", "s--", _HELD_OUT_COLOR, label)
        for number, turn in enumerate(result.turns):
            label = "" if number else "next learning rate"
            axes.axvline(turn["epoch"] - 1, color="0.4", linestyle=":", label=label)
        axes.set(xlabel="epoch", ylabel=name, xlim=(0, history[-1]["epoch"] * 1.04))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    if result.step_losses.max() > 10 * max(history[-1]["loss"], 1e-30):
        loss.set_yscale("log", nonpositive="mask")
        loss.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    for accuracy in panels[1:]:
        accuracy.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    figure.legend(*loss.get_legend_handles_labels(), loc="outside lower center", ncols=4)

    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _plot(
    axes: Any, history: list[dict[str, Any]], key: str, style: str, color: str, label: str
) -> None:
    epochs, values = zip(*((r["epoch"], r[key]) for r in history if key in r), strict=True)
    size = 5 if len(history) <= _MOST_MARKERS else 0
    axes.plot(epochs, values, style, color=color, markersize=size, label=label)
