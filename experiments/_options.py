"""The flags that every experiment has."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import tyro

from experiments import _command
from experiments._command import UsageError

_NOT_STORED = ("out", "resume", "replay")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    seed: _command.Number = 0
    """Decides the weights, the order of examples and dropout."""
    seeds: Annotated[tuple[int, ...] | None, _command.optional("N N [N ...]")] = None
    """Train once with each seed, and give the mean with its 95% interval."""
    epochs: _command.OptionalNumber = None
    """Passes over the training set, in place of the recipe's."""
    batch_size: _command.OptionalNumber = None
    """Examples a step, in place of the recipe's."""
    kernels: _command.Kernels = None
    """auto: the device's default.
    xla: the plain reference, slow on a CPU.
    pallas: the GPU kernels, very slow in a CPU's interpreter.
    Without it: $PURENET_KERNELS, or auto."""
    out: _command.Folder = None
    """The run's folder. It must not hold an earlier run, except with --resume.
    Without it: a new folder under runs/."""
    resume: tyro.conf.FlagCreatePairsOff[bool] = False
    """Go on with the run in --out, or with the newest under runs/ that agrees with the other flags.
    Flags left off keep the run's values, and --epochs may grow,
    unless the recipe plans its learning rate over them."""
    replay: Annotated[Path | None, _command.optional("RUN")] = None
    """Repeat the finished run in this folder, and say whether every bit is the same."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""

    _typed = frozenset[str]()

    def __post_init__(self) -> None:
        check_seed("--seed", self.seed)
        self.check_counts("epochs", "batch_size")
        if self.resume and self.replay is not None:
            raise UsageError("--resume goes on with a run, and --replay repeats one; give only one")
        if self.seeds is not None:
            for seed in self.seeds:
                check_seed("each of --seeds", seed)
            if len(self.seeds) < 2 or len(set(self.seeds)) < len(self.seeds):
                raise UsageError(
                    "--seeds takes two or more different seeds, not a count: write --seeds 0 1 2, "
                    "or --seed N for one run"
                )

    def check_counts(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"{flag(name)} must be at least 1, got {value}")

    def remember_typed(self, arguments: Sequence[str]) -> None:
        """Lets `given` tell a default that was typed, as in `--resume --seed 0`, from silence."""
        words = (word[2:].partition("=")[0] for word in arguments if word.startswith("--"))
        names = {word.replace("-", "_") for word in words}
        object.__setattr__(self, "_typed", names | {name.removeprefix("no_") for name in names})

    def stored(self) -> dict[str, Any]:
        """The flags that describe the run, as JSON holds them."""
        values = dataclasses.asdict(self)
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if name not in _NOT_STORED
        }

    def given(self) -> dict[str, Any]:
        """Those of `stored` that the user chose."""
        defaults = type(self)().stored()
        return {
            name: value
            for name, value in self.stored().items()
            if name in self._typed or value != defaults[name]
        }

    def with_stored(self, stored: dict[str, Any]) -> Self:
        changes: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored.items()
            if name in self.stored()
        }
        return dataclasses.replace(self, **changes)


def check_seed(name: str, seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UsageError(f"{name} must be from 0 to {2**32 - 1}, got {seed}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
