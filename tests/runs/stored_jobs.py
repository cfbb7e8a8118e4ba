"""Jobs whose unfinished runs a release has stored, and a model and an adapter that it has saved.

`python -m tests.runs.stored_jobs FOLDER` stores them with the purenet at hand. FOLDER/JOB has the
stopped run in `run`, and what it resumes to in `resumed.safetensors`. All inputs and given weights
come from whole numbers, so that no version of NumPy gives others.
"""

import contextlib
import math
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.runs.stored_cnn import examples
from tests.train.problems import after_each_dispatch

STORED = Path(__file__).with_name("stored-0.2.0")
LOSS = pn.losses.cross_entropy
GPT = pn.models.GPT2(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
TOKENS = np.int32((np.arange(14)[:, None] * 5 + np.arange(7) ** 2) % 16)
STOPPED_AT = 6
"""The step: the second of four in epoch 2."""


def fixed_params(shapes):
    def fixed(leaf):
        numbers = np.arange(math.prod(leaf.shape)) + leaf.ndim
        return np.float32((numbers**2 * 7 + numbers * 3) % 23 - 11).reshape(leaf.shape) / 32

    return jax.tree.map(fixed, shapes)


def gpt_params():
    return fixed_params(jax.eval_shape(GPT.init, jax.random.key(0), TOKENS)[0])


def adapted_gpt():
    return pn.lora(GPT, gpt_params(), ["*/query", "*/value"], rank=2, alpha=6, seed=3)


def lora(**options):
    """Attention with dropout, and adapters on a frozen base."""
    model, params = adapted_gpt()
    # Another processor or jax draws other last bits, and a resume compares the weights' digest.
    for name, drawn in pn.load(STORED / "lora" / "drawn.safetensors").items():
        layer = params["block_0"]["attention"][name]
        np.testing.assert_allclose(layer["lora_a"], drawn, atol=1e-6)
        layer["lora_a"] = drawn
    data = TOKENS[:, :-1], TOKENS[:, 1:]
    options |= {"params": params, "trainable": "*/lora_*"}
    return pn.fit(model, LOSS, optax.adam(1e-2), data, batch_size=4, epochs=3, seed=5, **options)


def fused_dropout(**options):
    """A convolution that is one op with its ReLU, pool and dropout, under a schedule."""
    fused = [pn.Conv(4, (3, 3)), jax.nn.relu, pn.MaxPool((2, 2)), pn.Dropout(0.25)]
    model = pn.Sequential([*fused, pn.Flatten(), pn.Dense(3)])
    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {9: 0.5}), momentum=0.9)
    return pn.fit(model, LOSS, optimizer, examples(0, 32), batch_size=8, epochs=3, **options)


def train_loop(**options):
    model = pn.Sequential([pn.Flatten(), pn.Dropout(0.25), pn.Dense(3)])
    optimizer, (images, labels) = optax.adam(1e-2), examples(0, 32)

    def step(carry, batch, key):
        def objective(params):
            logits, _ = model.apply(params, {}, batch[0], train=True, key=key)
            return LOSS(logits, batch[1]).mean()

        params, opt_state = carry
        value, gradients = jax.value_and_grad(objective)(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), {"loss": value}

    params = fixed_params(jax.eval_shape(model.init, jax.random.key(0), images)[0])
    carry = params, optimizer.init(params)
    return pn.train_loop(step, carry, (images, labels), batch_size=8, epochs=3, seed=2, **options)


def attention_loop(decay_steps=5000, **options):
    """A step of one's own with attention, under a schedule whose length no early loss shows."""
    model = pn.MultiHeadAttention(2, causal=True)
    optimizer = optax.sgd(optax.cosine_decay_schedule(0.1, decay_steps))
    sequences = examples(0, 16)[0][..., 0]

    def step(carry, batch, key):
        params, opt_state = carry
        value, gradients = jax.value_and_grad(lambda p: (model(p, batch) ** 2).mean())(params)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return (optax.apply_updates(params, updates), opt_state), {"loss": value}

    params = fixed_params(jax.eval_shape(model.init, jax.random.key(0), sequences)[0])
    carry = params, optimizer.init(params)
    return pn.train_loop(step, carry, sequences, batch_size=4, epochs=3, **options)


SHARDED = pn.Sequential([pn.Flatten(), pn.Dense(8), jax.nn.tanh, pn.Dropout(0.25), pn.Dense(4)])


def shard_params(**options):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    options |= {"mesh": mesh, "shard_params": True, "frozen": "dense_1"}
    optimizer = optax.sgd(0.1, momentum=0.9)
    return pn.fit(SHARDED, LOSS, optimizer, examples(0, 32), batch_size=8, epochs=3, **options)


JOBS = [lora, fused_dropout, train_loop, attention_loop, shard_params]


def outcome(result):
    if hasattr(result, "carry"):
        weights, losses = result.carry[0], result.step_values["loss"]
    else:
        weights, losses = result.params, result.step_losses
    return {"params": jax.device_get(weights), "step_losses": losses, "history": result.history}


def store_run(job, folder):
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        after_each_dispatch(
            patch, lambda n: n == STOPPED_AT and os.kill(os.getpid(), signal.SIGINT)
        )
        job(run_dir=folder / "run", steps_per_dispatch=1)
    (folder / "run" / ".lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        resumed = job(run_dir=shutil.copytree(folder / "run", Path(scratch, "run")), resume=True)
    pn.save(folder / "resumed.safetensors", outcome(resumed))


def store_models(folder):
    """`model` is a saved GPT-2, and `adapter.safetensors` has adapters' weights for it."""
    pn.models.save(folder / "model", GPT, gpt_params(), {})
    model, params = adapted_gpt()
    params = fixed_params(params)
    pn.save(folder / "adapter.safetensors", params)
    logits = {"model": GPT(gpt_params(), TOKENS[:2]), "adapter": model(params, TOKENS[:2])}
    pn.save(folder / "logits.safetensors", logits)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for job in JOBS:
        store_run(job, Path(sys.argv[1], job.__name__))
    store_models(Path(sys.argv[1]))
