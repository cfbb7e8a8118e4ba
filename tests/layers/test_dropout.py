import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import purenet as pn

KEY = jax.random.key(0)
COUNT = 2**20


def dropped(rate, shape, key=KEY):
    def run(x, key):
        return pn.Dropout(rate).apply({}, {}, x, train=True, key=key)[0]

    return np.asarray(jax.jit(run)(np.ones(shape, np.float32), key))


@pytest.mark.parametrize("rate", [0.001, 0.25, 0.9])
def test_the_rate_is_the_share_dropped(rate):
    deviation = np.sqrt(rate * (1 - rate) / COUNT)
    assert (dropped(rate, COUNT) == 0).mean() == pytest.approx(rate, abs=4 * deviation + 2**-16)


@pytest.mark.parametrize(("rate", "levels_kept"), [(0.25, 49152), (0.9999, 7), (1 - 1e-9, 1)])
def test_the_scale_is_that_of_the_share_really_kept(rate, levels_kept):
    y = dropped(rate, COUNT)
    assert np.unique(y).tolist() == [0, np.float32(2**16 / levels_kept)]
    expected = COUNT * levels_kept / 2**16
    assert np.count_nonzero(y) == pytest.approx(expected, abs=4 * np.sqrt(expected))


def test_no_element_is_correlated_with_one_at_any_distance():
    signs = dropped(0.5, COUNT) - 1
    correlations = np.fft.irfft(np.abs(np.fft.rfft(signs.astype(np.float64))) ** 2)[1:] / COUNT
    assert np.abs(correlations).max() < 6 / np.sqrt(COUNT)


def test_all_patterns_of_eight_neighbours_are_as_common():
    counts = np.bincount(np.packbits(dropped(0.5, COUNT) > 0), minlength=256)
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert chi_square == pytest.approx(255, abs=4 * np.sqrt(2 * 255))


def test_masks_of_different_steps_and_layers_are_independent():
    model = pn.Branch([pn.Dropout(0.5), pn.Dropout(0.5)])

    def masks(step):
        key = jax.random.fold_in(KEY, step)
        return model.apply({}, {}, np.ones(10_000, np.float32), train=True, key=key)[0]

    signs = np.concatenate(jax.jit(jax.vmap(masks))(np.arange(20))) - 1
    agreement = (1 + signs @ signs.T / 10_000)[np.triu_indices(40, 1)] / 2
    assert np.abs(agreement - 0.5).max() < 0.02
    # No position leans one way over the steps.
    assert signs.mean(0).var() == pytest.approx(1 / 40, rel=0.06)


def test_the_gradient_passes_through_the_same_mask():
    gradient = jax.grad(lambda x: pn.Dropout(0.5).apply({}, {}, x, train=True, key=KEY)[0].sum())
    np.testing.assert_array_equal(jax.jit(gradient)(np.ones(64, np.float32)), dropped(0.5, 64))


def test_rate_one_gives_zeros_with_zero_gradient():
    total = jax.value_and_grad(lambda x: pn.Dropout(1).apply({}, {}, x, train=True)[0].sum())
    value, gradient = total(np.float32([1, np.inf]))
    assert [value, *gradient] == [0, 0, 0]


def test_inference_and_rate_zero_change_nothing_and_need_no_key():
    x = np.float32([1, 2])
    np.testing.assert_array_equal(pn.Dropout(1)({}, x), x)
    np.testing.assert_array_equal(pn.Dropout(0).apply({}, {}, x, train=True)[0], x)


@pytest.mark.parametrize("rate", [1.5, -0.5, float("nan")])
def test_a_rate_that_is_no_share_is_refused(rate):
    with pytest.raises(ValueError, match=r"rate must be in \[0, 1\]"):
        pn.Dropout(rate)


SHARDED = """
import jax, numpy as np, purenet as pn
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
x = jax.device_put(np.ones((4, 8), "float32"), jax.NamedSharding(mesh, jax.P("batch")))
y = jax.jit(lambda x: pn.Dropout(0.5).apply({}, {}, x, train=True, key=jax.random.key(0))[0])(x)
print(y.sharding.shard_shape(y.shape), np.asarray(y).tolist())
"""


@pytest.mark.slow
def test_the_mask_is_the_same_on_two_devices():
    done = subprocess.run(
        [sys.executable, "-c", SHARDED],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == f"(2, 8) {dropped(0.5, (4, 8)).tolist()}", done.stderr
