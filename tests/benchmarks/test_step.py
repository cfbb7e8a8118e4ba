import dataclasses
import sys
import types

import jax
import numpy as np
import pytest

import purenet as pn
from benchmarks.step import _flax
from benchmarks.step._job import Job
from benchmarks.step.contenders import RECIPE_NAMES, describe, make_job, select
from experiments.recipes import RECIPES


def job_for(recipe):
    return make_job(recipe, steps=1, kernels="auto")


@pytest.fixture(scope="module", params=RECIPE_NAMES)
def network(request):
    """A recipe's layers without dropout, random weights in layer order, images and logits."""
    model, job = RECIPES[request.param].model, job_for(request.param)
    images = job.random_data()[0][:2]
    random = np.random.default_rng(0)
    shapes, _ = jax.eval_shape(model.init, jax.random.key(0), images)
    params = jax.tree.map(lambda x: random.normal(0, 0.1, x.shape).astype(np.float32), shapes)
    with pn.kernels.implementation("xla"), jax.default_matmul_precision("highest"):
        logits = jax.jit(model)(params, images)
    layers = [layer for layer in job.layers if layer["kind"] != "dropout"]
    return layers, [params[name] for name in model.children if name in params], images, logits


def test_flax_computes_what_the_recipe_does(network):
    layers, weights, images, logits = network
    names = [f"layers_{index}" for index, layer in enumerate(layers) if "outputs" in layer]
    variables = {"params": dict(zip(names, weights, strict=True))}
    with jax.default_matmul_precision("highest"):
        theirs = jax.jit(_flax.build(layers).apply)(variables, images)
    np.testing.assert_allclose(theirs, logits, atol=1e-3)


@pytest.mark.slow
def test_torch_computes_what_the_recipe_does(network):
    torch = pytest.importorskip("torch")
    from benchmarks.step import _torch

    layers, weights, images, logits = network
    model = _torch.build(layers, channels_last=True)
    weighted = [module for module in model if hasattr(module, "weight")]
    for module, leaves in zip(weighted, weights, strict=True):
        order = (3, 2, 0, 1) if leaves["kernel"].ndim == 4 else (1, 0)
        module.weight.data = torch.from_numpy(leaves["kernel"]).permute(order)
        module.bias.data = torch.from_numpy(leaves["bias"])
    theirs = model(_torch.in_layout(torch.from_numpy(images), channels_last=True))
    np.testing.assert_allclose(theirs.detach(), logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_torch_really_works_in_the_layout_that_is_named(channels_last):
    torch = pytest.importorskip("torch")
    from benchmarks.step import _torch

    convolution = _torch.build(job_for("pooled").layers, channels_last=channels_last)[0]
    y = convolution(_torch.in_layout(torch.zeros(2, 28, 28, 1), channels_last=channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last) == channels_last


def test_the_peers_are_given_the_recipes_dropout():
    assert [layer["rate"] for layer in job_for("pooled").layers if "rate" in layer] == [0.25, 0.25]


@pytest.mark.parametrize("layer", [pn.Conv(8, (3, 3), strides=2), pn.BatchNorm(), jax.nn.gelu])
def test_a_layer_that_the_peers_would_not_reproduce_is_refused(layer):
    with pytest.raises(ValueError, match="no counterpart"):
        describe(pn.Sequential([layer]))


def test_a_contender_with_another_network_or_a_nan_loss_fails():
    with pytest.raises(ValueError, match="5 parameters, not 50,186"):
        job_for("pooled").check(parameter_count=5, loss=1.0)
    with pytest.raises(ValueError, match="loss is nan"):
        job_for("wide").check(parameter_count=1_625_866, loss=float("nan"))


def test_a_cpu_gets_no_cuda_graphs_and_few_steps_of_flax_in_a_scan():
    job = make_job("wide", steps=50, kernels="auto")
    chosen = select(["purenet", "flax-scan", "torch"], job)
    assert {c.name: (c.repeats, c.settings["steps"]) for c in chosen} == {
        "purenet": (50, 50),
        "flax-scan": (2, 2),
        "torch-nchw": (50, 50),
        "torch-channels-last": (50, 50),
        "torch-compile": (50, 50),
    }


@pytest.mark.slow
def test_flax_in_a_scan_takes_the_same_steps_as_flax_without(monkeypatch):
    losses = []
    monkeypatch.setattr(Job, "check", lambda self, *, loss, **_: losses.append(loss))
    layers = describe(pn.Sequential([pn.Flatten(), pn.Dense(10)]))
    settings = dataclasses.asdict(job_for("wide")) | {"layers": layers, "steps": 3}
    turns = types.SimpleNamespace(start=float, stop=float, report=lambda *_: sys.exit())
    for scanned in (False, True):
        with pytest.raises(SystemExit):
            _flax.run(turns, scanned=scanned, **settings)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
