"""What a seed draws is API. A failure here means that published seeds would give other results."""

import contextlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import purenet as pn
from tests.random_flags import FLAGS, for_each_flag
from tests.train.problems import SGD, fit_losses, output_as_loss

GOLDEN = Path(__file__).with_name("golden.json")


def draws(seed):
    order = fit_losses(range(12), batch_size=1, epochs=2, seed=seed).step_losses
    # Each kept input adds its own power of two to the loss, which so spells the mask.
    data = np.float32(2 ** np.arange(16))[None], None
    model = pn.Sequential([pn.Dropout(0.5)])
    losses = pn.fit(model, output_as_loss, SGD, data, batch_size=1, epochs=4, seed=seed).step_losses
    params = pn.init_train_state(pn.Dense(1), SGD, np.ones((1, 4), np.float32), seed=seed).params
    return {
        "order": [" ".join(str(int(row)) for row in epoch) for epoch in order.reshape(2, 12)],
        "masks": [f"{int(loss * 8):016b}"[::-1] for loss in losses],
        "weights": np.ravel(params["kernel"]).tolist(),
    }


@contextlib.contextmanager
def seed_offset():
    jax.config.update("jax_random_seed_offset", 5)
    try:
        yield
    finally:
        jax.config.update("jax_random_seed_offset", 0)


@for_each_flag(FLAGS | {"seed offset": seed_offset})
def test_order_masks_and_weights_are_pinned_under_any_flag(flag):
    for seed, golden in json.loads(GOLDEN.read_text()).items():
        with flag():
            got = draws(int(seed))
        assert got == golden | {"weights": pytest.approx(golden["weights"], rel=1e-5)}


def test_every_example_is_as_likely_in_every_place():
    orders = fit_losses(range(12), batch_size=1, epochs=600).step_losses.reshape(600, 12)
    counts = (orders[:, :, None] == np.arange(12)).sum(0)
    chi_square = ((counts - 50) ** 2 / 50).sum() * 11 / 12
    assert chi_square == pytest.approx(121, abs=4 * np.sqrt(2 * 121))
