"""The picture of the learning curves."""

import io

import numpy as np

import purenet as pn

_TRAIN_COLOR, _TEST_COLOR = "#0072B2", "#D55E00"  # Told apart with any color vision.


def draw(result: pn.Result, title: str) -> bytes:
    """Loss and accuracy by epoch, as a PNG. The validation data was the test set."""
    # Imported late, so that --help is quick. A bare Figure needs no display.
    from matplotlib import ticker
    from matplotlib.figure import Figure

    history = result.history
    epochs = [record["epoch"] for record in history]
    figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    loss, accuracy = figure.subplots(1, 2, sharex=True)

    positions = np.arange(1, len(result.step_losses) + 1) / history[0]["step"]
    loss.plot(positions, result.step_losses, color=_TRAIN_COLOR, alpha=0.25, lw=0.7, label="batch")
    for axes, name in ((loss, "loss"), (accuracy, "accuracy")):
        for key, label, style, color in (
            (name, "training, mean of the epoch", "o-", _TRAIN_COLOR),
            (f"validation_{name}", "test, after the epoch", "s--", _TEST_COLOR),
        ):
            values = [record[key] for record in history]
            axes.plot(epochs, values, style, color=color, markersize=5, label=label)
        axes.set(xlabel="epoch", ylabel=name, xlim=(0, epochs[-1] * 1.04))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    if result.step_losses.max() > 10 * max(history[-1]["loss"], 1e-30):
        loss.set_yscale("log", nonpositive="mask")
        loss.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    accuracy.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    figure.legend(*loss.get_legend_handles_labels(), loc="outside lower center", ncols=3)

    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
