"""`experiment` and `study`: they start, resume or replay a training function, once or on a grid."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import os
import re
import sys
import traceback
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from purenet import kernels
from purenet.core import tree_sha256
from purenet.program import _command, _folders, _results
from purenet.program._command import UsageError, program_name, say, warn
from purenet.program._folders import Grid, StoredRun
from purenet.program._settings import flattened, stored, with_stored
from purenet.report import Member, Sweep
from purenet.runs import Folder, RunError, compare_runs, read_run
from purenet.text import as_text, notebook_shell, printable, without_secrets
from purenet.train import listed, members_of, points_of, run_grid

if TYPE_CHECKING:
    from purenet.program.flags import RunFlags

Train = Callable[..., Any]


def experiment(train: Train, *, seed: int = 0) -> None:
    """Makes the running script a program with flags, which keeps, resumes and replays its runs.

        def train(settings: Settings, **run) -> pn.Result:
            return pn.fit(model, loss, optax.adam(settings.learning_rate), data, ..., **run)

        if __name__ == "__main__":
            pn.experiment(train)

    Each field of the settings gets a flag, and several values for one make a grid. A field may be
    a number, text, a boolean, a `Literal`, an enum, a path, a tuple or dict of those, or another
    dataclass. The exit status is 2 for a bad flag or folder, 1 for a run that fails or a replay
    that differs, and 130 after Ctrl-C.

    Args:
        train: its first parameter is annotated with a dataclass of settings. It passes all of
            `run` (`seed`, `run_dir`, `resume`, `notes` and `tensorboard`) on to one call of `fit`
            or `train_loop`, and returns their result or an `Outcome`.
        seed: the default of `--seed`.
    """
    from purenet.program.flags import parse  # Importing purenet must not load tyro.

    # Under %run, a script has a file and arguments of its own.
    is_a_cell = notebook_shell() and not hasattr(sys.modules["__main__"], "__file__")
    if is_a_cell or "kernel_launcher" in sys.argv[0]:
        raise RuntimeError(
            "pn.experiment reads a command line, and a notebook has none; call "
            "pn.study(train, [Settings()], seeds=[0], run_dir=...) here, or run this as a script"
        )
    kind = _settings_type(train)
    with _command.as_command():
        settings, run, given = parse(kind, seed)
        earlier = _find_earlier(run, given, settings)
        notes = _merged_notes(stored(settings) | {"seed": seed}, earlier, given, run.resume)
        with _kernels(notes, earlier), _claim(run.out, notes, earlier, run.resume) as folder:
            members = _members_of_flags(settings, notes, folder)
            if run.resume and earlier is None and not Folder(folder).checkpoints():
                warn("there is no run to resume, so this one starts from the beginning.")
            action = "new"
            if earlier:
                action = "resuming" if run.resume else f"replaying {earlier.folder}"
            say(_heading(f"{folder} ({action})", members))
            options = {"resume": run.resume, "tensorboard": notes["flags"]["tensorboard"]}
            _train_and_print(functools.partial(_train, train, notes, options), members, folder)
        if earlier and not run.resume:
            _compare(earlier, members, folder)


def study(
    train: Train,
    settings: Iterable[Any],
    *,
    seeds: Iterable[int],
    run_dir: str | os.PathLike[str] | None = None,
) -> Sweep:
    """Calls `train(one, **run)` for each one of `settings` with each seed, as `experiment` would.

        print(pn.study(train, [Settings(width=32), Settings(width=64)], seeds=range(3)))

    A member whose loss blows up stops no other.

    Args:
        train: as for `experiment`.
        settings: instances of one dataclass. The fields that differ name the table's rows.
        seeds: each of the settings is trained once with each of these.
        run_dir: a folder for each member's run, and for a page that compares them. Runs that are
            there already go on, or are taken as they are if they have finished.
    """
    if dataclasses.is_dataclass(settings) or not isinstance(settings, Iterable):
        got = type(settings).__name__
        raise TypeError(f"settings must be a list, such as [Settings(width=32)], got one {got}")
    settings = list(settings)
    if len(kinds := set(map(type, settings))) > 1 or not all(map(dataclasses.is_dataclass, kinds)):
        raise TypeError("settings must all be instances of one dataclass")
    values = [{name: s.value for name, s in flattened(one).items()} for one in settings]
    points = listed("settings", values)
    names = dict.fromkeys(name for point in points for name in point)  # Nested fields may differ.
    axes = [name for name in names if len({repr(point.get(name)) for point in points}) > 1]
    points = [{name: point.get(name) for name in axes} for point in points]
    each = list(map(stored, settings))
    members = members_of(points, seeds, run_dir, settings=settings, stored_settings=each)
    if run_dir is None:
        return run_grid(members, functools.partial(_train, train, None, {"resume": False}))
    grid = {n: list({repr(one.get(n)): one.get(n) for one in each}.values()) for n in axes}
    flags = {"seeds": list(dict.fromkeys(member.seed for member in members)), "tensorboard": False}
    train_one = functools.partial(_train, train, _notes(flags, grid), {"resume": True})
    with _folders.claim(Path(run_dir), resume=True, grid=True) as folder:
        if (earlier := _folders.find_run(folder)) and earlier.experiment != program_name():
            raise RunError(f"{folder} holds runs of {earlier.experiment}; use another folder")
        sweep = run_grid(_folders.in_their_folders(members, folder), train_one)
        _results.write_grid_results(sweep, folder)
    return sweep


def _settings_type(train: Train) -> type:
    parameters = list(inspect.signature(train).parameters.values())
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        kind = typing.get_type_hints(getattr(train, "func", train)).get(parameters[0].name)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return kind
    raise TypeError("write train(settings: Settings, **run), where Settings is a dataclass")


def _find_earlier(run: "RunFlags", given: Grid, settings: Any) -> StoredRun | None:
    """Returns the run to resume or replay, if there is one, and refuses flags against it."""
    folder = run.earlier_folder
    if folder is None:
        return _folders.find_newest(given, settings) if run.resume else None
    earlier = _folders.find_run(folder) if run.resume else _folders.find_finished(folder)
    if earlier:
        earlier.check(given, settings, run.resume)
    return earlier


def _notes(flags: dict[str, Any], grid: Grid) -> dict[str, Any]:
    """Returns what each run's manifest keeps, so that `find_run` can make the call again."""
    flags = flags | {"kernels": flags.get("kernels") or kernels.current_implementation()}
    notes = {"format_version": _folders.NOTES_VERSION, "experiment": program_name(), "flags": flags}
    return notes | {"replay_of": None} | ({"grid": grid} if grid else {})


