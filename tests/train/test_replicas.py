"""`fit(replicas=)` has the same bits on any devices. As a program, it trains on eight."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.core import equations
from purenet.train._devices import Devices
from tests.train.problems import MODEL, stripes
from tests.train.program import finish, summary
from tests.train.test_mesh import mesh_of


def loss(logits, labels, *, key):
    noise = 0.1 * jax.random.normal(key, logits.shape)
    return pn.losses.CrossEntropy(ignore_label=-1)(logits + noise, labels)


def train(**options):
    """Two full batches, and one of five examples, which leaves six replicas idle."""
    images, labels = stripes(53)
    labels[::5] = -1
    result = pn.fit(
        MODEL,
        loss,
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-2)),
        (images, labels),
        batch_size=24,
        epochs=3,
        replicas=8,
        augment=lambda key, x: x - x.mean() + 0.1 * jax.random.normal(key, x.shape),
        frozen="conv_0/bias",
        validation=stripes(11, seed=1),
        stop=pn.Stop(patience=5),
        log={"norm": lambda step: optax.tree.norm(step.gradients)},
        **options,
    )
    return summary(result)


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", __name__, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture(scope="module")
def alone():
    with jax.default_device(jax.devices("cpu")[0]):
        return train()


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_run_killed_on_eight_devices_resumes_on_two_to_the_bits_of_one(alone, tmp_path):
    process = start("die", tmp_path)
    _, errors = process.communicate(timeout=600)
    assert process.returncode == -signal.SIGKILL, errors
    assert len(pn.read_run(tmp_path).history) == 1
    with jax.default_device(jax.devices("cpu")[0]):
        assert train(mesh=mesh_of(2), run_dir=tmp_path, resume=True) == alone


@pytest.mark.slow
def test_two_processes_of_two_devices_have_the_bits_of_one(alone):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    pair = [start(number, f"127.0.0.1:{port}") for number in range(2)]
    try:
        assert [finish(process) for process in pair] == [alone, alone]
    finally:
        pair[1].kill()


@pytest.mark.slow
def test_each_layer_computes_on_a_device_of_a_mesh_as_it_does_with_none():
    """A layer that joins or orders its axes otherwise there would round its sums otherwise."""
    from tests.layers.catalogue import CATALOGUE  # It imports Flax, which would slow the program.

    def ops(function, *arguments):
        found = equations(jax.make_jaxpr(function)(*arguments))
        return [
            (each.primitive.name, [getattr(v.aval, "shape", None) for v in each.outvars])
            for each in found
            if each.primitive.name != "shard_map"
        ]

    differing, key, whole = [], jax.random.key(0), {"in_specs": jax.P(), "out_specs": jax.P()}
    for name, entry in CATALOGUE.items():

        def run(weights, x, key, layer=entry.layer):
            return layer.apply(*weights, x, train=True, key=key)

        arguments = jax.eval_shape(entry.layer.init, key, entry.x), entry.x, key
        on_each = jax.shard_map(run, mesh=Devices.of(mesh_of(2)).mesh, check_vma=False, **whole)
        if ops(run, *arguments) != ops(on_each, *arguments):
            differing.append(name)
    assert differing == []


def fit_line(optimizer, **options):
    x = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
    options |= {"batch_size": 12, "epochs": 2}
    return pn.fit(pn.Dense(3), pn.losses.squared_error, optimizer, (x, x), **options)


@pytest.mark.slow
def test_a_line_search_over_six_replicas_has_the_same_bits_on_three_devices():
    with jax.default_device(jax.devices("cpu")[0]):
        plain, one = fit_line(optax.lbfgs()), fit_line(optax.lbfgs(), replicas=6)
        three = fit_line(optax.lbfgs(), replicas=6, mesh=mesh_of(3))
    assert summary(three) == summary(one)
    np.testing.assert_allclose(one.params["kernel"], plain.params["kernel"], atol=1e-5)


def test_devices_that_do_not_divide_the_replicas_and_split_weights_are_refused():
    with pytest.raises(ValueError, match="replicas 6 does not divide among the mesh's 4 devices"):
        fit_line(optax.sgd(0.1), replicas=6, mesh=mesh_of(4))
    with pytest.raises(ValueError, match="replicas cannot go with shard_params"):
        fit_line(optax.sgd(0.1), replicas=6, mesh=mesh_of(2), shard_params=True)


if __name__ == "__main__":
    role, place = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 8 if role == "die" else 2)
    if role == "die":
        train(
            mesh=mesh_of(8), run_dir=place, on_epoch=lambda _: signal.raise_signal(signal.SIGKILL)
        )
    jax.distributed.initialize(place, 2, int(role), coordinator_bind_address=place)
    print(json.dumps(train(mesh=mesh_of(4))))
