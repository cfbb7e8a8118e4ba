"""`experiment` and `study`: they start, resume or replay a training function, once or on a grid."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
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
from purenet.program import _folders, _results
from purenet.program._command import (
    Command,
    RunsDifferError,
    UsageError,
    as_command,
    facts,
    say,
    warn,
)
from purenet.program._folders import Given, StoredRun
from purenet.program._results import Outcome
from purenet.program._settings import Setting, flattened, stored, with_stored
from purenet.report import Member, Sweep
from purenet.runs import Folder, RunError, compare_runs, read_run
from purenet.text import as_text, notebook_shell, printable, without_secrets
from purenet.train import NonFiniteLossError, listed, members_of, points_of, run_grid

if TYPE_CHECKING:
    from purenet.program.flags import RunFlags

Train = Callable[..., Any]
Grid = Mapping[str, list[Any]]
"""The stored values of each setting that varies."""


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
    with as_command():
        settings, run, given = parse(kind, seed)
        earlier = _find_earlier(run, given, settings)
        flags, grid = _merged(stored(settings) | {"seed": seed}, earlier, given, run.resume)
        out, stem = _places(run, flags, grid, earlier)
        with (
            _kernels(flags["kernels"]),
            kernels.pin(earlier.choices) if earlier else contextlib.nullcontext(),
            _folders.claim(out, stem, resume=run.resume, grid=bool(flags["seeds"])) as folder,
        ):
            members = _members(settings, flags, grid, folder)
            if run.resume and earlier is None and not Folder(folder).checkpoints():
                warn("there is no run to resume, so this one starts from the beginning.")
            action = "resuming" if run.resume else earlier and f"replaying {earlier.folder}"
            say(_heading(f"{folder} ({action if earlier else 'new'})", members, grid))
            notes = _notes(flags, grid, earlier, replay=not run.resume)
            shared = {"resume": run.resume, "tensorboard": flags["tensorboard"], "notes": notes}
            try:
                _train_and_print(train, members, shared, folder)
            except (KeyboardInterrupt, OSError) as error:
                if _folders.run_folders(folder):
                    error.add_note(f"To go on: {_folders.resume_command(folder)}")
                else:
                    error.add_note("Training had not begun, so nothing was saved.")
                raise
        if earlier is not None and not run.resume:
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
        got = without_secrets(repr(settings))
        raise TypeError(f"settings must be a list, such as [Settings(width=32)], got {got}")
    settings = list(settings)
    if len(kinds := set(map(type, settings))) > 1 or not all(map(dataclasses.is_dataclass, kinds)):
        raise TypeError("settings must all be instances of one dataclass")
    points = listed(
        "settings", [{n: s.value for n, s in flattened(one).items()} for one in settings]
    )
    names = dict.fromkeys(itertools.chain(*points))  # Nested dataclasses may differ in fields.
    axes = [name for name in names if len({repr(point.get(name)) for point in points}) > 1]
    points = [{name: point.get(name) for name in axes} for point in points]
    folder = None if run_dir is None else Path(run_dir).expanduser()
    each = [stored(one) for one in settings]
    own = [{"settings": one, "stored_settings": stored(one)} for one in settings]
    members = members_of(points, own, seeds, folder)
    run: dict[str, Any] = {"resume": False, "notes": None}
    if folder is None:
        return run_grid(members, lambda member: _train(train, member, run)[0])
    grid = {n: list({repr(one.get(n)): one.get(n) for one in each}.values()) for n in axes}
    flags = {"seeds": list(dict.fromkeys(member.seed for member in members)), "tensorboard": False}
    with _folders.claim(folder, resume=True, grid=True):
        earlier = _folders.find_run(folder)
        if earlier and earlier.experiment != Command.running().name:
            raise RunError(f"{folder} holds runs of {earlier.experiment}; use another folder")
        members = _in_their_folders(members, _folders.run_folders(folder))
        run = {"resume": True, "notes": _notes(flags, grid)}
        sweep = run_grid(members, lambda member: _train(train, member, run)[0])
        _results.write_grid_results(sweep, Command.running().name, folder)
    return sweep


def _settings_type(train: Train) -> type:
    parameters = inspect.signature(train).parameters.values()
    first = next(iter(parameters), None)
    kind = first and typing.get_type_hints(getattr(train, "func", train)).get(first.name)
    has_run = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if not (has_run and isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise TypeError("write train(settings: Settings, **run), where Settings is a dataclass")
    return kind


def _find_earlier(run: "RunFlags", given: Given, settings: Any) -> StoredRun | None:
    if run.replay is not None:
        earlier: StoredRun | None = _folders.find_finished(run.replay.expanduser())
    elif run.resume and run.out is not None:
        earlier = _folders.find_run(run.out.expanduser())
    else:
        return _folders.find_newest(given, flattened(settings)) if run.resume else None
    if earlier is not None:
        _folders.check_flags(earlier, given, flattened(settings), run.resume)
    return earlier


def _merged(
    defaults: dict[str, Any], earlier: StoredRun | None, given: Given, resume: bool
) -> tuple[dict[str, Any], Grid]:
    """Returns the flags, and the grid without its seeds. A given flag overrides a stored one."""
    flags = {"kernels": None, "tensorboard": False, **defaults} | (earlier.flags if earlier else {})
    flags["tensorboard"] &= resume
    flags |= {name: values[0] for name, values in given.items()}
    grid = (earlier.grid if earlier else {}) | {n: v for n, v in given.items() if len(v) > 1}
    flags["seeds"] = grid.pop("seed", [flags["seed"]] if grid else None)
    return flags, grid


def _places(
    run: "RunFlags", flags: Mapping[str, Any], grid: Grid, earlier: StoredRun | None
) -> tuple[Path | None, Path]:
    """Returns the folder that must be used, if there is one, and the stem of a new one's name."""
    recipe = None if "recipe" in grid else without_secrets(flags.get("recipe"))
    extent = "grid" if grid else "seeds" if flags["seeds"] else f"seed{flags['seed']}"
    parts = Command.running().name, recipe, extent
    stem = _folders.RUNS / re.sub(r"[^\w.+-]+", "-", "-".join(str(part) for part in parts if part))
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


