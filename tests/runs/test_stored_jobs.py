"""What purenet 0.2.0 stored: its unfinished runs resume, and its model and adapter open."""

import json
import shutil
import warnings

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.train._identity import is_another_model
from tests.runs import stored_jobs
from tests.runs.stored_jobs import STORED

LIBRARIES = pn.read_run(STORED / "lora" / "run").manifest["environment"]
same_libraries = pytest.mark.skipif(
    (LIBRARIES["jax"], LIBRARIES["optax"]) != (jax.__version__, optax.__version__),
    reason="other libraries explain any other digest of that release",
)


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
        pytest.param({"boundary": 10}, "optimizer", marks=same_libraries),
        pytest.param({"rate": 0.3}, "model( or the [a-z]+)*", marks=pytest.mark.slow),
        pytest.param({"channels": 5}, "model", marks=pytest.mark.slow),
    ],
)
def test_a_stored_run_refuses_another_program(change, part, tmp_path):
    folder = shutil.copytree(STORED / "fused_dropout" / "run", tmp_path / "run")
    with pytest.raises(pn.RunError, match=f"as the {part} changed. Go back"):
        fused_dropout(folder, **change)


def test_a_report_of_a_stored_run_takes_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr("purenet.train._report.run_page", lambda *_: b"page")
    folder, data = STORED / "shard_params" / "run", stored_jobs.examples(0, 8)
    page = pn.write_report(folder, stored_jobs.SHARDED, data, path=tmp_path / "page.html")
    assert page.read_bytes() == b"page"


@same_libraries
def test_a_report_of_a_stored_run_refuses_another_model(tmp_path):
    model = pn.Sequential([pn.Flatten(), pn.Dense(8), jax.nn.relu, pn.Dropout(0.25), pn.Dense(4)])
    folder, data = STORED / "shard_params" / "run", stored_jobs.examples(0, 8)
    with pytest.raises(pn.RunError, match="computes something else than the one that was"):
        pn.write_report(folder, model, data, path=tmp_path / "page.html")


@same_libraries
def test_a_stored_loop_refuses_a_boundary_that_its_first_steps_do_not_reach(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "train_loop" / "run", tmp_path / "run")
    optimizer = optax.adam(1e-2)

    def update(gradients, opt_state, params):
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return jax.tree.map(lambda u: u * (opt_state[0].count < 5000), updates), opt_state

    monkeypatch.setattr(optax, "adam", lambda _: optimizer._replace(update=update))
    with pytest.raises(pn.RunError, match="as the step changed"):
        stored_jobs.train_loop(run_dir=folder, resume=True)


@pytest.mark.slow
@same_libraries
def test_no_layer_passes_for_another_than_the_one_that_the_release_traced():
    """If this fails, add the layer to `_uses_retraced_code`, or its stored runs are refused."""
    from tests.layers.catalogue import CATALOGUE

    manifest = pn.read_run(STORED / "shard_params" / "run").manifest
    for name, digest in json.loads((STORED / "layer_digests.json").read_text()).items():
        head = manifest | {"programs": {"model": digest}, "data": {"data": {"examples": 3}}}
        assert not is_another_model(head, CATALOGUE[name].layer, None, CATALOGUE[name].x), name


def test_a_saved_model_gives_its_logits():
    model, params, _ = pn.models.load(STORED / "model")
    logits = pn.predict(model, params, stored_jobs.TOKENS[:2])
    assert_close(logits, pn.load(STORED / "logits.safetensors")["model"])


@pytest.mark.parametrize("has_like", [False, True])
def test_a_saved_adapter_gives_its_logits(has_like):
    model, like = stored_jobs.adapted_gpt()
    params = pn.load(STORED / "adapter.safetensors", like=like if has_like else None)
    logits = pn.predict(model, params, stored_jobs.TOKENS[:2])
    assert_close(logits, pn.load(STORED / "logits.safetensors")["adapter"])