def _merged_notes(
    defaults: dict[str, Any], earlier: StoredRun | None, given: Grid, resume: bool
) -> dict[str, Any]:
    """A given flag overrides the earlier run's, and that overrides the default."""
    flags = {"kernels": None, "tensorboard": False, **defaults} | (earlier.flags if earlier else {})
    flags["tensorboard"] &= resume
    flags |= {name: values[0] for name, values in given.items()}
    grid = (earlier.grid if earlier else {}) | {n: v for n, v in given.items() if len(v) > 1}
    flags["seeds"] = grid.pop("seed", [flags["seed"]] if grid else None)
    if earlier is None:
        return _notes(flags, grid)
    # `train` finds in them whatever it added to the earlier run's.
    kept = {name: value for name, value in earlier.notes.items() if name != "grid"}
    replay_of = kept.get("replay_of") if resume else str(earlier.folder.absolute())
    return kept | _notes(flags, grid) | {"replay_of": replay_of}


@contextlib.contextmanager
def _kernels(notes: Mapping[str, Any], earlier: StoredRun | None) -> Iterator[None]:
    if notes["flags"]["kernels"] == "pallas" and jax.default_backend() == "cpu":
        warn(
            "there is no GPU, so the Pallas kernels run in an interpreter, at tens of seconds an "
            "image. Try them on two examples and one epoch. To train, use --kernels auto."
        )
    pinned = kernels.pin(earlier.choices) if earlier else contextlib.nullcontext()
    try:
        with kernels.implementation(notes["flags"]["kernels"]), pinned:
            yield
    except kernels.NoKernelError as error:
        raise UsageError(f"{error} Use --kernels auto.") from None


def _claim(
    out: Path | None, notes: Mapping[str, Any], earlier: StoredRun | None, resume: bool
) -> contextlib.AbstractContextManager[Path]:
    """Claims the resumed run's folder, or `out`, or a new one that is named after the flags."""
    flags, grid = notes["flags"], notes.get("grid", {})
    parts = [program_name()]
    if "recipe" not in grid:
        parts.append(without_secrets(flags.get("recipe")))
    if grid:
        parts.append("grid")
    else:
        parts.append("seeds" if flags["seeds"] else f"seed{flags['seed']}")
    if earlier and not resume:
        parts.append("replay")
    stem = _folders.RUNS / re.sub(r"[^\w.+-]+", "-", "-".join(str(part) for part in parts if part))
    if earlier and resume:
        out = earlier.folder
    elif earlier:
        original = earlier.folder.resolve()
        if out and out.expanduser().resolve().is_relative_to(original):
            raise UsageError(f"a replay leaves {original} untouched; choose an --out outside it")
        if stem.resolve().is_relative_to(original):
            stem = original.with_name(stem.name)
    return _folders.claim(out, stem, resume=resume, grid=bool(flags["seeds"]))


def _members_of_flags(settings: Any, notes: Mapping[str, Any], folder: Path) -> list[Member]:
    flags, grid = notes["flags"], notes.get("grid", {})
    # The axes follow the dataclass, so the order of the flags changes no folder's name.
    points = points_of({name: grid[name] for name in flattened(settings) if name in grid})
    each = [with_stored(settings, flags | point) for point in points]
    seeds = flags["seeds"] or [flags["seed"]]
    members = members_of(points, seeds, folder, settings=each, stored_settings=[*map(stored, each)])
    for name, value in members[0].stored_settings.items():
        if value != (had := (flags | points[0]).get(name, value)):
            had = printable(as_text(had, name))
            raise UsageError(f"the run had {name} {had}, which cannot be restored; give it again")
    if flags["seeds"]:
        return _folders.in_their_folders(members, folder)
    return [dataclasses.replace(members[0], folder=folder)]


