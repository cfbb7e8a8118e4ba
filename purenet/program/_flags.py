"""The command line of an experiment. A setting's flag with several values is an axis of a grid."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from purenet.program._console import Command, UsageError
from purenet.program._settings import flag, stored, takes_several


def optional(metavar: str) -> Any:
    """A flag whose help text says what its absence means."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


Number = Annotated[int, tyro.conf.arg(metavar="N")]
OptionalNumber = Annotated[int | None, optional("N")]
Switch = tyro.conf.FlagCreatePairsOff[bool]

_STORED = ("seed", "kernels", "tensorboard")
_GRID_HELP = "Several values for a setting's flag make a grid, with a run for each combination."


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags:
    seed: Number = 0
    """Decides the weights, the order of examples and all other draws."""
    seeds: Annotated[tuple[int, ...] | None, optional("N N [N ...]")] = None
    """Train once with each seed, and give the mean with its 95% interval."""
    kernels: Annotated[Literal["auto", "xla", "pallas"] | None, optional("{auto,xla,pallas}")] = (
        None
    )
    """auto: the device's default.
    xla: the plain reference, slow on a CPU.
    pallas: the GPU kernels, very slow in a CPU's interpreter.
    Without it: $PURENET_KERNELS, or auto."""
    out: Annotated[Path | None, optional("DIR")] = None
    """The run's folder. It must not hold an earlier run, except with --resume.
    Without it: a new folder under runs/."""
    resume: Switch = False
    """Go on with the run in --out, or with the newest under runs/ that agrees with the other flags.
    Flags left off keep the run's values. Epochs, steps, seeds and a grid may grow."""
    replay: Annotated[Path | None, optional("RUN")] = None
    """Repeat the finished run in this folder, and say whether every bit is the same."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""

    def __post_init__(self) -> None:
        check_seed("--seed", self.seed)
        if self.resume and self.replay is not None:
            raise UsageError("--resume goes on with a run, and --replay repeats one; give only one")
        for seed in self.seeds or ():
            check_seed("each of --seeds", seed)
        if self.seeds is not None and not 2 <= len(self.seeds) == len(set(self.seeds)):
            raise UsageError(
                "--seeds takes two or more different seeds, not a count: write --seeds 0 1 2, "
                "or --seed N for one run"
            )
        if self.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise UsageError("--tensorboard needs a package: pip install tensorboard")


def parse(
    kind: type, words: Sequence[str], seed: int
) -> tuple[Any, RunFlags, dict[str, list[Any]]]:
    """The settings and the run's flags, and the stored values of each flag that was typed."""
    own = {field.name for field in dataclasses.fields(RunFlags)}
    if taken := sorted(own & {field.name for field in dataclasses.fields(kind)}):
        raise TypeError(
            f"{kind.__name__} has the field {taken[0]!r}, but every experiment has that flag "
            "already; leave it out. train gets the seed, and the folder as run_dir, in **run"
        )
    groups = _grouped(words)
    axes = {
        place: values
        for place, (word, *values) in enumerate(groups)
        if len(values) > 1 and "=" not in word and word.startswith("--")
        if _name(word) not in own and not takes_several(kind, _name(word))
    }
    usual = dataclasses.field(default=RunFlags(seed=seed))
    fields: Any = [("own", Annotated[kind, tyro.conf.arg(name="")])]
    fields.append(
        ("run", Annotated[RunFlags, tyro.conf.arg(name=""), tyro.conf.DisallowNone], usual)
    )
    both = dataclasses.make_dataclass("Flags", fields)

    def parsed(chosen: dict[int, str]) -> Any:
        values = {place: axis[0] for place, axis in axes.items()} | chosen
        each = ([f"{g[0]}={values[n]}"] if n in axes else g for n, g in enumerate(groups))
        return from_words(both, [word for group in each for word in group], _GRID_HELP)

    first, typed = parsed({}), {_name(group[0]) for group in groups}
    flags = stored(first.own) | {name: getattr(first.run, name) for name in _STORED}
    given = {name: [value] for name, value in flags.items() if {name, _negated(name)} & typed}
    for place, values in axes.items():
        name = _name(groups[place][0])
        given[name] = [stored(parsed({place: value}).own).get(name) for value in values]
        if len(set(map(repr, given[name]))) < len(values):
            raise UsageError(f"{flag(name)} has a value twice, which would count one run as two")
    if first.run.seeds:
        if "seed" in given:
            raise UsageError("--seed trains one run, and --seeds several; give only one")
        given["seed"] = list(first.run.seeds)
    return first.own, first.run, given


def from_words(kind: Any, words: Sequence[str], remark: str = "") -> Any:
    command = Command.running()
    description = "\n\n".join(filter(None, [command.description, remark]))
    try:
        return tyro.cli(kind, args=words, prog=" ".join(command.words), description=description)
    except ValueError as error:  # From a dataclass's own checks.
        raise UsageError(str(error)) from None


def check_seed(name: str, seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UsageError(f"{name} must be from 0 to {2**32 - 1}, got {seed}")


def _grouped(words: Sequence[str]) -> list[list[str]]:
    """Each flag with its values."""
    groups: list[list[str]] = []
    for word in words:
        if not groups or word.startswith("--") or word == "-h":
            groups.append([])
        groups[-1].append(word)
    return groups


def _name(word: str) -> str:
    return word.removeprefix("--").partition("=")[0].replace("-", "_")


def _negated(name: str) -> str:
    group, dot, last = name.rpartition(".")
    return f"{group}{dot}no_{last}"
