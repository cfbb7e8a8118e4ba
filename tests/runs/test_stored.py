"""Runs that releases have stored: each opens, and resumes to what its release resumed it to."""

import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import purenet as pn
from tests.runs import stored_cnn

pytestmark = pytest.mark.slow  # Smaller runs of each version are in the quick suite.

STORED = sorted(Path(__file__).parent.glob("cnn-v*"))
for_each_version = pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)


def assert_ends_as(stored, result):
    """Within rounding, as the run is from another processor."""
    expected, got = pn.load(stored / "resumed.safetensors"), stored_cnn.outcome(result)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, leaf), own in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(got), strict=True
    ):
        np.testing.assert_allclose(own, leaf, rtol=1e-4, atol=1e-5, err_msg=str(path))


@for_each_version
def test_a_run_that_was_stopped_inside_an_epoch_resumes_to_its_result(stored, tmp_path):
    folder, epochs = shutil.copytree(stored / "run", tmp_path / "run"), []
    assert [record["stage"] for record in pn.read_run(folder).history] == [0, 0, 0]
    with warnings.catch_warnings(action="ignore"):  # It is from another machine.
        result = stored_cnn.fit(folder, on_epoch=lambda end: epochs.append(end.record["epoch"]))
    assert epochs == [4, 5, 6, 7]
    assert_ends_as(stored, result)
    assert pn.load(folder / "frozen.safetensors")["params"]["stem"]["conv_0"]["kernel"].any()
    for file in (folder / "checkpoints").glob("*.safetensors"):
        assert "stem" not in str(jax.tree.leaves_with_path(pn.load(file)))
    assert pn.weights_sha256(*pn.read_run(folder).weights()) == pn.weights_sha256(
        result.params, result.state
    )


def test_a_seed_trains_the_weights_that_the_first_release_trained():
    assert_ends_as(STORED[0], stored_cnn.fit(None))
