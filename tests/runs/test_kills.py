import signal
import subprocess
import sys
from pathlib import Path

import pytest

import purenet as pn
from tests.train.line import fit_line
from tests.train.problems import bits
from tests.train.program import finish, start

DYING = """
import os, pathlib, signal, sys
from tests.train.line import fit_line

def fsync(descriptor):
    folder = pathlib.Path(sys.argv[1], "checkpoints")
    if any(folder.glob("*2.safetensors")) and any(folder.glob(".*.partial")):
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
fit_line(epochs=5, run_dir=sys.argv[1])
"""


def test_a_run_that_is_killed_inside_a_save_ends_as_the_unbroken_one(tmp_path):
    command, epochs = [sys.executable, "-c", DYING, tmp_path], []
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=600)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert any(tmp_path.glob("checkpoints/.*.partial"))
    note = {"on_epoch": lambda end: epochs.append(end.record["epoch"])}
    assert bits(fit_line(epochs=5, run_dir=tmp_path, resume=True, **note)) == bits(
        fit_line(epochs=5)
    )
    assert epochs == [3, 4, 5]
    assert not any(tmp_path.glob("checkpoints/.*.partial"))


@pytest.mark.slow
def test_a_run_killed_at_20_random_moments_ends_as_the_unbroken_one(tmp_path):
    cache = "--cache", tmp_path / "compiled"
    unbroken = finish(start(tmp_path / "unbroken", *cache))
    assert len(unbroken["turns"]) == 1

    half_written = 0
    for seed in range(20):
        process = start(tmp_path / "broken", *cache, "--die", seed)
        _, errors = process.communicate(timeout=600)
        assert process.returncode == -signal.SIGKILL, errors
        half_written += any((tmp_path / "broken").rglob(".*.partial"))
    assert half_written >= 3
    assert finish(start(tmp_path / "broken", *cache)) == unbroken

    run = pn.read_run(tmp_path / "broken")
    steps = [resume["step"] for resume in run.manifest["resumes"]]
    assert min(steps) < 8 * (unbroken["turns"][0]["epoch"] - 1) < max(steps)
    assert any(step % 8 for step in steps)
    assert run.history == unbroken["history"]
    assert pn.compare_runs(tmp_path / "unbroken", tmp_path / "broken").identical
