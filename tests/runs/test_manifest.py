import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.line import fit_line
from tests.train.problems import ONE, Interruption, fit_clock, fit_stripes, interrupt_after


def fit_stored(folder, **options):
    """The call that made the stored runs, which were interrupted after epoch 4."""
    ladder = [ONE, optax.sgd(2.0, momentum=0.0)]
    scores = 0.5, 0.3, 0.4, 0.2, 9, 0.1, 9, 9
    return fit_clock(scores, pn.Stop(patience=1), ladder, run_dir=folder, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, fit_stripes(run_dir=folder, notes={"why": "a test"})


def test_the_folder_tells_what_ran_and_what_came_of_it(run):
    folder, result = run
    found, digest = pn.read_run(folder), pn.weights_sha256(result.params, result.state)
    manifest = found.manifest
    assert (found.history, found.notes) == (result.history, {"why": "a test"})
    assert found.step_losses.tolist() == result.step_losses.tolist()
    assert pn.weights_sha256(*found.weights()) == digest
    assert manifest["result"]["weights_sha256"] == manifest["epochs"][2]["weights_sha256"] == digest
    assert (manifest["settings"]["seed"], manifest["data"]["data"]["examples"]) == (0, 57)
    assert manifest["environment"]["jax"] == jax.__version__
    assert manifest["environment"]["cores"] >= 1
    assert any("float32[8,4,4,1]" in choice.op for choice in found.choices)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert list(lines) == [record | {"format_version": 1} for record in result.history]


def test_the_manifest_names_the_commit_of_the_main_program(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    git("init", "-q")
    (program := tmp_path / "train.py").write_text("first")
    git("add", "train.py")
    git("commit", "-qm", "First")
    program.write_text("second")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(program), raising=False)
    fit_stored(tmp_path / "run", epochs=1)
    found = pn.read_run(tmp_path / "run").manifest["environment"]
    assert (found["git_commit"], found["git_has_changes"]) == (git("rev-parse", "HEAD"), True)


@pytest.mark.slow
def test_a_repeat_is_identical(run, tmp_path):
    with pn.kernels.pin(pn.read_run(run[0]).choices):
        fit_stripes(run_dir=tmp_path)
    comparison = pn.compare_runs(run[0], tmp_path)
    assert (comparison.identical, comparison.differences) == (True, [])
    assert str(comparison).startswith("identical")


def test_a_comparison_names_the_first_epoch_that_differs_and_the_environment(run, tmp_path):
    other = shutil.copytree(run[0], tmp_path / "other")
    manifest = json.loads((other / "manifest.json").read_text())
    manifest["epochs"][1]["weights_sha256"] = "0" * 64
    manifest["environment"]["jax"] = "0.0.1"
    (other / "manifest.json").write_text(json.dumps(manifest))
    assert str(pn.compare_runs(other, run[0])) == (
        "different from epoch 2 on: the weights differ. What else differs:\n"
        f"  jax was '0.0.1' and is '{jax.__version__}'"
    )


def test_a_shorter_run_is_not_identical(tmp_path):
    for epochs in (3, 2):
        fit_line(epochs=epochs, run_dir=tmp_path / str(epochs))
    comparison = pn.compare_runs(tmp_path / "3", tmp_path / "2")
    assert (comparison.first_epoch, comparison.cause) == (3, "the second run ends before it")


@pytest.mark.parametrize("version", [1, 4])
def test_a_stored_run_opens_and_resumes(version, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name(f"run-v{version}"), tmp_path / "run")
    (folder / ".purenet-of-a-killed-save.partial" / "inner").mkdir(parents=True)
    stored = pn.read_run(folder)
    assert (len(stored.history), stored.weights()[0]["time"]) == (4, 4)
    epochs = []
    with warnings.catch_warnings(action="ignore"):  # It is from another machine.
        result = fit_stored(
            folder, resume=True, on_epoch=lambda e: epochs.append(e.record["epoch"])
        )
    assert epochs == [5, 6]
    assert result.history == fit_stored(None).history
    assert (result.params["time"], result.turns[0]["epoch"]) == (6, 4)


def test_notes_that_a_finished_run_was_given_outlast_the_next_resume(tmp_path):
    for notes in ({"verdict": "open"}, {"verdict": "good"}, None):
        fit_line(run_dir=tmp_path, resume=True, notes=notes)
    assert pn.read_run(tmp_path).notes == {"verdict": "good"}


def test_a_newer_run_or_no_run_is_refused(tmp_path):
    with pytest.raises(pn.RunError, match="holds no run"):
        pn.read_run(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format": "purenet run", "format_version": 5}')
    for call in (pn.read_run, fit_stored):
        with pytest.raises(pn.RunError, match=r"format version 5.*upgrade purenet"):
            call(tmp_path)


def test_tensorboard_reads_each_epoch_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with pytest.raises(Interruption):
        fit_stored(tmp_path, tensorboard=True, on_epoch=interrupt_after(2))
    history = fit_stored(tmp_path, tensorboard=True, resume=True).history
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in scalars.Scalars("validation_loss")] == [
        (record["step"], np.float32(record["validation_loss"])) for record in history
    ]


def test_a_run_outlasts_the_removal_of_its_tensorboard_folder(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def clear(end):
        if end.record["epoch"] == 1:
            shutil.rmtree(tmp_path / "tensorboard")

    fit_line(epochs=3, run_dir=tmp_path, tensorboard=True, on_epoch=clear)
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in scalars.Scalars("loss")] == [2, 3]
