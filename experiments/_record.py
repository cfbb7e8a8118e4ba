"""A run's folder and its result.json. An earlier run is never overwritten."""

import contextlib
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import purenet as pn
from experiments._command import UsageError, warn

FORMAT_VERSION = 1
"""Goes up when a key of result.json is removed or changes its meaning."""
RESULT_FILE, CURVES_FILE = "result.json", "curves.png"


def outcome(result: pn.Result) -> dict[str, Any]:
    """What result.json says of a run whose validation data was the test set."""
    return {
        "test_accuracy": result.history[-1]["validation_accuracy"],
        "test_loss": result.history[-1]["validation_loss"],
        "train_seconds": result.train_seconds,
        "epoch_seconds": result.epoch_seconds,
        "compile_seconds": result.compile_seconds,
        "weights_sha256": weights_sha256(result.params, result.state),
        "jax_version": jax.__version__,
        "history": result.history,
    }


def predictions(logits: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> list[Any]:
    odds = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return [
        {
            "label": classes[label],
            "predicted": classes[row.argmax()],
            "confidence": float(row.max() / row.sum()),
        }
        for row, label in zip(odds, labels, strict=True)
    ]


def weights_sha256(params: Any, state: Any) -> str:
    """Covers each leaf's path, type, shape and bytes, in the order of the keys."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path({"params": params, "state": state}):
        name, array = jax.tree_util.keystr(path, simple=True, separator="/"), np.asarray(leaf)
        digest.update(f"{name} {array.dtype} {list(array.shape)}\n".encode() + array.tobytes())
    return digest.hexdigest()


@contextlib.contextmanager
def run_folder(chosen: Path | None, default: Path) -> Iterator[Path]:
    """A folder known to be writable before training starts. A failed run leaves no empty one."""
    try:
        if chosen is None:
            folder, made = _new_folder(default), True
        else:
            folder = chosen.expanduser()
            made = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(
            f"cannot write to the folder {chosen or default.parent}: {cause}; "
            "choose another with --out"
        ) from None
    for name in (RESULT_FILE, CURVES_FILE):
        if (folder / name).exists():
            raise UsageError(
                f"{folder / name} is from an earlier run, which is never overwritten; "
                "choose another --out, or leave --out off for a new folder under runs/"
            )
    try:
        yield folder
    except BaseException:
        if made:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def save(folder: Path, record: dict[str, Any], curves: bytes) -> Path:
    """Writes both files, and returns their folder: a new one if another run got there first."""
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n"
    files = {CURVES_FILE: curves, RESULT_FILE: text.encode()}
    try:
        _write_new(folder, files)
    except FileExistsError:
        taken, folder = folder, _new_folder(folder.resolve())
        warn(f"another run has written to {taken} meanwhile, so this one goes to {folder}")
        _write_new(folder, files)
    return folder


def _write_new(folder: Path, files: dict[str, bytes]) -> None:
    """Writes all the files or none, so that a full disk leaves nothing that looks like a run."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as undo:
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                undo.callback((folder / name).unlink)
                file.write(content)
        undo.pop_all()


def _new_folder(stem: Path) -> Path:
    """Makes the first of stem-1, stem-2, ... that is free. Two processes never get the same."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = stem.with_name(f"{stem.name}-{next(numbers)}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
