import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import SGD, output_as_loss
from tests.train.test_measures import ACCURACY, in_parts, tokens


def stepped(model, loss, optimizer, batch, **options):
    state = pn.init_train_state(model, optimizer, batch[0], seed=0)
    step = functools.partial(pn.train_step, model, loss, optimizer, **options)
    return state, *jax.jit(step)(state, batch)


def gradient_of_parts(params, x, labels):
    """Of `in_parts` after a Dense, in float64."""
    logits = x @ np.float64(params["kernel"]) + np.float64(params["bias"])
    shares, counts = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), labels >= 0
    slope = (shares - (labels[..., None] == np.arange(3))) * counts[..., None] / counts.sum()
    slope += 0.2 * logits / logits.size
    return {"kernel": np.einsum("bti,bto->io", x, slope), "bias": slope.sum((0, 1))}


@pytest.mark.parametrize("size", [4, pytest.param(7, marks=pytest.mark.slow)])
def test_unequal_micro_batches_give_the_whole_batchs_gradient_with_ignored_labels(size):
    options = {"micro_batch_size": size, "metrics": {"accuracy": ACCURACY}}
    before, after, values = stepped(pn.Dense(3), in_parts, optax.sgd(1.0), tokens(), **options)
    for name, gradient in gradient_of_parts(before.params, *tokens()).items():
        np.testing.assert_allclose(before.params[name] - after.params[name], gradient, atol=1e-6)
    metrics = {"loss": in_parts, "accuracy": ACCURACY}
    assert values == pytest.approx(
        pn.evaluate(pn.Dense(3), before.params, tokens(), metrics=metrics)
    )


@pytest.mark.slow
def test_fit_on_two_devices_with_a_line_search_gives_the_whole_batchs_weights():
    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9, 0.5, 0.5))
    data = jax.tree.map(lambda a: a[1:], tokens())
    train = functools.partial(pn.fit, pn.Dense(3), in_parts, search, data, batch_size=10, epochs=2)
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    whole, split = train(), train(micro_batch_size=4, mesh=mesh)
    np.testing.assert_allclose(split.params["kernel"], whole.params["kernel"], atol=1e-6)
    assert split.history[-1] == pytest.approx(whole.history[-1])
    with pytest.raises(ValueError, match="micro_batch_size 3 does not divide"):
        train(micro_batch_size=3, mesh=mesh)


@pytest.mark.slow
def test_a_batch_that_explicit_axes_split_gives_the_same_gradient():
    data = jax.tree.map(lambda a: a[1:], tokens())
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        batch = jax.device_put(data, jax.P("data"))
        before, after, _ = stepped(pn.Dense(3), in_parts, optax.sgd(1.0), batch, micro_batch_size=4)
    for name, gradient in gradient_of_parts(before.params, *data).items():
        np.testing.assert_allclose(before.params[name] - after.params[name], gradient, atol=1e-6)


def test_batch_norm_sees_the_parts_in_turn():
    x = np.float32([[0], [2], [4], [10], [20]])
    model = pn.BatchNorm(momentum=0.5)
    after = stepped(model, output_as_loss, SGD, (x, None), micro_batch_size=3)[1]
    assert after.state["mean"] == pytest.approx(0.25 * 2 + 0.5 * 15)
    with pytest.raises(ValueError, match="leaves no example alone"):
        pn.fit(model, output_as_loss, SGD, (x, None), batch_size=5, epochs=1, micro_batch_size=2)


@pytest.mark.slow
def test_dropout_draws_for_each_part():
    model, x = pn.Sequential([pn.Bias(), pn.Dropout(0.5)]), np.ones((5, 256), np.float32)
    optimizer = optax.sgd(x.size / 2)
    after = stepped(model, output_as_loss, optimizer, (x, None), micro_batch_size=2)[1]
    # The gradient counts the examples that kept a feature. With one mask, 2 parts would agree.
    kept = -np.round(jax.tree.leaves(after.params)[0])
    assert np.var(kept) == pytest.approx(5 / 4, rel=0.25)


@pytest.mark.slow
def test_memory_falls_with_the_size_and_the_model_runs_once():
    model = pn.Sequential([pn.Dense(32), jnp.tanh] * 3 + [pn.Dense(3)])
    batch = jax.ShapeDtypeStruct((136, 64, 2), "float32"), jax.ShapeDtypeStruct((136, 64), "int32")
    state = jax.eval_shape(lambda: pn.init_train_state(model, SGD, batch[0], seed=0))

    def compiled(size):
        step = functools.partial(pn.train_step, model, in_parts, SGD, micro_batch_size=size)
        return jax.jit(step).lower(state, batch).compile()

    whole, split = compiled(None), compiled(16)
    assert split.memory_analysis().temp_size_in_bytes < (
        whole.memory_analysis().temp_size_in_bytes / 5
    )
    # Once in the loop, and once for the last 8 examples.
    assert split.as_text().count(" dot(") == 2 * whole.as_text().count(" dot(") > 0


@pytest.mark.slow
def test_another_size_is_another_run(tmp_path):
    options = {"batch_size": 11, "epochs": 1, "run_dir": tmp_path}
    pn.fit(pn.Bias(), in_parts, SGD, tokens(), micro_batch_size=11, **options)
    with pytest.raises(pn.RunError, match="micro_batch_size was None and is 4"):
        pn.fit(pn.Bias(), in_parts, SGD, tokens(), micro_batch_size=4, resume=True, **options)
