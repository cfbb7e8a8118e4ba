"""Three short epochs of a dense network, for the section `memory`."""

import numpy as np

from benchmarks._machine import cpu_facts
from benchmarks._worker import Turns

_EPOCHS, _STEPS, _BATCH, _RATE = 3, 2, 32, 1e-5


def run(turns: Turns, *, name: str, layers: int, width: int) -> None:
    x = np.random.default_rng(0).standard_normal((_STEPS * _BATCH, width), np.float32)
    labels = np.arange(len(x)) % width
    turns.start()
    if name == "torch":
        _in_torch(x, labels, layers)
    else:
        _in_purenet(x, labels, layers, has_callback=name != "purenet")
    turns.report(turns.stop(), cpu_facts())


def _in_purenet(x: np.ndarray, labels: np.ndarray, layers: int, *, has_callback: bool) -> None:
    import jax
    import optax

    import purenet as pn

    pn.fit(
        pn.Sequential([jax.nn.relu, pn.Dense(x.shape[1])] * layers),
        pn.losses.cross_entropy,
        optax.adam(_RATE),
        (x, labels),
        batch_size=_BATCH,
        epochs=_EPOCHS,
        on_epoch=(lambda _: None) if has_callback else None,
        progress=False,
    )


def _in_torch(x: np.ndarray, labels: np.ndarray, layers: int) -> None:
    import torch
    from torch import nn

    width = x.shape[1]
    model = nn.Sequential(*(m for _ in range(layers) for m in (nn.ReLU(), nn.Linear(width, width))))
    optimizer = torch.optim.Adam(model.parameters(), _RATE, fused=True)
    batches = zip(*(torch.from_numpy(a).split(_BATCH) for a in (x, labels)), strict=True)
    for inputs, targets in list(batches) * _EPOCHS:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
