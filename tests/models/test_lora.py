import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.core import equations, leaves_by_path
from tests.layers.catalogue import STEPS
from tests.layers.programs import KEY, params_for, quickly, random_params

BLOCK = [pn.MultiHeadAttention(2, qkv_features=12, num_kv_heads=1), pn.Dense(4, use_bias=False)]
MODEL = pn.Sequential(
    [
        pn.Conv(4, (2,)),
        pn.Repeat(pn.Residual(pn.Sequential(BLOCK, name="b"), name="r"), 3, name="stack"),
        pn.Dropout(0.5),
        pn.Dense(7),
    ]
)
ATTENTION = "stack/r/b/multi_head_attention_0"


def shapes(tree, ending=""):
    return {path: a.shape for path, a in leaves_by_path(tree).items() if path.endswith(ending)}


def shapes_with_adapters(model, params, patterns, **options):
    """`pn.lora` with made-up weights, as each draw of its own would be compiled."""
    adapted, made = jax.eval_shape(lambda p: pn.lora(model, p, patterns, **options), params)
    return adapted, random_params(made)


def trained(model, params):
    return quickly(lambda params: model.apply(params, {}, STEPS, train=True, key=KEY)[0])(params)


def as_if_trained(params):
    """All weights are random, but the scales stay."""
    return jax.tree.map_with_path(
        lambda path, old, new: old if path[-1].key == "lora_scale" else new,
        params,
        random_params(params),
    )


@pytest.mark.slow
def test_adapters_start_as_no_change_and_merge_into_the_same_function():
    base = params_for(MODEL, STEPS)
    patterns, merge = ["*/value", "*/out", "*dense_0"], quickly(pn.merge_lora)
    model, params = quickly(lambda base: pn.lora(MODEL, base, patterns, rank=2, alpha=0.5))(base)
    assert shapes(params, "lora_a") == {
        f"{ATTENTION}/value/lora_a": (3, 4, 2),
        f"{ATTENTION}/out/lora_a": (3, 12, 2),
        "stack/r/b/dense_0/lora_a": (3, 4, 2),
        "dense_0/lora_a": (4, 2),
    }
    assert shapes(jax.eval_shape(model.init, KEY, STEPS)[0]) == shapes(params)
    jax.tree.map(np.testing.assert_array_equal, merge(model, params)[1], base)

    params = as_if_trained(params)
    plain, merged = merge(model, params)
    assert plain == MODEL
    head = params["dense_0"]
    expected = head["kernel"] + np.float64(head["lora_a"]) @ head["lora_b"] / 4
    np.testing.assert_allclose(merged["dense_0"]["kernel"], expected, atol=1e-6)
    y = trained(model, params)
    np.testing.assert_allclose(y, trained(plain, merged), atol=1e-5 * abs(y).max())


@pytest.mark.slow
def test_the_seed_draws_the_adapters_and_merging_keeps_a_small_change_of_bfloat16():
    base = {"kernel": np.ones((64, 3), jnp.bfloat16), "bias": np.zeros(3, np.float32)}
    first, again, other = (pn.lora(pn.Dense(3), base, "*", seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first[1]["lora_a"], again[1]["lora_a"])
    assert not np.array_equal(first[1]["lora_a"], other[1]["lora_a"])
    assert np.std(first[1]["lora_a"]) == pytest.approx(1 / 8, rel=0.1)
    small = {"lora_a": np.full((64, 8), 2**-8, np.float32), "lora_b": np.full((8, 3), 2**-8)}
    assert (np.asarray(pn.merge_lora(first[0], base | small)[1]["kernel"]) == 1 + 2**-13).all()


def test_a_gradient_of_the_adapters_makes_no_array_of_a_kernels_size():
    x = np.ones((2, 64), np.float32)
    model, params = shapes_with_adapters(pn.Dense(3), params_for(pn.Dense(3), x), "*")
    adapters = {name: params[name] for name in ("lora_a", "lora_b")}
    traced = jax.make_jaxpr(jax.grad(lambda a, p: model(p | a, x).sum()))(adapters, params)
    assert all(v.aval.size != 64 * 3 for e in equations(traced) for v in e.outvars)


@pytest.mark.slow
def test_fit_trains_the_adapters_alone_and_generate_uses_them():
    tokens = (np.arange(9) + np.arange(16)[:, None]) % 5
    plain = pn.models.Llama(5, 16, 16, 1, 2)
    base, _ = plain.init(KEY, tokens)
    model, params = pn.lora(plain, base, "block_*", rank=4)
    data, loss = (tokens[:, :-1], tokens[:, 1:]), pn.losses.cross_entropy
    options = {"params": params, "trainable": "*/lora_*", "batch_size": 16, "steps": 60}
    params = pn.fit(model, loss, optax.adam(0.03), data, **options).params
    after = leaves_by_path(params)
    assert all(np.array_equal(after[path], leaf) for path, leaf in leaves_by_path(base).items())
    np.testing.assert_array_equal(pn.generate(model, params, tokens[:, :2], steps=7), tokens)


ONE = pn.Sequential([pn.Dense(1, use_bias=False, name="d")])
X = np.ones((2, 1), np.float32)
ONCE = {"batch_size": 2, "steps": 1}


def adapter(**options):
    """Rank 1 on a kernel of 0, with `lora_a @ lora_b` = 2."""
    model, params = pn.lora(ONE, {"d": {"kernel": np.zeros((1, 1), "f")}}, "d", rank=1, **options)
    return model, {"d": params["d"] | {"lora_a": X[:1], "lora_b": 2 * X[:1]}}


def test_an_adapter_keeps_its_scale_under_a_model_with_another_alpha(tmp_path):
    other, base = adapter()
    own = {name: a for name, a in adapter(alpha=4)[1]["d"].items() if name.startswith("lora_")}
    pn.save(tmp_path / "adapter", own)
    params = {"d": base["d"] | pn.load(tmp_path / "adapter")}
    assert (pn.predict(other, params, X) == 8).all()
    assert pn.merge_lora(other, params)[1] == {"d": {"kernel": 8}}


def test_weights_without_a_scale_take_the_models_and_train_on():
    model, params = adapter(alpha=4)
    del params["d"]["lora_scale"]
    assert (pn.predict(model, params, X) == 8).all()
    assert pn.merge_lora(model, params)[1] == {"d": {"kernel": 8}}
    result = pn.fit(
        model, pn.losses.squared_error, optax.sgd(0.0), (X, 0 * X), params=params, **ONCE
    )
    assert result.step_losses[0] == 64


@pytest.mark.parametrize("trainable", [pytest.param(None, marks=pytest.mark.slow), "*/lora_*"])
def test_fit_neither_trains_nor_decays_the_scale_and_a_runs_folder_has_it(trainable, tmp_path):
    model, params = adapter(alpha=4)
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.adam(0.1))
    options = {"params": params, "trainable": trainable, "run_dir": tmp_path, **ONCE}
    result = pn.fit(model, pn.losses.squared_error, optimizer, (X, 0 * X), **options)
    for trained in (result.params, pn.read_run(tmp_path).weights()[0]):
        np.testing.assert_array_equal(trained["d"]["lora_scale"], [4, 1, 2])
        y = pn.predict(adapter()[0], trained, X) - trained["d"]["kernel"]
        np.testing.assert_allclose(y, 4 * 0.9 * 1.9, rtol=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "alpha", "product"),
    [
        (optax.adamw(0.1, weight_decay=2.0), 1, 0.7 * 1.5),
        (optax.chain(optax.add_decayed_weights(0.5), optax.adam(0.1)), 4, 0.9 * 1.9),
    ],
)
def test_weight_decay_in_a_loop_of_ones_own_leaves_the_strength(optimizer, alpha, product):
    model, params = adapter(alpha=4)
    applying = adapter(alpha=alpha)[0]

    @quickly
    def step(params):
        gradients = jax.grad(lambda params: model(params, X).sum())(params)
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return applying(optax.apply_updates(params, updates), X)

    np.testing.assert_allclose(step(params), -0.1 + 4 * product, rtol=1e-4)


