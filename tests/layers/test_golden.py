"""What a key draws is API. A failure here means that published seeds would give other results."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import purenet as pn
from tests.random_flags import for_each_flag

GOLDEN = Path(__file__).with_name("golden.json")
MODEL = pn.Sequential(
    [
        pn.Sequential([pn.Conv(2, (2, 2)), pn.BatchNorm(), jax.nn.relu], name="block"),
        pn.Residual(pn.Conv(1, (1, 1)), shortcut=pn.Conv(1, (1, 1), use_bias=False)),
        pn.Flatten(),
        pn.Branch([pn.Dense(2), pn.Dense(2)]),
        pn.Parallel([pn.Dropout(0.5), pn.Dense(2, name="head")]),
        pn.Combine("add"),
    ]
)
DROPOUTS = pn.Branch([pn.Dropout(0.5), pn.Dropout(0.5), pn.Dropout(0.25, name="light")])


def weights(key):
    params, state = MODEL.init(key, np.zeros((1, 2, 2, 1), np.float32))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf).tolist()
        for path, leaf in jax.tree.leaves_with_path({"params": params, "state": state})
    }


def masks(key):
    outputs, _ = DROPOUTS.apply({}, {}, np.ones((2, 4, 8), np.float32), train=True, key=key)
    return ["".join("01"[int(kept)] for kept in np.ravel(y) > 0) for y in outputs]


@for_each_flag(slow=["x64"])
def test_names_weights_and_masks_are_pinned_under_any_flag(flag):
    golden, key = json.loads(GOLDEN.read_text()), jax.random.key(7)
    with flag():
        got = weights(key)
        assert masks(key) == golden["masks"]
    assert list(got) == list(golden["weights"])
    for path, values in golden["weights"].items():
        np.testing.assert_allclose(got[path], values, rtol=1e-5, err_msg=path)


def test_a_raw_key_draws_what_the_typed_key_does():
    assert masks(jax.random.PRNGKey(7)) == masks(jax.random.key(7))


def test_keys_of_another_generator_work():
    assert masks(jax.random.key(7, impl="rbg")) != masks(jax.random.key(8, impl="rbg"))


@pytest.fixture(scope="module")
def drawn():
    """The golden values were drawn under the default flags."""
    model, key = pn.Sequential([pn.Embed(2000, 25), pn.GRU(64)]), jax.random.key(7)
    with jax.enable_x64(True), jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        return jax.device_get(model.init(key, np.zeros((1, 1), np.int32))[0])


def test_the_weights_of_embeddings_and_recurrent_layers_are_pinned_under_other_flags(drawn):
    corners = [leaf.flat[end] for leaf in jax.tree.leaves(drawn) for end in (0, -1)]
    golden = json.loads(GOLDEN.read_text())["sequence weights"]
    np.testing.assert_allclose(corners, golden, atol=1e-5)


def test_each_gate_starts_from_an_orthogonal_matrix_of_its_own(drawn):
    gates = np.split(drawn["gru_0"]["recurrent_kernel"], 3, -1)
    for gate in gates:
        np.testing.assert_allclose(gate.T @ gate, np.eye(64), atol=1e-5)
        assert abs(np.trace(gate)) < 3  # It is a standard normal, but near -5 with QR's own signs.
    assert not np.allclose(gates[0], gates[1])


def test_default_embeddings_have_the_variance_of_flaxs(drawn):
    assert np.std(drawn["embed_0"]["embedding"]) == pytest.approx(25**-0.5, rel=0.01)