def _members(settings: Any, flags: Mapping[str, Any], grid: Grid, folder: Path) -> list[Member]:
    # The axes follow the dataclass, so the order of the flags changes no folder's name.
    points = points_of({name: grid[name] for name in flattened(settings) if name in grid})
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
    return _in_their_folders(members, _folders.run_folders(folder))


def _in_their_folders(members: list[Member], folders: list[Path]) -> list[Member]:
    """Gives each member the one of `folders` that holds its run, which is found by its settings.

    A folder's name does not tell: it has only the settings that vary, and it spells no secret.
    """
    notes = {path: Folder(path).read_manifest()["notes"] for path in folders}
    found: dict[Member, Path] = {}
    for member in members:
        usual, own = Path(str(member.folder)), flattened(member.settings)
        candidates = itertools.chain([usual] if usual in notes else [], notes)
        if path := next((p for p in candidates if _is_its_run(member, own, notes[p])), None):
            del notes[path]
            # The name that purenet 0.2 gave it may spell a secret, which a page would link to.
            spelled = (re.sub(r"[^\w.+-]+", "-", str(v)) for v in _secrets(member).values())
            is_renamed = any(secret in path.name for secret in spelled) and not usual.exists()
            found[member] = path.rename(usual) if is_renamed else path
    for member in (member for member in members if member not in found):
        secrets = _secrets(member).items()
        others = (path for path in notes if not secrets <= notes[path]["flags"].items())
        taken = {*found.values(), *others}
        names = (Path(f"{member.folder}{'+' * count}") for count in itertools.count())
        found[member] = next(path for path in names if path not in taken)
    return [dataclasses.replace(member, folder=found[member]) for member in members]


def _is_its_run(member: Member, settings: Mapping[str, Setting], notes: Mapping[str, Any]) -> bool:
    """Passes over the settings that a resume may change, unless either grid varies them."""
    if notes["flags"].get("seed") != member.seed:
        return False
    axes = {*member.labels, *notes.get("grid", ())}
    fixed = {
        name: setting.stored
        for name, setting in settings.items()
        if name in axes or not (setting.on_resume or name in _folders.LENGTHS)
    }
    return fixed.items() <= _folders.settings_in(notes).items()


