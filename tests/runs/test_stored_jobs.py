"""What purenet 0.2.0 stored: its unfinished runs resume, and its model and adapter open."""

import dataclasses
import json
import shutil
import warnings

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.layers import LoRA
from purenet.train._identity import is_another_model
from tests.runs import stored_cnn, stored_jobs
from tests.runs.stored_jobs import STORED

slow = pytest.mark.slow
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


@pytest.mark.parametrize(
    "name",
    [
        "fused_dropout",
        "train_loop",
        "shard_params",
        pytest.param("lora", marks=slow),
        pytest.param("attention_loop", marks=slow),
    ],
)
def test_a_run_that_was_stopped_inside_an_epoch_resumes_to_its_result(name, tmp_path):
    job, stored, epochs = getattr(stored_jobs, name), STORED / name, []
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    with warnings.catch_warnings(record=True):  # It is from another machine.
        result = job(
            run_dir=folder, resume=True, on_epoch=lambda end: epochs.append(end.record["epoch"])
        )
    assert epochs == [2, 3]
    assert_close(stored_jobs.outcome(result), pn.load(stored / "resumed.safetensors"))


def fused(activation=jax.nn.relu, channels=4, rate=0.25):
    layers = [pn.Conv(channels, (3, 3)), activation, pn.MaxPool((2, 2)), pn.Dropout(rate)]
    return pn.Sequential([*layers, pn.Flatten(), pn.Dense(3)])


def fused_dropout(folder, *, boundary=9, **settings):
    model = fused(**settings)
    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {boundary: 0.5}), momentum=0.9)
    options = {"batch_size": 8, "epochs": 3, "run_dir": folder, "resume": True}
    pn.fit(model, stored_jobs.LOSS, optimizer, stored_jobs.examples(0, 32), **options)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        pytest.param({"boundary": 10}, "optimizer", marks=same_libraries),
        pytest.param({"rate": 0.3}, "model( or the [a-z]+)*", marks=slow),
        pytest.param({"channels": 5}, "model", marks=slow),
    ],
)
def test_a_stored_run_refuses_another_program(change, part, tmp_path):
    folder = shutil.copytree(STORED / "fused_dropout" / "run", tmp_path / "run")
    with pytest.raises(pn.RunError, match=f"as the {part} changed. Go back"):
        fused_dropout(folder, **change)


def lora_models():
    model = LoRA(stored_jobs.GPT, ("*/query", "*/value"), rank=2, alpha=6)
    return model, dataclasses.replace(model, alpha=5)


def with_tanh(model):
    return pn.Sequential([jax.nn.tanh if x is jax.nn.relu else x for x in model.layers])


IMAGES, TEXTS = stored_jobs.examples(0, 8), (stored_jobs.TOKENS[:, :-1], stored_jobs.TOKENS[:, 1:])
WITH_RELU = pn.Sequential([pn.Flatten(), pn.Dense(8), jax.nn.relu, pn.Dropout(0.25), pn.Dense(4)])


@pytest.mark.parametrize(
    ("name", "model", "other", "data"),
    [
        pytest.param("shard_params", stored_jobs.SHARDED, WITH_RELU, IMAGES, marks=same_libraries),
        ("fused_dropout", fused(), fused(jax.nn.tanh), IMAGES),
        pytest.param("lora", *lora_models(), TEXTS, marks=slow),
    ],
)
def test_a_report_of_a_stored_run_takes_only_its_model(name, model, other, data, tmp_path):
    assert_takes_only(STORED / name / "run", model, other, data, tmp_path)


@slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_report_takes_only_the_runs_model_under_another_jax(version, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "__version__", "99")
    monkeypatch.setattr(jax.lax, "rsqrt", lambda x: x**-0.5)
    folder, model = STORED.with_name(f"cnn-v{version}") / "run", stored_cnn.MODEL
    assert_takes_only(folder, model, with_tanh(model), IMAGES, tmp_path)


def assert_takes_only(folder, model, other, data, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("purenet.train._report.run_page", lambda *_: b"page")
        assert pn.write_report(folder, model, data, path=tmp_path / "a.html").exists()
    with pytest.raises(pn.RunError, match="computes something else than the one that was"):
        pn.write_report(folder, other, data, path=tmp_path / "b.html")


@same_libraries
def test_a_stored_loop_with_attention_refuses_a_longer_schedule(tmp_path):
    folder = shutil.copytree(STORED / "attention_loop" / "run", tmp_path / "run")
    with pytest.raises(pn.RunError, match="as the step changed"):
        stored_jobs.attention_loop(5100, run_dir=folder, resume=True)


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


@slow
@same_libraries
def test_no_layer_passes_for_another_than_the_one_that_the_release_traced():
    """If this fails, add the layer to `_RETRACED`, or its stored runs are refused."""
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
