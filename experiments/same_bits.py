"""Train a small network, and print a digest that is the same on every x86-64 processor."""

import argparse
import hashlib
from typing import Any

import jax
import numpy as np
import optax

import purenet as pn
from purenet.data.augment import Compose, Cutout, Rotate, Scale, Shift


def attending() -> pn.Layer:
    attention = pn.MultiHeadAttention(2, causal=True, rotary=10_000.0, dropout_rate=0.1)
    dense = [pn.LayerNorm(), pn.Dense(32), jax.nn.gelu, pn.Dense(16)]
    halves: Any = [pn.RMSNorm(), attention], dense
    return pn.Sequential([pn.Residual(pn.Sequential(half)) for half in halves])


def every_layer() -> pn.Layer:
    """It treats a digit as an image, then as a sequence, and last as a vector."""
    image: list[Any] = [
        *(pn.Conv(8, (3, 3)), pn.BatchNorm(), jax.nn.relu, pn.MaxPool((4, 4))),
        *(pn.ConvTranspose(8, (2, 2), strides=2), pn.GroupNorm(2), pn.AvgPool((2, 2))),
        *(pn.Resize((8, 8)), pn.Branch([pn.AdaptiveAvgPool((3, 3)), pn.AdaptiveMaxPool((3, 3))])),
        pn.Concatenate(),
    ]
    sequence = [pn.Reshape((9, 16)), pn.Bias(2), attending(), pn.Branch([pn.LSTM(8), pn.GRU(8)])]
    vector = [pn.Combine("mul"), pn.GlobalAvgPool(), pn.Dropout(0.1), pn.Dense(10)]
    return pn.Sequential([*image, *sequence, *vector])


def task(network: str) -> tuple[pn.Layer, tuple[np.ndarray, np.ndarray], Any]:
    """The model, 64 examples, and their augmentation."""
    images, labels = (array[:64] for array in pn.data.mnist_sample().train)
    if network == "transformer":  # It predicts each pixel of a row from those before it.
        tokens = np.int32(images[:, 14, :, 0] * 15).clip(0, 15)
        model = pn.Sequential([pn.Embed(16, 16), pn.Repeat(attending(), 2), pn.Dense(16)])
        return model, (tokens[:, :-1], tokens[:, 1:]), None
    if network == "lstm":
        model = pn.Sequential([pn.LSTM(48), pn.Flatten(), pn.Dense(10)])
        return model, (images[..., 0], labels), None
    augment = Compose([Rotate(10), Scale(0.9, 1.1), Shift(2), Cutout(4)])
    return every_layer(), (images, labels), augment


def digest(network: str) -> str:
    """Of the trained weights and each step's loss."""
    model, data, augment = task(network)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-2))
    options: Any = {"batch_size": 32, "epochs": 2, "augment": augment, "progress": False}
    result = pn.fit(model, pn.losses.cross_entropy, optimizer, data, **options)
    weights = pn.weights_sha256(result.params, result.state)
    return hashlib.sha256(weights.encode() + result.step_losses.tobytes()).hexdigest()[:16]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    networks = ["layers", "transformer", "lstm"]
    parser.add_argument("network", nargs="?", default=networks[0], choices=networks)
    print(digest(parser.parse_args().network))
