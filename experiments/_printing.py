"""What the experiments print while they train."""

from collections.abc import Callable, Mapping
from typing import Any

import purenet as pn
from purenet.program import say


def is_first_seed(run: Mapping[str, Any]) -> bool:
    """Takes `train`'s `**run`. What holds for all seeds is printed only for the first."""
    seeds = run["notes"] and run["notes"]["flags"]["seeds"]
    return not seeds or run["seed"] == seeds[0]


def record_printer(every: int, epochs: int | None) -> Callable[[pn.EpochEnd], None]:
    """Makes an `on_epoch` that prints a line every so many epochs, for runs of many short ones."""

    def show(end: pn.EpochEnd) -> None:
        if (epoch := end.record["epoch"]) % every == 0:
            scores = (
                f"{name} {value:#.4g}" if isinstance(value, float) else f"{name} {value}"
                for name, value in end.record.items()
                if name not in ("epoch", "step")
            )
            say("  ".join([f"epoch {epoch}" + (f"/{epochs}" if epochs else ""), *scores]))

    return show
