"""Draws the README's picture from the tables of docs/benchmarks.md.

Run `python -m scripts.make_speed_chart` after changing them.
"""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_PROCESSOR = "Zen 3"
_OURS, _PEERS = "#0072b2", "#b0b7bd"


def first_table(page: str, heading: str) -> list[list[str]]:
    """Each row's labels and the processor's median, without markup or the rows of ratios."""
    paragraphs = page.split(f"\n## {heading}\n")[1].split("\n\n")
    table = next(text for text in paragraphs if text.startswith("|"))
    header, _, *rows = (
        [cell.strip(" `*") for cell in row.split("|")[1:-1]] for row in table.splitlines()
    )
    column = header.index(_PROCESSOR)
    timed = [row for row in rows if not row[column - 1].startswith("Ratio")]
    return [[*row[:column], row[column].split()[0]] for row in timed]


def panels(page: str) -> dict[str, dict[str, str]]:
    """For each title, the contenders' times."""
    times = {"Seconds of training to 99%": {r[0]: r[1] for r in first_table(page, "Time to 99%")}}
    for recipe, contender, median in first_table(page, "The training step"):
        if recipe:
            panel = times[f"Milliseconds a step of {recipe}"] = {}
        panel[contender] = median
    return times


def main() -> None:
    times = panels((DOCS / "benchmarks.md").read_text())
    # Text stays text, and the file changes only when a figure does.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "purenet", "font.size": 9})
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    rows = figure.subplots(len(times), height_ratios=[len(panel) for panel in times.values()])
    for axes, (title, panel) in zip(rows, times.items(), strict=True):
        colours = [_OURS if name == "purenet" else _PEERS for name in panel]
        bars = axes.barh(list(panel), list(map(float, panel.values())), color=colours)
        axes.bar_label(bars, list(panel.values()), padding=3)
        heading = f"{title}, on two {_PROCESSOR} cores"
        axes.set_title(heading, loc="left", fontweight="bold", fontsize=9)
        axes.invert_yaxis()
        axes.set(xticks=[], xmargin=0.08, frame_on=False)
        axes.tick_params(length=0)
    figure.savefig(
        DOCS / "speed.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )


if __name__ == "__main__":
    main()
