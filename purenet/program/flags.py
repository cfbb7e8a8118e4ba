"""The command line of an experiment, parsed by tyro. A flag with several values makes a grid."""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import sys
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro import constructors
from tyro.constructors import PrimitiveConstructorSpec, StructFieldSpec, StructTypeInfo

from purenet.program._command import UsageError, command_of, program_name
from purenet.program._folders import Grid, find_run
from purenet.program._settings import flag, from_stored, replaced, stored, types_in
from purenet.text import without_secrets


def optional(metavar: str) -> Any:
    """Annotates a flag whose own help text says what its absence means."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


Number = Annotated[int, tyro.conf.arg(metavar="N")]
OptionalNumber = Annotated[int | None, optional("N")]
Switch = tyro.conf.FlagCreatePairsOff[bool]
_Kernels = Literal["auto", "xla", "pallas"]

_GRID_HELP = "Several values for a setting's flag make a grid, with a run for each combination."
_SEED_HELP = "Decides the weights, the order of examples and all other draws."
_THE_RUNS = tyro.conf.arg(help_behavior_hint="(default: the run's)")  # It may be a secret.
# A field with one of these takes its words as tyro says, so it makes no grid.
_OTHER_FORMS = {tyro.conf.Positional, tyro.conf.PositionalRequiredArgs, tyro.conf.UseAppendAction}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags:
    seeds: Annotated[tuple[int, ...] | None, optional("N N [N ...]")] = None
    """Train once with each seed, and give the mean with its 95% interval."""
    kernels: Annotated[_Kernels | None, optional("{auto,xla,pallas}")] = None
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
    tensorboard: Annotated[bool | None, tyro.conf.arg(help_behavior_hint="(default: False)")] = None
    """Also write the metrics for TensorBoard."""

    def __post_init__(self) -> None:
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

    @property
    def earlier_folder(self) -> Path | None:
        folder = self.out if self.resume else self.replay
        return folder and folder.expanduser()


def check_seed(name: str, seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UsageError(f"{name} must be from 0 to {2**32 - 1}, got {seed}")


def parse(kind: type, seed: int) -> tuple[Any, RunFlags, Grid]:
    """Returns the settings (the first of a grid), the run's flags, and the flags that are given."""
    own = {field.name for field in dataclasses.fields(kind)}
    if taken := sorted(own & {"seed", *RunFlags.__dataclass_fields__}):
        raise TypeError(
            f"{kind.__name__} has the field {taken[0]!r}, but every experiment has that flag "
            "already; leave it out. train gets the seed, and the folder as run_dir, in **run"
        )
    unnamed = tyro.conf.arg(name="")
    fields: list[Any] = [
        ("own", Annotated[kind, unnamed]),
        ("seed", Annotated[Number, tyro.conf.arg(help=_SEED_HELP)], seed),
        ("run", Annotated[RunFlags, unnamed, tyro.conf.DisallowNone], RunFlags()),
    ]
    registry = _Registry(kind)
    flags = parse_argv(dataclasses.make_dataclass("Flags", fields), _GRID_HELP, registry)
    settings, run, typed = flags.own, flags.run, registry.given_to(flags)

    given = {}
    for name, first in stored(settings).items():
        if values := typed.get(f"own.{name}"):
            variants = (replaced(settings, {name: value}) for value in values[1:])
            given[name] = [first, *(stored(variant)[name] for variant in variants)]
            if len(set(map(repr, given[name]))) < len(values):
                raise UsageError(f"{flag(name)} has a value twice, so one run would count as two")
    check_seed("--seed", flags.seed)
    if len(seeds := typed.get("seed", [])) > 1:
        raise UsageError(f"--seed takes one value; write --seeds {' '.join(map(str, seeds))}")
    if seeds and run.seeds:
        raise UsageError("--seed trains one run, and --seeds several; give only one")
    if seeds or run.seeds:
        given["seed"] = list(seeds or run.seeds)
    others = {"kernels": run.kernels, "tensorboard": run.tensorboard}
    return settings, run, given | {name: [v] for name, v in others.items() if v is not None}


def parse_argv(kind: Any, remark: str = "", registry: "_Registry | None" = None) -> Any:
    """Calls `tyro.cli` on the program's arguments, so that no error shows a secret.

    tyro's errors quote the arguments. So it parses in silence, and reports on a censored copy.
    """
    about = "\n\n".join(filter(None, [sys.modules["__main__"].__doc__, remark]))
    command = command_of(program_name())
    censored = without_secrets(sys.argv[1:])
    cli = functools.partial(tyro.cli, kind, prog=command, description=about, registry=registry)
    try:
        if (parsed := _quietly(cli)) is not None:
            return parsed
        cli(args=list(registry.without_unknown_values(censored)) if registry else censored)
    except ValueError as error:  # A dataclass's own checks raise it.
        raise UsageError(str(error)) from None
    raise UsageError("a value that holds a secret does not fit its flag")


