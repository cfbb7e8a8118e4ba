"""Charts of a history and grids of images, as SVG or PNG.

An SVG holds none of the user's text. That stays in the page, where every script has a font.
"""

import contextlib
import io
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from purenet.text import printable, sharing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

History = list[dict[str, Any]]
StepValues = Mapping[str, np.ndarray]
# Okabe and Ito's, which are told apart with any color vision.
_COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_MOST_BATCHES, _STRETCHES = 2000, 400  # More batches are drawn as so many stretches.
_MOST_MARKERS = 40
_PANELS_ACROSS = 3
_THUMBNAIL_SIDE, _TILE_SIDE, _TILES_ACROSS = 160, 84, 10


def unit_of(history: History) -> str:
    return "epoch" if all("epoch" in record for record in history[:1]) else "step"


def scalar_keys(history: History) -> list[str]:
    keys = (key for record in history for key in record if not isinstance(record[key], list))
    return list(dict.fromkeys(keys))


def curve_names(history: History) -> list[str]:
    """Returns the scores that get a chart, which a validation score shares with its namesake."""
    keys = (key for key in scalar_keys(history) if key not in ("epoch", "step", "stage"))
    return list(dict.fromkeys(key.removeprefix("validation_") for key in keys))


def curve(history: History, step_values: StepValues, name: str) -> bytes:
    """Returns an SVG of one score of one run."""
    with _figure(4.6, 3.3) as figure:
        _draw(figure.subplots(), history, step_values, name)
        figure.legend(
            loc="outside upper center", ncols=4, frameon=False, fontsize=9, columnspacing=1
        )
        return _svg(figure)