def _heading(run: str, members: list[Member]) -> str:
    lines = {"run": run}
    for name, setting in flattened(members[0].settings).items():
        if name in members[0].labels:
            lines[name.replace("_", " ")] = " ".join(dict.fromkeys(m.labels[name] for m in members))
        elif setting.field.repr and setting.value is not None:
            lines[name.replace("_", " ")] = as_text(setting.value, name)
    seeds = dict.fromkeys(str(member.seed) for member in members)
    lines["seeds" if len(seeds) > 1 else "seed"] = " ".join(seeds)
    lines |= {"kernels": kernels.current_implementation(), "device": jax.devices()[0].device_kind}
    return _command.facts(lines)


def _train_and_print(
    train_one: Callable[[Member], Member], members: list[Member], folder: Path
) -> None:
    try:
        if members[0].folder == folder:
            say("\n" + _results.summary(train_one(members[0]), folder))
            return
        sweep = run_grid(members, train_one, say)
        _results.write_grid_results(sweep, folder)
        say("\n" + _results.grid_summary(sweep, folder))
    except (KeyboardInterrupt, OSError) as error:
        if _folders.run_folders(folder):
            error.add_note(f"To go on: {_folders.resume_command(folder, program_name())}")
        else:
            error.add_note("Training had not begun, so nothing was saved.")
        raise
    if failed := [member for member in sweep.members if member.error]:
        first = f"the first was {failed[0].title}: {failed[0].error}"
        _command.leave(f"error: {len(failed)} of {len(members)} runs failed; {first}", 1)


def _train(
    train: Train, notes: dict[str, Any] | None, options: Mapping[str, Any], member: Member
) -> Member:
    """Returns the member with its result, and writes its results if it has a folder."""
    folder, settings = member.folder, member.stored_settings
    before = _finished_at(folder)
    if notes := copy.deepcopy(notes):
        if _folders.RUN_FLAGS & set(settings):
            notes["study_settings"] = settings
        notes["flags"] |= {n: v for n, v in settings.items() if n not in _folders.RUN_FLAGS}
        notes["flags"]["seed"] = member.seed
    try:
        outcome = train(member.settings, **options, notes=notes, seed=member.seed, run_dir=folder)
    except RunError as error:
        callers = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if _finished_at(folder) == before or not callers & {"fit", "train_loop"}:
            raise
        raise RunError(
            "train passes **run to two fits, but a folder holds one run; pass **run only to the "
            'one whose result it returns, and seed=run["seed"] to the other. Then use a new folder'
        ) from error
    outcome = outcome if isinstance(outcome, _results.Outcome) else _results.Outcome(outcome)
    kept = read_run(folder) if folder and Folder(folder).manifest.exists() else None
    lacks_notes = folder and _folders.NOTES - set(kept.notes if kept else ())
    if outcome.result.seed != member.seed or lacks_notes:
        raise TypeError("train must pass all of **run on to pn.fit or pn.train_loop")
    if kept:
        _results.write_results(outcome, kept)
    scores = {n: v for n, v in _results.test_scores_of(outcome).items() if isinstance(v, float)}
    return dataclasses.replace(member, result=outcome.result, test_scores=scores)


def _finished_at(folder: Path | None) -> int | None:
    """Returns when a fit last ended in the folder, even one that had nothing left to train."""
    file = folder and Folder(folder).step_losses
    return file.stat().st_mtime_ns if file and file.exists() else None


def _compare(earlier: StoredRun, members: list[Member], folder: Path) -> None:
    def point(path: Path) -> str:
        manifest = Folder(path).read_manifest()
        flags = manifest["notes"]["flags"] | {"seed": manifest["settings"]["seed"]}
        return repr([flags.get(name) for name in earlier.grid])

    def digest(path: Path) -> str:
        run = read_run(path)
        return tree_sha256(run.weights() if "model" in run.manifest["programs"] else run.carry())

    originals = {point(path): path for path in earlier.run_folders}
    is_identical = True
    say("")
    for member in members:
        replayed = Path(str(member.folder))
        original = originals[point(replayed)]
        # A run that has trained on since has kept only those records that a longer run has too.
        epochs = None if earlier.finished else len(read_run(replayed).history)
        comparison = compare_runs(original, replayed, epochs=epochs)
        ends_alike = epochs and digest(original) == digest(replayed)
        if ends_alike and comparison.epochs == read_run(original).finished_epochs:
            comparison = dataclasses.replace(comparison, cause=None)
        # The name that purenet 0.2 gave the original's folder may spell a secret.
        is_named_alike = replayed == folder or replayed.name == original.name
        name = original if is_named_alike else f"{member.title} in {earlier.folder}"
        say(f"replay of {name}: {comparison}")
        is_identical &= comparison.identical
    if not is_identical:
        _command.leave(f"error: the replay in {folder} differs from {earlier.folder}", 1)
