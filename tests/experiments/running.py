"""Runs the experiments in this process, on data that is small enough to compile quickly."""

import contextlib
import io
import json
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import purenet as pn
from experiments._trained import Trained


def command(program, *flags):
    """Runs a module or a script. Returns the exit status, the output and the error output."""
    output, errors, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            start(program, *flags)
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue(), errors.getvalue()


def start(program, *flags):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(sys, "argv", ["", *map(str, flags)])
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        if isinstance(program, str):
            runpy.run_path(program, run_name="__main__")
        else:
            runpy.run_module(program.__name__, run_name="__main__", alter_sys=True)


def trained_in(folder):
    return Trained.load(Path(folder))


def succeed(experiment, *flags):
    status, output, errors = command(experiment, *flags)
    assert status == 0, errors
    return output


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


def skip_drawing(patch):
    """Drawing takes longer than these runs' training, so only the tests of pictures draw."""
    for name in ("_plots.curve", "_plots.compared", "panels"):
        patch.setattr(f"purenet.report.{name}", lambda *_: b"")


def write_colors(path, count=60, seed=0):
    """4 x 5 colour pictures whose class is their brightest channel, stored class by class."""
    labels = np.repeat(np.arange(3), count // 3)
    pictures = np.random.default_rng(seed).integers(0, 60, (count, 4, 5, 3), dtype=np.uint8)
    pictures[np.arange(count), :, :, labels] += 190
    np.savez(path, images=pictures, labels=labels)
    return path


def interrupt_after(patch, epoch, *, times_to_let_pass=0):
    """Makes Ctrl-C come at the end of this epoch of a later run."""
    seen = []

    def on_epoch(end):
        if end.record["epoch"] == epoch:
            seen.append(epoch)
            if len(seen) > times_to_let_pass:
                raise KeyboardInterrupt

    fit = pn.fit
    patch.setattr(pn, "fit", lambda *args, **kwargs: fit(*args, **kwargs | {"on_epoch": on_epoch}))