def test_pytorchs_tensors_give_the_scale_or_else_the_model_does():
    tensors = pn.save_torch(None, *adapter(alpha=4), {}, X)
    model = adapter(alpha=3)[0]
    assert (pn.predict(model, pn.load_torch(tensors, model, X)[0], X) == 8).all()
    del tensors["d.lora_scale"]
    assert (pn.predict(model, pn.load_torch(tensors, model, X)[0], X) == 6).all()


def test_an_adapted_model_is_not_fitted_on_a_random_base():
    with pytest.raises(ValueError, match="from random weights; pass the params"):
        pn.fit(adapter()[0], pn.losses.squared_error, optax.sgd(0.1), (X, X), **ONCE)


def test_mistakes_are_refused():
    base = params_for(MODEL, STEPS)
    model, params = shapes_with_adapters(MODEL, base, "dense_0", rank=8)
    unbiased = pn.Conv(4, (2,), use_bias=False)  # Its kernel looks like that of repeated Denses.
    adapted, with_adapters = shapes_with_adapters(unbiased, params_for(unbiased, STEPS), "*")
    mistakes = {
        "lora names '\\*/vlaue', but no weights": lambda: pn.lora(MODEL, base, "*/vlaue"),
        "'conv_0', which holds no Dense": lambda: pn.lora(MODEL, base, ["dense_0", "conv_0"]),
        "rank must be at least 1": lambda: pn.lora(MODEL, base, "*", rank=0),
        "have adapters already": lambda: pn.lora(model, params, "*/value"),
        "the model that pn.lora returned, got a Sequential": lambda: pn.merge_lora(MODEL, params),
        "lack the adapters for dense_0": lambda: pn.merge_lora(model, base),
        "dense_0: the params have an adapter": lambda: jax.eval_shape(MODEL, params, STEPS),
        "Only Dense and attention": lambda: jax.eval_shape(adapted, with_adapters, STEPS),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_adapters_of_another_rank_are_refused():
    model = pn.Sequential([pn.Dense(4, name="head")])
    params = params_for(model, x := np.zeros((1, 3), "float32"))
    other, _ = shapes_with_adapters(model, params, "head")
    _, trained = shapes_with_adapters(model, params, "head", rank=2)
    for use in (lambda: other(trained, x), lambda: pn.merge_lora(other, trained)):
        with pytest.raises(ValueError, match="adapters of rank 2"):
            use()


def test_a_name_of_pytorchs_is_answered_with_the_patterns_that_there_are():
    model = pn.Sequential([pn.MultiHeadAttention(2), pn.Dense(4, name="head")])
    params = params_for(model, np.zeros((1, 3, 4), "float32"))
    with pytest.raises(ValueError, match=r"'q_proj'.*'\*/query', '\*/value', 'head'"):
        pn.lora(model, params, "q_proj")
