"""The drawings. No user's text is drawn: it stays in the page, where any script has a font."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_TRAINING_COLOR, _VALIDATION_COLOR = "#0072B2", "#D55E00"  # Told apart with any color vision.
_MOST_BATCHES, _STRETCHES, _MOST_MARKERS = 2000, 400, 40
_LARGEST_SIDE = 160

Line = tuple[np.ndarray, np.ndarray]


def curves(
    training: Line, validation: Line, batches: Line | None, turns: Sequence[float], last_epoch: int
) -> tuple[bytes, bool]:
    """An SVG of one measure by epoch, and whether its scale is logarithmic."""
    from matplotlib import ticker

    with _figure(4.6, 3.3) as figure:
        axes = figure.subplots()
        if batches is not None and len(batches[0]) > _MOST_BATCHES:
            band = _envelope(*batches)
            axes.fill_between(*band, color=_TRAINING_COLOR, alpha=0.2, lw=0, label="batches")
        elif batches is not None:
            axes.plot(*batches, color=_TRAINING_COLOR, alpha=0.25, lw=0.8, label="batches")
        for (epochs, values), label, style, color in (
            (training, "training", "o-", _TRAINING_COLOR),
            (validation, "validation", "s--", _VALIDATION_COLOR),
        ):
            if len(epochs):
                finite = np.pad(np.isfinite(values), 1)
                marked = (len(epochs) <= _MOST_MARKERS) | ~(finite[:-2] | finite[2:])
                axes.plot(epochs, values, style, color=color, ms=4, markevery=marked, label=label)
        for index, turn in enumerate(turns):
            axes.axvline(turn, color="0.4", ls=":", lw=1, label=None if index else "next optimizer")

        values = np.concatenate([line[1] for line in (training, validation, batches) if line])
        values = values[np.isfinite(values)]
        logarithmic = bool(batches and values.size and 0 < 30 * values.min() < values.max())
        if logarithmic:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        elif values.size:
            axes.ticklabel_format(axis="y", useOffset=False)
        else:
            axes.set_yticks([])
        axes.set(xlabel="epoch", xlim=(0, last_epoch * 1.04))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.legend(
            loc="outside upper center", ncols=4, frameon=False, fontsize=9, columnspacing=1
        )
        return _svg(figure), logarithmic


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


def thumbnails(pictures: np.ndarray) -> list[bytes]:
    """PNGs of (count, height, width, 1, 3 or 4). Values outside [0, 1] are stretched to fit."""
    from PIL import Image

    values = pictures / 255 if pictures.dtype == np.uint8 else pictures.astype(np.float32)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), 1)
    files = []
    for pixels in np.round((values - low) / (high - low) * 255).astype(np.uint8):
        image, file = (
            Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels),
            io.BytesIO(),
        )
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        image.save(file, "png")
        files.append(file.getvalue())
    return files


def _envelope(places: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The least and the most of each stretch, so that thinning loses no spike."""
    starts = np.linspace(0, len(values), _STRETCHES, endpoint=False).astype(int)
    return places[starts], np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator[Any]:
    """A figure that needs no display, and that neither the user's style nor chance changes."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", {"svg.hashsalt": "purenet"}]):
        yield Figure(figsize=(width, height), layout="constrained")


def _svg(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
