"""The command line of an experiment. A setting's flag with several values is an axis of a grid."""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import io
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from purenet.program._console import Command, UsageError
from purenet.program._earlier import find_run
from purenet.program._settings import RUN_FLAGS, flag, kinds_of, stored
from purenet.text import without_secrets


def optional(metavar: str) -> Any:
    """A flag whose help text says what its absence means."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


Number = Annotated[int, tyro.conf.arg(metavar="N")]
OptionalNumber = Annotated[int | None, optional("N")]
Switch = tyro.conf.FlagCreatePairsOff[bool]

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
    if taken := sorted(RunFlags.__dataclass_fields__.keys() & kind.__dataclass_fields__.keys()):  # type: ignore[attr-defined]
        raise TypeError(
            f"{kind.__name__} has the field {taken[0]!r}, but every experiment has that flag "
            "already; leave it out. train gets the seed, and the folder as run_dir, in **run"
        )
    usual, unnamed = dataclasses.field(default=RunFlags(seed=seed)), tyro.conf.arg(name="")
    run = "run", Annotated[RunFlags, unnamed, tyro.conf.DisallowNone], usual
    both = dataclasses.make_dataclass("Flags", [("own", Annotated[kind, unnamed]), run])
    groups = _grouped(words)
    choices = {name: _choices(kind, name, group) for name, group in groups.items()}
    required = _required_of_earlier(kind, groups)

    def parsed(**chosen: list[str]) -> Any:
        each = {name: among[0] for name, among in choices.items()} | chosen
        shown = (_as_shown(kind, name, group) for name, group in each.items())
        typed = [*itertools.chain(*each.values()), *required]
        return from_words(both, typed, _GRID_HELP, [*itertools.chain(*shown), *required])

    first = parsed()
    flags = stored(first.own) | {name: getattr(first.run, name) for name in RUN_FLAGS}
    given = {name: [value] for name, value in flags.items() if {name, _negated(name)} & set(groups)}
    for name, among in choices.items():
        if len(among) > 1:
            given[name] = [stored(parsed(**{name: group}).own)[name] for group in among]
            if len(set(map(repr, given[name]))) < len(among):
                raise UsageError(f"{flag(name)} has a value twice, so one run would count as two")
    if given.pop("seeds", None):
        if "seed" in given:
            raise UsageError("--seed trains one run, and --seeds several; give only one")
        given["seed"] = list(first.run.seeds)
    return first.own, first.run, given


def from_words(kind: Any, words: Sequence[str], remark: str = "", shown: Sequence[str] = ()) -> Any:
    """`shown` stands for `words` in an error."""
    command = Command.running()
    description = "\n\n".join(filter(None, [command.description, remark]))
    cli = functools.partial(tyro.cli, kind, prog=" ".join(command.words), description=description)
    try:
        if (shown := without_secrets(list(shown or words))) == list(words):
            return cli(args=words)
        try:  # tyro's errors quote the words, so it reports on those that hold no secret.
            with contextlib.redirect_stderr(io.StringIO()):
                return cli(args=words)
        except SystemExit as stop:
            if stop.code:
                cli(args=shown)
                raise UsageError("a value that holds a secret does not fit its flag") from None
            raise
    except ValueError as error:  # From a dataclass's own checks.
        raise UsageError(str(error)) from None


def check_seed(name: str, seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UsageError(f"{name} must be from 0 to {2**32 - 1}, got {seed}")


def _grouped(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag with its values, by its name. Of one that is typed twice, the last counts."""
    groups: dict[str, list[str]] = {}
    group: list[str] = []
    for word in words:
        if not group or word.startswith("--") or word == "-h":
            name = word.removeprefix("--").partition("=")[0].replace("-", "_")
            groups.pop(name, None)
            group = groups[name] = []
        group.append(word)
    return groups


def _as_shown(kind: type, name: str, group: list[str]) -> list[str]:
    """Hides the values of an unknown flag, which may be the misspelt name of a secret."""
    if kinds_of(kind, name) or kinds_of(RunFlags, name) or not group[0].startswith("-"):
        return group
    word, equals, _ = group[0].partition("=")
    return [f"{word}=***" if equals else word, *("***" for _ in group[1:])]


def _choices(kind: type, name: str, group: list[str]) -> list[list[str]]:
    """The words for each value of a flag."""
    (word, *values), kinds = group, kinds_of(kind, name)
    if (
        kinds == [bool]
        and values
        and {"True", "False"} >= set(values)
        and name not in _required(kind)
    ):
        return [[flag(name if value == "True" else _negated(name))] for value in values]
    types = (kind for kind in kinds if isinstance(kind, type))
    is_one = any(issubclass(k, Collection) and not issubclass(k, str | enum.Enum) for k in types)
    if len(values) < 2 or "=" in word or is_one or not kinds:
        return [group]
    return [[f"{word}={value}"] for value in values]


def _required(kind: type) -> list[str]:
    fields = dataclasses.fields(kind)
    return [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]


def _required_of_earlier(kind: type, groups: dict[str, list[str]]) -> list[str]:
    """The words for the settings with no default that a resume or a replay leaves off."""
    named = groups.get("replay") or groups.get("out" if "resume" in groups else "", [])
    missing = [name for name in _required(kind) if name not in groups]
    folder = Path(named[-1] if named[1:] else "".join(named).partition("=")[2]).expanduser()
    flags = earlier.flags if missing and named and (earlier := find_run(folder)) else {}
    values = {name: flags[name] for name in missing if name in flags}
    each = ([flag(n), *(v if isinstance(v, list) else [v])] for n, v in values.items())
    return list(map(str, itertools.chain(*each)))


def _negated(name: str) -> str:
    group, dot, last = name.rpartition(".")
    return f"{group}{dot}no_{last}"
