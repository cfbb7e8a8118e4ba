"""`experiment`: it starts, resumes or replays a training function, once or over a grid."""

import contextlib
import dataclasses
import inspect
import itertools
import re
import sys
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from purenet import kernels
from purenet.core import tree_sha256
from purenet.program import _earlier, _folder, _outcome, _text
from purenet.program._console import Command, RunsDifferError, UsageError, as_command, say, warn
from purenet.program._earlier import Earlier
from purenet.program._settings import flattened, stored, with_stored
from purenet.program._study import Train, in_their_folders, notes_for, train_all, train_one
from purenet.runs import Folder, compare_runs, read_run
from purenet.text import as_text, printable, without_secrets
from purenet.train import Member, NonFiniteLossError
from purenet.train.extend import members_of


def experiment(train: Train, *, seed: int = 0) -> None:
    """Makes the running script a program with flags, which keeps, resumes and replays its runs.

        def train(settings: Settings, **run) -> pn.Result:
            return pn.fit(model, loss, optax.adam(settings.learning_rate), data, ..., **run)

        if __name__ == "__main__":
            pn.experiment(train)

    Each field of the settings gets a flag, and several values for one make a grid. A bad flag or
    folder ends the process with status 2, and a run that fails with 1.

    Args:
        train: its first parameter is annotated with a dataclass of settings. It passes `run` on to
            `fit` or `train_loop`, and returns their result or an `Outcome`.
        seed: the default of `--seed`.
    """
    from purenet.program import flags as command_line  # Late: importing purenet does not load tyro.

    kind = _settings_type(train)
    with as_command():
        settings, run, given = command_line.parse(kind, sys.argv[1:], seed)
        earlier = _find_earlier(run, given, settings)
        flags, grid = _merged(stored(settings) | {"seed": run.seed}, earlier, given, run.resume)
        out, stem = _places(run, flags, grid, earlier)
        with (
            _kernels(flags["kernels"]),
            kernels.pin(earlier.choices) if earlier else contextlib.nullcontext(),
            _folder.claim(out, stem, resume=run.resume, grid=bool(flags["seeds"])) as folder,
            _saying_how_to_resume(folder),
        ):
            members = _members(settings, flags, grid, folder)
            notes = _notes(flags, grid, earlier, run.resume)
            if run.resume and earlier is None and not Folder(folder).checkpoints():
                warn("there is no run to resume, so this one starts from the beginning.")
            action = "resuming" if run.resume else earlier and f"replaying {earlier.folder}"
            say(_heading(f"{folder} ({action if earlier else 'new'})", members, grid))
            shared = {"resume": run.resume, "tensorboard": flags["tensorboard"], "notes": notes}
            _train(train, members, shared, folder)
        if earlier is not None and not run.resume:
            _compare(earlier, members, folder)


