"""The one runner: it starts, resumes or replays a job, for one seed or several."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import purenet as pn
from experiments import _command, _earlier, _folder, _record, _text
from experiments._command import UsageError, say
from experiments._earlier import Earlier
from experiments._job import Job
from experiments._options import RunOptions


def run(experiment: Any, options: RunOptions) -> Path:
    """Trains `experiment`, a subclass of `Job`, prints what happens, and returns the folder."""
    if options.seeds and "seed" in options.given():
        raise UsageError("--seed trains one run, and --seeds several; give only one")
    earlier, options = _earlier.settle(experiment.name, options)
    resumed, replayed = (earlier, None) if options.resume else (None, earlier)
    if options.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs a package: pip install tensorboard")
    chosen, default = _places(experiment.name, options, earlier)

    with (
        _command.kernels(options.kernels) as kernels,
        pn.kernels.pin(earlier.choices) if earlier else contextlib.nullcontext(),
        _folder.claim(
            chosen, default, resuming=options.resume, seeds=bool(options.seeds)
        ) as folder,
        _saying_how_to_resume(experiment.name, folder),
    ):
        if options.resume and resumed is None and not _folder.has_checkpoints(folder):
            _command.warn("there is no run to resume, so this one starts from the beginning.")
        options = dataclasses.replace(options, kernels=kernels)  # type: ignore[arg-type]
        job: Job = experiment(options, earlier.notes if earlier else {})
        summary = job.summary()
        action = "resuming" if resumed else f"replaying {replayed.folder}" if replayed else "new"
        say("\n\n".join([_text.heading(job, folder, action), summary, _text.validation_note(job)]))

        notes = _earlier.notes_for(job, resumed, replayed)
        if options.seeds is None:
            record = _train(job, options, options.seed, folder, notes)
            say("\n" + _text.outcome(record, folder))
        else:
            say("\n" + _text.sweep_outcome(_train_each_seed(job, options, folder, notes), folder))
    if replayed is not None:
        _compare(replayed, folder)
    return folder


def _train(
    job: Job, options: RunOptions, seed: int, folder: Path, notes: dict[str, Any]
) -> dict[str, Any]:
    """Trains one run and keeps it. Returns what its result.json holds."""

    def now_and_then(end: pn.EpochEnd) -> None:
        if job.epochs_a_line and end.record["epoch"] % job.epochs_a_line == 0:
            say(_text.epoch_line(end.record, job.epochs))

    if not _folder.manifests(folder) and (preface := job.preface(seed)):
        say(f"\n{preface}\n")
    result = pn.fit(
        job.model,
        job.loss,
        job.optimizer,
        job.data,
        **job.fit_options,
        seed=seed,
        run_dir=folder,
        resume=options.resume,
        notes=notes,
        tensorboard=options.tensorboard,
        progress=job.epochs_a_line is None,
        on_epoch=now_and_then,
    )
    return _record.keep(job, seed, result, folder)


def _train_each_seed(
    job: Job, options: RunOptions, folder: Path, notes: dict[str, Any]
) -> dict[str, Any]:
    """In turn, so that each gives the bits of `--seed N`, and has its results once it is done."""
    records, failures, seeds = {}, [], options.seeds or ()
    for number, seed in enumerate(seeds, 1):
        say(f"\nseed {seed} ({number} of {len(seeds)})")
        name = f"seed-{seed}"
        try:
            records[name] = _train(job, options, seed, folder / name, notes)
        except pn.NonFiniteLossError as error:
            failures.append(f"seed {seed}: {error}")
    if failures:  # A mean of the survivors would flatter the recipe.
        raise pn.NonFiniteLossError("\n".join(["not every seed has a result", *failures]))
    return _record.keep_sweep(job, records, folder)


def _places(name: str, options: RunOptions, earlier: Earlier | None) -> tuple[Path | None, Path]:
    """The folder that must be used, if there is one, and the stem of a new one."""
    parts = [name, getattr(options, "recipe", None)]
    parts.append("seeds" if options.seeds else f"seed{options.seed}")
    stem = _folder.RUNS / "-".join(filter(None, parts))
    if earlier is None:
        return options.out, stem
    if options.resume:
        return earlier.folder, stem

    stem, original = stem.with_name(f"{stem.name}-replay"), earlier.folder.resolve()
    if options.out is not None and options.out.expanduser().resolve().is_relative_to(original):
        raise UsageError(f"a replay leaves {earlier.folder} untouched; choose an --out outside it")
    if stem.resolve().is_relative_to(original):
        stem = original.with_name(stem.name)
    return options.out, stem


def _compare(earlier: Earlier, folder: Path) -> None:
    differing = 0
    say("")
    for original in earlier.run_folders:
        part = original.relative_to(earlier.folder)
        epochs = None if earlier.finished else earlier.flags["epochs"]
        comparison = pn.compare_runs(original, folder / part, epochs=epochs)
        say(f"replay of {original}: {comparison}")
        differing += not comparison.identical
    if differing:
        raise _command.RunsDifferError(f"the replay in {folder} differs from {earlier.folder}")


@contextlib.contextmanager
def _saying_how_to_resume(name: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, OSError) as error:
        if _folder.manifests(folder):
            error.add_note(f"To go on: {_earlier.resume_command(name, folder)}")
        else:
            error.add_note("Training had not begun, so nothing was saved.")
        raise
