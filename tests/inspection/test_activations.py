import jax
import numpy as np
import pytest

import purenet as pn
from tests.inspection.models import CNN, IMAGES, RESIDUAL, VECTORS, Scanned, Twice, drawn


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def dense(params, x):
    return x @ params["kernel"] + params["bias"]


def test_each_layer_of_a_fused_run_gives_its_own_output():
    params, _, x = drawn(CNN, IMAGES)
    found = pn.activations(CNN, params, x)
    assert list(found) == ["conv_0", "relu_0", "max_pool_0", "flatten_0", "head"]
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    conv = np.einsum("bhwcij,ijcf->bhwf", windows, params["conv_0"]["kernel"])
    conv += params["conv_0"]["bias"]
    close(found["conv_0"], conv)
    close(found["relu_0"], conv.clip(0))
    close(found["max_pool_0"], conv.clip(0).reshape(2, 4, 2, 4, 2, 4).max((2, 4)))


def test_training_mode_reaches_batch_norm_and_dropout():
    params, state, x = drawn(RESIDUAL, VECTORS)
    paths = ["block", "block/body/batch_norm_0", "dropout_0"]
    key = jax.random.key(0)
    found = pn.activations(RESIDUAL, params, x, paths, state=state, train=True, key=key)
    block, norm, dropped = (np.asarray(found[path]) for path in paths)
    assert found.keys() == set(paths)
    close(norm.mean(0), params["block"]["body"]["batch_norm_0"]["bias"])
    assert set(np.unique(dropped / block)) == {0, 2}


def test_an_activation_can_be_differentiated():
    params, _, x = drawn(model := pn.Sequential([pn.Dense(3), pn.Dense(1)]), VECTORS)
    gradient = jax.jit(jax.grad(lambda x: pn.activations(model, params, x)["dense_0"].sum()))(x)
    close(gradient, np.tile(params["dense_0"]["kernel"].sum(1), (2, 1)))


@pytest.mark.parametrize(
    ("model", "path"), [(Twice(pn.Dense(4)), "inner"), (Scanned(pn.Dense(4), 2), "cell")]
)
def test_a_layer_that_runs_again_gives_each_output_in_order_at_every_call(model, path):
    params, _, x = drawn(model, VECTORS)
    for scaled in (x, 2 * x):
        first = dense(params[path], scaled)
        close(
            pn.activations(model, params, scaled, path)[path], [first, dense(params[path], first)]
        )


def test_runs_outside_and_inside_a_scan_keep_their_order():
    class Around(pn.Layer):
        def forward(self, scope, x):
            x = scope.run("cell", cell := pn.Bias(), x)
            params, _ = scope.pure("cell", cell, x)
            x, _ = jax.lax.scan(lambda x, _: (cell(params, x), None), x, length=2)
            return scope.run("cell", cell, x)

    params, x = {"cell": {"bias": np.float32([1])}}, np.float32([[0]])
    assert np.ravel(pn.activations(Around(), params, x)["cell"]).tolist() == [1, 2, 3, 4]


LOOPED = pn.Sequential([Scanned(pn.Bias(), 2, name="loop"), pn.Bias(name="head")])
BIASES = {"loop": {"cell": {"bias": np.float32([1])}}, "head": {"bias": np.float32([10])}}
THREE = np.float32([[3]])


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.jacfwd, jax.vmap])
def test_a_layer_under_scan_is_refused_where_its_value_or_gradient_would_be_wrong(transform):
    def inner(x):
        return pn.activations(LOOPED, BIASES, x.reshape(1, 1), "loop/cell")["loop/cell"][0].sum()

    with pytest.raises(ValueError, match="'loop/cell' runs under a JAX transform"):
        transform(inner)(THREE)


def test_under_grad_a_layer_under_scan_can_be_read_as_long_as_no_gradient_reaches_it():
    def loss(x):
        found = pn.activations(LOOPED, BIASES, x)
        return (found["head"] * jax.lax.stop_gradient(found["loop/cell"][1])).sum(), found

    gradient, found = jax.grad(loss, has_aux=True)(THREE)
    assert gradient.item() == 5
    assert np.ravel(found["loop/cell"]).tolist() == [4, 5]


def test_under_vmap_the_layers_around_a_scan_can_be_read():
    found = jax.vmap(lambda x: pn.activations(LOOPED, BIASES, x))(np.stack([THREE, -THREE]))
    assert {path: y.ravel().tolist() for path, y in found.items()} == {
        "loop": [5, -1],
        "head": [15, 9],
    }


@pytest.mark.parametrize("transform", [jax.jacrev, jax.vmap])
def test_a_transform_that_does_not_reach_the_model_leaves_its_activations_alone(transform):
    def scaled(scale):
        return scale * pn.activations(LOOPED, BIASES, THREE, "loop/cell")["loop/cell"][1].sum()

    assert transform(scaled)(np.float32([1])).item() == 5


def test_a_path_that_matches_nothing_lists_the_near_ones():
    params, state, x = drawn(RESIDUAL, VECTORS)
    with pytest.raises(ValueError, match=r"'block/dense_0' \(nearest: block/body/dense_0"):
        pn.activations(RESIDUAL, params, x, ["block", "block/dense_0"], state=state)
