import dataclasses
import functools
import sys
import types

import jax
import numpy as np
import pytest

from benchmarks.networks import _flax, _purenet
from benchmarks.networks.catalogue import NETWORKS, RECIPES, Job
from experiments import recipes


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_network_runs_the_ops_of_the_experiment(name):
    def program(model):
        apply = functools.partial(model.apply, train=True, key=key)
        return str(jax.make_jaxpr(apply)(*jax.eval_shape(model.init, key, x), x))

    recipe, network = recipes.RECIPES[name], NETWORKS[name]
    job = Job(network=name, width=network.width, batch_size=2, steps=1)
    x, key = job.random_data()[0], jax.random.key(0)
    assert program(_purenet.build(job)) == program(recipe.model)
    assert network.batch_size == recipe.batch_size


def test_a_contender_with_another_network_or_a_nan_loss_fails():
    job = Job(network="pooled", width=32, batch_size=1, steps=1, parameter_count=50_186)
    with pytest.raises(ValueError, match="5 parameters, not 50,186"):
        job.check(parameter_count=5, loss=1.0)
    with pytest.raises(ValueError, match="loss is nan"):
        job.check(parameter_count=50_186, loss=float("nan"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_every_library_builds_a_network_of_the_same_size(name):
    import torch

    from benchmarks.networks import _torch

    job = Job(network=name, width=8, batch_size=1, steps=1)
    (x, labels), key = job.random_data(), jax.random.key(0)
    model = _purenet.build(job)
    params, state = jax.eval_shape(model.init, key, x)
    shape = jax.eval_shape(model, params, x, state=state).shape
    assert shape[:-1] == labels.shape

    initialize = functools.partial(_flax.Network(job).init_with_output, train=False)
    logits, variables = jax.eval_shape(initialize, key, x)
    count = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    assert (logits.shape, count) == (shape, _purenet.parameter_count(job))

    theirs = _torch.build(job).eval()
    axis = 1 if job.rank else -1
    logits = theirs(torch.from_numpy(np.moveaxis(x, -1, axis))).movedim(axis, -1)
    assert (logits.shape, _torch.parameter_count(theirs)) == (shape, count)

    half = _purenet.build(dataclasses.replace(job, dtype="bfloat16"))
    params, state = jax.eval_shape(half.init, key, x)
    assert jax.eval_shape(half, params, x, state=state).dtype == "bfloat16"


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_torch_really_works_in_the_layout_that_is_named(channels_last):
    import torch

    from benchmarks.networks import _torch

    take = _torch.batches_of(torch.zeros(4, 28, 28, 1), 2, channels_last=channels_last)
    y = torch.nn.Conv2d(1, 8, 3)(take(torch.arange(2)))
    assert y.is_contiguous(memory_format=torch.channels_last) == channels_last


@pytest.mark.slow
def test_flax_in_a_scan_or_a_cuda_graph_takes_the_same_steps_as_flax_without(monkeypatch):
    losses = []
    monkeypatch.setattr(Job, "check", lambda self, *, loss, **_: losses.append(loss))
    turns = types.SimpleNamespace(start=float, stop=float, report=lambda *_: sys.exit())
    for form in ({}, {"scanned": True}, {"scanned": True, "cuda_graph": True}):
        with pytest.raises(SystemExit):
            _flax.run(turns, network="pooled", width=1, batch_size=2, steps=3, **form)
    assert losses[1:] == pytest.approx([losses[0]] * 2, rel=1e-5)


@pytest.mark.slow
def test_the_section_reports_steps_and_inference(cheaply):
    sizes = "--networks decoder --network-width 2 --network-batch 2"
    tables = cheaply(f"--sections networks {sizes} --network-contenders flax torch")
    rows = tables["decoder, batch 2, float32"]
    assert [row["status"] for row in rows.values()] == ["ok"] * 4
    assert all(min(row["measures"]["inference"]) > 0 for row in rows.values())
