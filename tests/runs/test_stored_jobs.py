"""What purenet 0.2.0 stored: its unfinished runs resume, and its model and adapter open."""

import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import purenet as pn
from tests.runs import stored_jobs

STORED = Path(__file__).with_name("stored-0.2.0")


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


def test_a_saved_model_gives_its_logits():
    model, params, _ = pn.models.load(STORED / "model")
    logits = pn.predict(model, params, stored_jobs.TOKENS[:2])
    assert_close(logits, pn.load(STORED / "logits.safetensors")["model"])


def test_a_saved_adapter_gives_its_logits():
    model, _ = stored_jobs.adapted_gpt()
    logits = pn.predict(model, pn.load(STORED / "adapter.safetensors"), stored_jobs.TOKENS[:2])
    assert_close(logits, pn.load(STORED / "logits.safetensors")["adapter"])
