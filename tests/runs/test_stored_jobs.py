"""What purenet 0.2.0 stored: its unfinished runs resume, and its model and adapter open."""

import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.runs import stored_jobs

STORED = Path(__file__).with_name("stored-0.2.0")
VERSIONS = jax.__version__, optax.__version__


def assert_close(got, expected):
    """Within rounding, as the files are from another processor."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, leaf), own in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(got), strict=True
    ):
        np.testing.assert_allclose(own, leaf, rtol=1e-4, atol=1e-5, err_msg=str(path))


@pytest.mark.parametrize("job", stored_jobs.JOBS, ids=lambda job: job.__name__)
def test_a_run_that_was_stopped_inside_an_epoch_resumes_to_its_result(job, tmp_path):
    stored, epochs = STORED / job.__name__, []
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    with warnings.catch_warnings(record=True):  # It is from another machine.
        result = job(
            run_dir=folder, resume=True, on_epoch=lambda end: epochs.append(end.record["epoch"])
        )
    assert epochs == [2, 3]
    assert_close(stored_jobs.outcome(result), pn.load(stored / "resumed.safetensors"))


def fused_dropout(folder, *, channels=4, rate=0.25, boundary=9):
    fused = [pn.Conv(channels, (3, 3)), jax.nn.relu, pn.MaxPool((2, 2)), pn.Dropout(rate)]
    model = pn.Sequential([*fused, pn.Flatten(), pn.Dense(3)])
    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {boundary: 0.5}), momentum=0.9)
    options = {"batch_size": 8, "epochs": 3, "run_dir": folder, "resume": True}
    pn.fit(model, stored_jobs.LOSS, optimizer, stored_jobs.examples(0, 32), **options)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"boundary": 10}, "optimizer"),
        pytest.param({"rate": 0.3}, "model( or the [a-z]+)*", marks=pytest.mark.slow),
        pytest.param({"channels": 5}, "model", marks=pytest.mark.slow),
    ],
)
def test_a_stored_run_refuses_another_program(change, part, tmp_path):
    folder = shutil.copytree(STORED / "fused_dropout" / "run", tmp_path / "run")
    stored = pn.read_run(folder).manifest["environment"]
    if part == "optimizer" and (stored["jax"], stored["optax"]) != VERSIONS:
        pytest.skip("the digest of that release holds no integers of their own")
    with pytest.raises(pn.RunError, match=f"as the {part} changed. Go back"):
        fused_dropout(folder, **change)


def test_a_report_of_a_stored_run_takes_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr("purenet.train._report.run_page", lambda *_: b"page")
    folder, data = STORED / "shard_params" / "run", stored_jobs.examples(0, 8)
    page = pn.write_report(folder, stored_jobs.SHARDED, data, path=tmp_path / "page.html")
    assert page.read_bytes() == b"page"


def test_a_saved_model_gives_its_logits():
    model, params, _ = pn.models.load(STORED / "model")
    logits = pn.predict(model, params, stored_jobs.TOKENS[:2])
    assert_close(logits, pn.load(STORED / "logits.safetensors")["model"])


def test_a_saved_adapter_gives_its_logits():
    model, _ = stored_jobs.adapted_gpt()
    logits = pn.predict(model, pn.load(STORED / "adapter.safetensors"), stored_jobs.TOKENS[:2])
    assert_close(logits, pn.load(STORED / "logits.safetensors")["adapter"])