def _settings_type(train: Train) -> type:
    parameters = inspect.signature(train).parameters.values()
    first = next(iter(parameters), None)
    kind = first and typing.get_type_hints(getattr(train, "func", train)).get(first.name)
    has_run = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if not (has_run and isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise TypeError("write train(settings: Settings, **run), where Settings is a dataclass")
    return kind


def _find_earlier(run: Any, given: _earlier.Given, settings: Any) -> Earlier | None:
    if run.replay is not None:
        earlier: Earlier | None = _earlier.find_finished(run.replay.expanduser())
    elif run.resume and run.out is not None:
        earlier = _earlier.find_run(run.out.expanduser())
    else:
        return _earlier.newest(given, flattened(settings)) if run.resume else None
    if earlier is not None:
        _earlier.check_flags(earlier, given, flattened(settings), run.resume)
    return earlier


def _merged(
    defaults: dict[str, Any], earlier: Earlier | None, given: _earlier.Given, resume: bool
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The flags and the grid's axes but the seeds. What is typed goes before what is stored."""
    flags = {
        "kernels": None,
        "tensorboard": False,
        **defaults,
        **(earlier.flags if earlier else {}),
    }
    flags["tensorboard"] &= resume
    flags |= {name: values[0] for name, values in given.items()}
    grid = (earlier.grid if earlier else {}) | {n: v for n, v in given.items() if len(v) > 1}
    flags["seeds"] = grid.pop("seed", [flags["seed"]] if grid else None)
    return flags, grid


def _places(
    run: Any, flags: Mapping[str, Any], grid: Mapping[str, Any], earlier: Earlier | None
) -> tuple[Path | None, Path]:
    """The folder that must be used, if there is one, and the stem of a new one."""
    parts = [
        Command.running().name,
        None if "recipe" in grid else without_secrets(flags.get("recipe")),
    ]
    parts.append("grid" if grid else "seeds" if flags["seeds"] else f"seed{flags['seed']}")
    stem = _folder.RUNS / re.sub(r"[^\w.+-]+", "-", "-".join(str(part) for part in parts if part))
    if earlier is None:
        return run.out, stem
    if run.resume:
        return earlier.folder, stem
    stem, original = stem.with_name(f"{stem.name}-replay"), earlier.folder.resolve()
    if run.out is not None and run.out.expanduser().resolve().is_relative_to(original):
        raise UsageError(f"a replay leaves {earlier.folder} untouched; choose an --out outside it")
    if stem.resolve().is_relative_to(original):
        stem = original.with_name(stem.name)
    return run.out, stem


def _members(
    settings: Any, flags: Mapping[str, Any], grid: Mapping[str, list[Any]], folder: Path
) -> list[Member]:
    axes = [name for name in flattened(settings) if name in grid]  # However they were typed.
    points = [dict(zip(axes, v, strict=True)) for v in itertools.product(*map(grid.get, axes))]  # type: ignore[arg-type]
    try:
        own = [{"settings": with_stored(settings, {**flags, **point})} for point in points]
        members = members_of(points, own, flags["seeds"] or [flags["seed"]], folder)
    except ValueError as error:
        raise UsageError(str(error)) from None
    for name, value in stored(members[0].settings).items():
        if value != (had := {**flags, **points[0]}.get(name, value)):
            had = printable(as_text(had, name))
            raise UsageError(f"the run had {name} {had}, which cannot be restored; give it again")
    if not flags["seeds"]:
        return [dataclasses.replace(members[0], folder=folder)]
    return in_their_folders(members, _folder.run_folders(folder))


def _notes(flags: Any, grid: Any, earlier: Earlier | None, resume: bool) -> dict[str, Any]:
    """`train` finds in them what it added to the earlier run's."""
    if earlier is None:
        return notes_for(flags, grid)
    original = earlier.notes["replay_of"] if resume else str(earlier.folder.absolute())
    kept = {name: value for name, value in earlier.notes.items() if name != "grid"}
    return kept | notes_for(flags, grid) | {"replay_of": original}


def _heading(run: str, members: list[Member], grid: Mapping[str, Any]) -> str:
    def values(texts: Any) -> str:
        return " ".join(dict.fromkeys(map(str, texts)))

    def text(name: str, value: Any) -> str | None:
        if name in grid:
            return values(member.labels[name] for member in members)
        return None if value is None else as_text(value, name)

    shown = {
        name.replace("_", " "): text(name, setting.value)
        for name, setting in flattened(members[0].settings).items()
        if setting.field.repr or name in grid
    }
    seeds = values(member.seed for member in members)
    place = {"kernels": kernels.current_implementation(), "device": jax.devices()[0].device_kind}
    return _text.facts({"run": run, **shown, "seeds" if " " in seeds else "seed": seeds, **place})


def _train(train: Train, members: list[Member], run: Mapping[str, Any], folder: Path) -> None:
    if members[0].folder == folder:
        member, record = train_one(train, members[0], run)
        say("\n" + _text.outcome(record, member.scores, folder))
        return
    sweep = train_all(train, members, run, say)
    record = _outcome.keep_all(sweep, Command.running().name, folder)
    say("\n" + _text.grid_outcome(sweep, record, folder))
    if failed := [member for member in sweep.members if member.error]:
        first = f"the first was {failed[0].title}: {failed[0].error}"
        raise NonFiniteLossError(f"{len(failed)} of {len(members)} runs failed; {first}")


def _compare(earlier: Earlier, members: list[Member], folder: Path) -> None:
    def point(run_folder: Any) -> str:
        manifest = Folder(run_folder).read_manifest()
        flags = manifest["notes"]["flags"] | {"seed": manifest["settings"]["seed"]}
        return repr([flags.get(name) for name in earlier.grid])

    differing, originals = 0, {point(path): path for path in earlier.run_folders}
    say("")
    for member in members:
        replayed: Any = member.folder
        original = originals[point(replayed)]
        if earlier.finished:
            comparison = compare_runs(original, replayed)
        else:  # It has trained on since, and kept only those records that a longer run has too.
            comparison = compare_runs(original, replayed, epochs=len(read_run(replayed).history))
            ends = {_weights_sha256(path) for path in (original, replayed)}
            if len(ends) == 1 and comparison.epochs == read_run(original).finished_epochs:
                comparison = dataclasses.replace(comparison, cause=None)
        # The name that purenet 0.2 gave the original's folder may spell a secret.
        is_named_alike = replayed == folder or replayed.name == original.name
        name = original if is_named_alike else f"{member.title} in {earlier.folder}"
        say(f"replay of {name}: {comparison}")
        differing += not comparison.identical
    if differing:
        raise RunsDifferError(f"the replay in {folder} differs from {earlier.folder}")


def _weights_sha256(folder: Path) -> str:
    run = read_run(folder)
    return tree_sha256(run.weights() if "model" in run.manifest["programs"] else run.carry())


@contextlib.contextmanager
def _kernels(choice: str | None) -> Iterator[None]:
    try:
        name = choice or kernels.current_implementation()
    except ValueError as error:
        raise UsageError(str(error)) from None
    if name == "pallas" and jax.default_backend() == "cpu":
        warn(
            "there is no GPU, so the Pallas kernels run in an interpreter, at tens of seconds an "
            "image. Try them on two examples and one epoch. To train, use --kernels auto."
        )
    try:
        with kernels.implementation(name):
            yield
    except kernels.NoKernelError as error:
        raise UsageError(f"{error} Use --kernels auto.") from None


@contextlib.contextmanager
def _saying_how_to_resume(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, OSError) as error:
        if _folder.run_folders(folder):
            error.add_note(f"To go on: {_earlier.resume_command(folder)}")
        else:
            error.add_note("Training had not begun, so nothing was saved.")
        raise