def _secrets(member: Member) -> dict[str, Any]:
    """Returns its values on the grid's axes that hold a secret."""
    varying = {name: v for name, v in stored(member.settings).items() if name in member.labels}
    return {name: v for name, v in varying.items() if without_secrets(v, name) != v}


def _notes(
    flags: Mapping[str, Any], grid: Grid, earlier: StoredRun | None = None, replay: bool = False
) -> dict[str, Any]:
    """Returns what each run's manifest keeps, so that `find_run` can make the call again."""
    # `train` finds in them whatever it added to the earlier run's.
    notes = {name: v for name, v in earlier.notes.items() if name != "grid"} if earlier else {}
    notes |= {
        "format_version": _folders.FORMAT_VERSION,
        "experiment": Command.running().name,
        "flags": {**flags, "kernels": kernels.current_implementation()},
        "replay_of": str(earlier.folder.absolute())
        if earlier and replay
        else notes.get("replay_of"),
    }
    return notes | {"grid": dict(grid)} if grid else notes


def _heading(run: str, members: list[Member], grid: Grid) -> str:
    def values(texts: Iterable[object]) -> str:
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
    return facts({"run": run, **shown, "seeds" if " " in seeds else "seed": seeds, **place})


def _train_and_print(
    train: Train, members: list[Member], run: Mapping[str, Any], folder: Path
) -> None:
    def announce(member: Member, number: int) -> None:
        say(f"\n{member.title} ({number} of {len(members)})")

    if members[0].folder == folder:
        member, record = _train(train, members[0], run)
        say("\n" + _results.summary(record, member.scores, folder))
        return
    sweep = run_grid(members, lambda member: _train(train, member, run)[0], announce)
    record = _results.write_grid_results(sweep, Command.running().name, folder)
    say("\n" + _results.grid_summary(sweep, record, folder))
    if failed := [member for member in sweep.members if member.error]:
        first = f"the first was {failed[0].title}: {failed[0].error}"
        raise NonFiniteLossError(f"{len(failed)} of {len(members)} runs failed; {first}")


def _train(train: Train, member: Member, run: Mapping[str, Any]) -> tuple[Member, dict[str, Any]]:
    """Returns the member with its result, and what its result.json holds."""
    if notes := copy.deepcopy(run["notes"]):
        settings = stored(member.settings)
        if _folders.RUN_FLAGS & set(settings):
            notes["study_settings"] = settings
        notes["flags"] |= {n: v for n, v in settings.items() if n not in _folders.RUN_FLAGS}
        notes["flags"]["seed"] = member.seed
    own = {"seed": member.seed, "run_dir": member.folder, "notes": notes}
    folder, before = member.folder, _finished_at(member.folder)
    try:
        outcome = train(member.settings, **{**run, **own})
    except RunError as error:
        callers = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if _finished_at(folder) == before or not callers & {"fit", "train_loop"}:
            raise
        raise RunError(
            "train passes **run to two fits, but a folder holds one run; pass **run only to the "
            'one whose result it returns, and seed=run["seed"] to the other. Then use a new folder'
        ) from error
    outcome = outcome if isinstance(outcome, Outcome) else Outcome(outcome)
    kept = read_run(folder) if folder and Folder(folder).manifest.exists() else None
    lacks_notes = folder and _folders.NOTES - set(kept.notes if kept else ())
    if outcome.result.seed != member.seed or lacks_notes:
        raise TypeError("train must pass all of **run on to pn.fit or pn.train_loop")
    record = _results.write_results(outcome, kept) if kept else {}
    scores = {n: v for n, v in _results.test_scores_of(outcome).items() if isinstance(v, float)}
    return dataclasses.replace(member, result=outcome.result, test_scores=scores), record


def _finished_at(folder: Path | None) -> int | None:
    """Returns when a fit last ended in the folder, even one that had nothing left to train."""
    file = folder and Folder(folder).step_losses
    return file.stat().st_mtime_ns if file and file.exists() else None


def _compare(earlier: StoredRun, members: list[Member], folder: Path) -> None:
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
