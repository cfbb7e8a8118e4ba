"""Models as researchers build them learn, in bfloat16 with float32 weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn


def accuracy_on_unseen_examples(model, loss, inputs, labels):
    data, optimizer = (inputs[:256], labels[:256]), optax.adam(1e-2)
    result = pn.fit(model, loss, optimizer, data, batch_size=32, epochs=15)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((result.params, result.state)))
    logits = pn.predict(model, result.params, inputs[256:], state=result.state)
    assert logits.dtype == jnp.bfloat16
    return (logits.argmax(-1) == labels[256:]).mean()


@pytest.mark.slow
def test_a_causal_transformer_learns_to_repeat_the_token_before():
    tokens = np.random.default_rng(0).integers(0, 6, (320, 5), np.int32)
    labels = np.concatenate([tokens[:, :1], tokens[:, :-1]], 1)
    model = pn.Sequential(
        [
            pn.Embed(6, 16, dtype="bfloat16"),
            pn.Bias(axes=2),
            pn.Residual(pn.Sequential([pn.LayerNorm(), pn.MultiHeadAttention(2, causal=True)])),
            pn.Residual(pn.Sequential([pn.RMSNorm(), pn.Dense(32), jax.nn.gelu, pn.Dense(16)])),
            pn.Dense(6),
        ]
    )
    loss = pn.losses.CrossEntropy(label_smoothing=0.1)
    assert accuracy_on_unseen_examples(model, loss, tokens, labels) > 0.95


@pytest.mark.slow
def test_a_resnet_block_learns_which_way_a_bar_lies():
    random = np.random.default_rng(0)
    images = np.float32(random.normal(size=(320, 6, 6, 1)) / 4)
    images[np.arange(320), random.integers(0, 6, 320)] += 1
    labels = random.integers(0, 2, 320, np.int32)
    images = np.where(labels[:, None, None, None], images.swapaxes(1, 2), images)
    body = [pn.Conv(8, (3, 3), strides=2), pn.BatchNorm(), jax.nn.relu, pn.Conv(8, (3, 3))]
    block = pn.Residual(pn.Sequential(body), shortcut=pn.Conv(8, (1, 1), strides=2))
    model = pn.Sequential(
        [pn.Cast("bfloat16"), block, jax.nn.relu, pn.GlobalAvgPool(), pn.Dense(2)]
    )
    assert accuracy_on_unseen_examples(model, pn.losses.cross_entropy, images, labels) > 0.95