def panels(history: History, step_values: StepValues, title: str) -> bytes:
    """Returns a PNG of all the scores of one run."""
    names = curve_names(history)
    shared = sharing()
    entries: dict[str, Any] = {}  # Of the legend, which all panels share.
    across = min(max(len(names), 1), _PANELS_ACROSS)
    down = max(-(-len(names) // across), 1)
    with _figure(max(10, 4.5 * across), 0.7 + 3.5 * down) as figure, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The page has the text in any script.
        lines = (textwrap.fill(printable(shared(t)), 110, max_lines=3) for t in title.split("\n"))
        figure.suptitle("\n".join(lines), fontsize=11, parse_math=False)
        for number, name in enumerate(names, 1):
            _draw(axes := figure.add_subplot(down, across, number), history, step_values, name)
            axes.set_ylabel(printable(shared(name)), parse_math=False)
            handles, labels = axes.get_legend_handles_labels()
            entries.update(zip(labels, handles, strict=True))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=130)
    return file.getvalue()


def pen(index: int) -> tuple[str, str]:
    """Returns the color and the dashes of a line among many. CSS and Matplotlib know both."""
    return _COLORS[index % len(_COLORS)], ("solid", "dashed", "dotted")[index // len(_COLORS) % 3]


def compared(groups: Sequence[Sequence[History]], name: str, unit: str) -> bytes:
    """Returns an SVG of one score, with the mean and the range of each group of runs."""
    with _figure(4.6, 3.1) as figure:
        axes = figure.subplots()
        for index, histories in enumerate(groups):
            found: dict[float, list[float]] = {}
            for place, value in _points([*itertools.chain(*histories)], name, unit):
                found.setdefault(place, []).append(value)
            rows = [(place, np.mean(v), np.min(v), np.max(v)) for place, v in sorted(found.items())]
            places, mean, low, high = np.reshape(rows, (-1, 4)).T
            color, dashes = pen(index)
            axes.fill_between(places, low, high, color=color, alpha=0.15, lw=0)
            _plot(axes, places, mean, color=color, ls=dashes, marker="o", ms=3)
        _frame(axes, unit, max(run[-1][unit] for runs in groups for run in runs), may_be_log=True)
        return _svg(figure)


def heat_map(shares: np.ndarray) -> bytes:
    """Returns an SVG of a confusion matrix whose rows sum to 1, by class number."""
    from matplotlib import colors, ticker

    with _figure(5.6, 4.8) as figure:
        axes = figure.subplots(subplot_kw={"xlabel": "predicted class", "ylabel": "true class"})
        # On a linear scale, rare confusions would vanish beside the diagonal.
        scale = colors.PowerNorm(0.5, vmin=0, vmax=1)
        image = axes.imshow(shares, cmap="Blues", norm=scale, interpolation="none")
        figure.colorbar(image, format=ticker.PercentFormatter(1), label="share of the true class")
        return _svg(figure)


def _draw(axes: "Axes", history: History, step_values: StepValues, name: str) -> None:
    blue, red, *_ = _COLORS
    unit = unit_of(history)
    ends = [0, *(record["step"] for record in history)]
    places = [0, *(record[unit] for record in history)]
    values = np.asarray(step_values.get(name, ()), np.float64)[: ends[-1]]
    steps = np.interp(np.arange(1, len(values) + 1), ends, places)
    if len(values) > _MOST_BATCHES:
        # The minimum and maximum of each stretch, so that thinning loses no spike.
        starts = np.linspace(0, len(values), _STRETCHES, endpoint=False).astype(int)
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        axes.fill_between(steps[starts], low, high, color=blue, alpha=0.2, lw=0, label="batches")
    elif len(values):
        axes.plot(steps, values, color=blue, alpha=0.25, lw=0.8, label="batches")
    if points := _points(history, name, unit):
        _plot(axes, *np.transpose(points), label="training", color=blue, marker="o", ms=4)
    if points := _points(history, f"validation_{name}", unit):
        _plot(axes, *np.transpose(points), label="validation", color=red, ls="--", marker="s", ms=4)
    label: str | None = "next optimizer"
    for before, after in itertools.pairwise(history):
        if before.get("stage") != after.get("stage"):
            axes.axvline((before[unit] + after[unit]) / 2, color="0.4", ls=":", lw=1, label=label)
            label = None
    _frame(axes, unit, places[-1], may_be_log=name in step_values)


def _points(history: History, key: str, unit: str) -> list[tuple[float, float]]:
    """A record without the score is passed over; one where it is not finite leaves a gap."""
    points = ((record[unit], float(record[key])) for record in history if key in record)
    return [(place, value if np.isfinite(value) else np.nan) for place, value in points]


def _plot(axes: "Axes", places: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """Marks all of a few points, and of many only those that no line reaches."""
    finite = np.pad(np.isfinite(values), 1)
    marked = (len(values) <= _MOST_MARKERS) | ~(finite[:-2] | finite[2:])
    axes.plot(places, values, markevery=marked, **style)


def _frame(axes: "Axes", unit: str, end: float, *, may_be_log: bool) -> None:
    from matplotlib import ticker

    low, high = axes.dataLim.intervaly
    if not low <= high:  # Nothing is finite.
        axes.set_yticks([])
    elif may_be_log and 0 < 30 * low < high:
        axes.set(yscale="log", ylabel="logarithmic scale")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(xlabel=unit, xlim=(0, end * 1.04))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator["Figure"]:
    """Makes a figure that needs no display, and that neither a user's style nor chance changes."""
    from matplotlib import figure, style

    with style.context(["default", {"svg.hashsalt": "purenet"}]):
        yield figure.Figure(figsize=(width, height), layout="constrained")


def _svg(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def thumbnails(images: np.ndarray) -> list[bytes]:
    """Returns a small PNG of each. images: (count, height, width, 1, 3 or 4)."""
    return [_png(pixels, _THUMBNAIL_SIDE) for pixels in _as_bytes(images)]


def contact_sheet(images: Any) -> bytes:
    """Returns a PNG of the images in reading order, ten a row, magnified by a whole factor."""
    tiles = _as_bytes(np.asarray(images))
    factor, across = max(_TILE_SIDE // max(tiles.shape[1:3]), 1), min(len(tiles), _TILES_ACROSS)
    gaps = (0, -len(tiles) % across), (1, 1), (1, 1), (0, 0)
    tiles = np.pad(tiles.repeat(factor, 1).repeat(factor, 2), gaps, constant_values=128)
    return _png(np.vstack([np.hstack(row) for row in tiles.reshape(-1, across, *tiles.shape[1:])]))


def _as_bytes(images: np.ndarray) -> np.ndarray:
    """Values outside [0, 1] are stretched to fit."""
    values = images / 255 if images.dtype == np.uint8 else images.astype(np.float32)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return np.round((values - low) / (high - low) * 255).astype(np.uint8)


def _png(pixels: np.ndarray, side: int | None = None) -> bytes:
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if side is not None:
        image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()
