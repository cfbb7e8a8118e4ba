"""Charts and grids of images, as SVG or PNG.

An SVG holds none of the user's text. That stays in the page, where every script has a font.
"""

import contextlib
import dataclasses
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from purenet.text import printable, sharing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's, which are told apart with any color vision.
_COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_MOST_BATCHES, _STRETCHES, _MOST_MARKERS, _PANELS_ACROSS = 2000, 400, 40, 3
_THUMBNAIL_SIDE, _TILE_SIDE, _TILES_ACROSS = 160, 84, 10


Line = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curve:
    """One score of one run."""

    training: Line
    validation: Line
    batches: Line | None
    turns: Sequence[float]
    unit: str
    end: int

    @property
    def values(self) -> np.ndarray:
        lines = self.training, self.validation, self.batches
        return np.concatenate([line[1][np.isfinite(line[1])] for line in lines if line])

    @property
    def is_logarithmic(self) -> bool:
        return self.batches is not None and _spans_decades(self.values)


def curve(shown: Curve) -> bytes:
    """An SVG of one score of one run."""
    with _figure(4.6, 3.3) as figure:
        _draw(figure.subplots(), shown)
        figure.legend(
            loc="outside upper center", ncols=4, frameon=False, fontsize=9, columnspacing=1
        )
        return _svg(figure)


def panels(curves: Mapping[str, Curve], title: str) -> bytes:
    """A PNG of all the curves."""
    across = min(max(len(curves), 1), _PANELS_ACROSS)
    down, file, entries = max(-(-len(curves) // across), 1), io.BytesIO(), dict[str, Any]()
    with _figure(max(10, 4.5 * across), 0.7 + 3.5 * down) as figure, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The page has the text in any script.
        shared = sharing()
        lines = (textwrap.fill(printable(shared(t)), 110, max_lines=3) for t in title.split("\n"))
        figure.suptitle("\n".join(lines), fontsize=11, parse_math=False)
        for number, (name, shown) in enumerate(curves.items(), 1):
            _draw(axes := figure.add_subplot(down, across, number), shown)
            axes.set_ylabel(printable(shared(name)), parse_math=False)
            handles, labels = axes.get_legend_handles_labels()
            entries.update(zip(labels, handles, strict=True))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(file, format="png", dpi=130)
    return file.getvalue()


def pen(index: int) -> tuple[str, str]:
    """The color and the dashes of a line among many. CSS and Matplotlib know both."""
    return _COLORS[index % len(_COLORS)], ("solid", "dashed", "dotted")[index // len(_COLORS) % 3]


def compared(bands: Sequence[np.ndarray], unit: str) -> bytes:
    """An SVG. Each band is (4, places): the places, a mean, a minimum and a maximum."""
    with _figure(4.6, 3.1) as figure:
        axes = figure.subplots()
        for index, (places, mean, low, high) in enumerate(bands):
            color, dashes = pen(index)
            axes.fill_between(places, low, high, color=color, alpha=0.15, lw=0)
            axes.plot(
                places, mean, color=color, ls=dashes, marker="o", ms=3, markevery=_marked(mean)
            )
        whole = np.hstack(bands)
        values = whole[2:][np.isfinite(whole[2:])]
        _frame(axes, values, _spans_decades(values), unit, whole[0].max())
        return _svg(figure)


def heat_map(shares: np.ndarray) -> bytes:
    """An SVG of a confusion matrix whose rows sum to 1, by class number."""
    from matplotlib import colors, ticker

    with _figure(5.6, 4.8) as figure:
        axes = figure.subplots()
        # On a linear scale, rare confusions would vanish beside the diagonal.
        scale = colors.PowerNorm(0.5, vmin=0, vmax=1)
        image = axes.imshow(shares, cmap="Blues", norm=scale, interpolation="none")
        axes.set(xlabel="predicted class", ylabel="true class")
        figure.colorbar(image, format=ticker.PercentFormatter(1), label="share of the true class")
        return _svg(figure)


def _draw(axes: "Axes", shown: Curve) -> None:
    batches, (blue, red, *_) = shown.batches, _COLORS
    if batches is not None and len(batches[0]) > _MOST_BATCHES:
        # The minimum and maximum of each stretch, so that thinning loses no spike.
        places, values = batches
        starts = np.linspace(0, len(values), _STRETCHES, endpoint=False).astype(int)
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        axes.fill_between(places[starts], low, high, color=blue, alpha=0.2, lw=0, label="batches")
    elif batches is not None:
        axes.plot(*batches, color=blue, alpha=0.25, lw=0.8, label="batches")
    for (places, values), label, style, color in (
        (shown.training, "training", "o-", blue),
        (shown.validation, "validation", "s--", red),
    ):
        if len(places):
            axes.plot(
                places, values, style, color=color, ms=4, markevery=_marked(values), label=label
            )
    for index, turn in enumerate(shown.turns):
        axes.axvline(turn, color="0.4", ls=":", lw=1, label=None if index else "next optimizer")
    _frame(axes, shown.values, shown.is_logarithmic, shown.unit, shown.end)


def _frame(axes: "Axes", values: np.ndarray, logarithmic: bool, unit: str, end: float) -> None:
    from matplotlib import ticker

    if logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    elif values.size:
        axes.ticklabel_format(axis="y", useOffset=False)
    else:
        axes.set_yticks([])
    axes.set(xlabel=unit, xlim=(0, end * 1.04))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _marked(values: np.ndarray) -> np.ndarray:
    """Which points get a marker: all of a few, and of many those that no line reaches."""
    finite = np.pad(np.isfinite(values), 1)
    return (len(values) <= _MOST_MARKERS) | ~(finite[:-2] | finite[2:])


def _spans_decades(values: np.ndarray) -> bool:
    return bool(values.size and 0 < 30 * values.min() < values.max())


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator["Figure"]:
    """A figure that needs no display, and that neither the user's style nor chance changes."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", {"svg.hashsalt": "purenet"}]):
        yield Figure(figsize=(width, height), layout="constrained")


def _svg(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def thumbnails(images: np.ndarray) -> list[bytes]:
    """A small PNG of each. images: (count, height, width, 1, 3 or 4)."""
    return [_png(pixels, _THUMBNAIL_SIDE) for pixels in _as_bytes(images)]


def contact_sheet(images: Any) -> bytes:
    """A PNG of the images in reading order, ten a row, magnified by a whole factor."""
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

    image, file = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    if side is not None:
        image.thumbnail((side, side))
    image.save(file, "png")
    return file.getvalue()