def _quietly(parse: Callable[[], Any]) -> Any:
    """Returns None, and prints nothing, where tyro refuses the arguments."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as warnings:
            parsed = parse()
    except SystemExit as stop:
        if stop.code:
            return None
        raise
    sys.stderr.write(warnings.getvalue())
    return parsed


def _stored_defaults(kind: type) -> dict[str, Any]:
    """Returns the values that a resumed or replayed run had for the settings with no default."""
    fields = dataclasses.fields(kind)
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    if not required:
        return {}
    parsed = _quietly(lambda: tyro.cli(RunFlags, return_unknown_args=True, add_help=False))
    folder = parsed and parsed[0].earlier_folder  # The parser of all the flags reports a mistake.
    flags = earlier.flags if folder and (earlier := find_run(folder)) else {}
    hints = typing.get_type_hints(kind)
    return {name: from_stored(flags[name], hints[name]) for name in required if name in flags}


class _Values(list[Any]):
    """The values that one flag is given."""


class _Registry(constructors.ConstructorRegistry):
    """Makes tyro take several values for a setting, and note which settings are given.

    tyro builds each dataclass from the first values, and `given_to` then has all of them.

    tyro caches by a default's equality, or by its `id` if it has no hash. So no flag may depend on
    which of two equal defaults came first, and every default must live as long as the registry.
    """

    def __init__(self, kind: type) -> None:
        super().__init__()
        self._kind = kind
        self._defaults = _stored_defaults(kind)
        self._is_asking_tyro = False
        self._flags: list[StructFieldSpec] = []
        self._built: list[tuple[Any, dict[str, list[Any]]]] = []
        self.struct_rule(self._rule)

    def given_to(self, instance: Any) -> dict[str, list[Any]]:
        """Returns the values of each given flag by its dotted name, if tyro built the instance."""
        return next((given for built, given in self._built if built is instance), {})

    def without_unknown_values(self, words: list[str]) -> Iterator[str]:
        """Hides the values of an unknown flag, which may be the misspelt name of a secret."""
        names = [*RunFlags.__dataclass_fields__, *(field.name for field in self._flags)]
        is_known = True
        for word in words:
            option = word.partition("=")[0] if word.startswith("--") else None
            if option:
                is_known = flag(option[2:].rpartition(".")[2]) in map(flag, names)
            yield word if is_known else option or "***"

    def _rule(self, info: StructTypeInfo) -> constructors.StructConstructorSpec | None:
        if self._is_asking_tyro or info.type is RunFlags or not dataclasses.is_dataclass(info.type):
            return None
        if not isinstance(plain := self._plain_spec(info), constructors.StructConstructorSpec):
            return None
        fields = []
        for field in plain.fields:
            if info.type is self._kind and field.name in self._defaults:
                hint: Any = Annotated[field.type, _THE_RUNS]
                field = dataclasses.replace(field, type=hint, default=self._defaults[field.name])
            fields.append(field)
        instantiate = functools.partial(self._instantiate, plain.instantiate, fields)
        flags = tuple(each for field in fields for each in self._flags_of(field, info.markers))
        self._flags += flags
        return constructors.StructConstructorSpec(instantiate, flags)

    def _plain_spec(self, info: StructTypeInfo) -> object:
        self._is_asking_tyro = True
        try:
            return self.get_struct_spec(info)
        finally:
            self._is_asking_tyro = False

    def _flags_of(
        self, field: StructFieldSpec, inherited: tuple[Any, ...]
    ) -> list[StructFieldSpec]:
        """Returns the field with a parser that gives `_Values`, and a boolean's `--no-` flag."""
        declared, default = field.type, field.default
        if isinstance(default, int | float):  # tyro would narrow 1, 1.0 and True to one type.
            if declared is Any:
                declared = type(default)
            default = tyro.MISSING
        info = StructTypeInfo.make(declared, default, in_union_context=False)
        markers = {*inherited, *info.markers}
        notes = getattr(field.type, "__metadata__", ())
        is_group = self._plain_spec(info) or any(map(dataclasses.is_dataclass, types_in(info.type)))
        has_parser = any(
            isinstance(note, PrimitiveConstructorSpec) or getattr(note, "constructor_factory", None)
            for note in notes
        )
        if is_group or has_parser or markers & _OTHER_FORMS:
            return [field]
        hint: Any = info.type
        if field.default is None:  # `limit: int = None` takes None too.
            hint = typing.Optional[hint]  # noqa: UP045
        one = self.get_primitive_spec(constructors.PrimitiveTypeInfo.make(hint, markers))
        if not isinstance(one, PrimitiveConstructorSpec):
            return [field]
        is_switch = hint is bool and isinstance(field.default, bool)
        is_switch &= tyro.conf.FlagConversionOff not in markers

        def values(words: list[str]) -> _Values:
            if one.nargs != 1:  # The words make up one tuple or dict.
                return _Values([one.instance_from_str(words)])
            if not (words or is_switch):
                raise ValueError("it needs a value")
            return _Values(one.instance_from_str([word]) for word in words or ["True"])

        several = dataclasses.replace(
            one,
            nargs="*" if one.nargs == 1 else one.nargs,
            metavar=f"[{one.metavar}]" if is_switch else one.metavar,
            instance_from_str=values,
        )
        annotated: Any = Annotated[hint, several, tyro.conf.FlagConversionOff, *notes]
        several_values = dataclasses.replace(field, type=annotated)
        negation: Any = Annotated[Switch, tyro.conf.arg(help_behavior_hint="")]
        off = StructFieldSpec(f"no_{field.name}", negation, False, f"Sets {field.name} to False.")
        return [several_values, off] if is_switch else [several_values]

    def _instantiate(
        self, make: Callable[..., Any], fields: list[StructFieldSpec], /, **parsed: Any
    ) -> Any:
        arguments, given = {}, dict[str, list[Any]]()
        for field in fields:
            name, value = field.name, parsed[field.name]
            if parsed.get(f"no_{name}") is True:
                if isinstance(value, _Values):
                    raise UsageError(f"give only one of {flag(name)} and {flag(f'no_{name}')}")
                value = _Values([False])
            if isinstance(value, _Values):
                given[name], value = value, value[0]
            elif repr(value) != repr(field.default):  # tyro has parsed it in its own way.
                given[name] = [value]
            given |= {f"{name}.{inner}": v for inner, v in self.given_to(value).items()}
            arguments[name] = value
        instance = make(**arguments)
        self._built.append((instance, given))
        return instance
