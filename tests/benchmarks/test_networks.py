import dataclasses
import functools

import jax
import numpy as np
import pytest

from benchmarks.networks import _flax, _purenet
from benchmarks.networks.catalogue import NETWORKS, Job

pytestmark = pytest.mark.slow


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


def test_the_section_reports_steps_and_inference(cheaply):
    sizes = "--networks decoder --network-width 2 --network-batch 2"
    tables = cheaply(f"--sections networks {sizes} --network-contenders flax torch")
    rows = tables["decoder in float32"]
    assert [row["status"] for row in rows.values()] == ["ok"] * 3
    assert all(min(row["measures"]["inference"]) > 0 for row in rows.values())
