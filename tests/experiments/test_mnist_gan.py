"""The GAN, in processes of its own."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import purenet as pn
from tests.experiments.running import result_in, write_colors

pytestmark = pytest.mark.slow


def start(folder, *flags):
    command = [sys.executable, "-m", "experiments.mnist_gan", "--out", folder, *map(str, flags)]
    more = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | more, **pipes)


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output


@pytest.fixture
def flags(tmp_path):
    return ["--data", write_colors(tmp_path / "colors.npz"), "--batch-size", 16]


def test_killed_at_random_moments_it_ends_on_the_unbroken_run_which_draws_the_class(
    flags, tmp_path
):
    flags, chance = [*flags, "--steps", 605, "--validate-every", 10], random.Random(0)
    finish(start(tmp_path / "whole", *flags))
    for _ in range(3):
        with start(tmp_path / "killed", *flags, "--resume") as process:
            next(line for line in process.stdout if line.startswith("steps ") and "critic" in line)
            time.sleep(chance.uniform(0, 0.2))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    finish(start(tmp_path / "killed", "--resume"))
    assert pn.compare_runs(tmp_path / "whole", tmp_path / "killed").identical
    assert len(pn.read_run(tmp_path / "killed").manifest["resumes"]) == 3
    assert result_in(tmp_path / "killed")["test_accuracy"] > 0.8
    assert "Samples, a row for each class" in (tmp_path / "killed" / "report.html").read_text()


def test_two_devices_match_one_within_rounding(flags, tmp_path):
    for devices in "12":
        finish(start(tmp_path / devices, *flags, "--steps", 5, "--devices", devices))
    one, two = (pn.read_run(tmp_path / devices) for devices in "12")
    assert two.manifest["environment"]["devices"] == 2
    for first, second in zip(
        *(jax.tree.leaves((r.carry(), r.step_values)) for r in (one, two)), strict=True
    ):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-5)
