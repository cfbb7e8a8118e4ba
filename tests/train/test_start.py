"""Starts from which training would run, but not as it is meant: random bases, and stacks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import SGD, output_as_loss

X = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)
ADAPTED, _ = pn.lora(pn.Dense(2), {"kernel": X[:2], "bias": X[0]}, "*", rank=1)
STACK = pn.Repeat(pn.Dense(2, name="layer"), 3)


def start(model, optimizer=SGD, x=X, **options):
    """Only traced."""
    return jax.eval_shape(lambda: pn.init_train_state(model, optimizer, x, seed=0, **options))


def zeros(model, x=X):
    shapes, _ = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)


def fit(model, optimizer=SGD, **options):
    return pn.fit(model, output_as_loss, optimizer, (X, None), batch_size=4, epochs=2, **options)


class Around(pn.Layer):
    """No field shows what it runs."""

    def forward(self, scope, x):
        return scope.run("inner", ADAPTED, x)


@pytest.mark.parametrize(
    ("model", "what"),
    [
        (ADAPTED, "the model"),
        (pn.Sequential([pn.Residual(pn.Remat(ADAPTED))]), "the layer 'residual_0/dense_0'"),
        (Around(), "the layer 'inner'"),
    ],
)
def test_an_adapted_model_needs_params_wherever_it_lies(model, what):
    options = {"seeds": [0], "batch_size": 4, "epochs": 1}
    sweep = functools.partial(pn.sweep, loss=output_as_loss, make_optimizer=lambda: SGD, **options)
    for train in (fit, start, functools.partial(sweep, data=(X, None), vectorize=True)):
        with pytest.raises(ValueError, match=f"{what} is from .* random weights.*model.init"):
            train(model)


def test_a_loaded_model_needs_params_and_one_that_is_built_by_hand_does_not(tmp_path):
    built = pn.models.GPT2(vocab_size=4, n_positions=2, n_embd=2, n_layer=1, n_head=1)
    tokens = np.zeros((1, 2), np.int32)
    pn.models.save(tmp_path, built, zeros(built, tokens), {})
    loaded, params, _ = pn.models.load(tmp_path)
    with pytest.raises(ValueError, match=r"is from pn\.models\.load"):
        start(loaded, x=tokens)
    assert (
        start(loaded, x=tokens, params=params).params.keys() == start(built, x=tokens).params.keys()
    )


def test_the_params_of_init_say_that_a_random_base_is_meant_and_the_scale_stays():
    params, _ = ADAPTED.init(jax.random.key(0), X)
    trained = fit(ADAPTED, optax.adamw(0.1, weight_decay=1), params=params).params
    stayed = [name for name in params if np.array_equal(params[name], trained[name])]
    assert stayed == ["lora_scale"]
    del params["lora_scale"]
    assert start(ADAPTED, params=params, trainable="lora_*").params.keys() == params.keys()


def before_sgd(transformation):
    return optax.chain(transformation, SGD)


def decayed(mask):
    return optax.adamw(0.1, weight_decay=0.5, mask=lambda tree: jax.tree.map_with_path(mask, tree))


BY_LEAF = {
    "muon": optax.contrib.muon(0.1),
    "lamb": optax.lamb(0.1),
    "lars": optax.lars(0.1),
    "adafactor": optax.adafactor(0.1),
    "novograd": optax.novograd(0.1),
    "sm3": optax.sm3(0.1),
    "block clipping": before_sgd(optax.clip_by_block_rms(1e9)),
    "adaptive clipping": before_sgd(optax.adaptive_grad_clip(1.0)),
    "centralize": before_sgd(optax.centralize()),
    "late": optax.MultiSteps(optax.lars(optax.linear_schedule(0, 1, 10, 1000)), 100),
    "mask by rank": decayed(lambda _, leaf: leaf.ndim > 1),
}
BY_VALUE = {
    "clipping": before_sgd(optax.clip_by_global_norm(1.0)),
    "mask by name": decayed(lambda path, _: path[-1].key == "kernel"),
    "mask as a tree": optax.adamw(0.1, mask={"layer": {"kernel": True, "bias": False}}),
    "prodigy": optax.contrib.prodigy(),
    "schedule-free": optax.contrib.schedule_free_adamw(0.1),
    "lbfgs": optax.lbfgs(linesearch=None),
    "wrapped": optax.apply_if_finite(optax.MultiSteps(before_sgd(optax.zero_nans()), 2), 1),
    "flat": optax.flatten(optax.adagrad(0.1)),
    "along the last axis": optax.stateless_with_tree_map(lambda g, _: g / g.sum(-1, keepdims=True)),
}


@pytest.mark.parametrize("name", BY_LEAF)
def test_an_optimizer_that_would_take_a_stack_for_one_weight_is_refused(name):
    with pytest.raises(ValueError, match=r"Repeat stacks .* 'layer/.*pn\.Sequential"):
        start(STACK, BY_LEAF[name])


@pytest.mark.parametrize("name", BY_VALUE)
def test_one_that_treats_the_copies_as_a_list_is_not(name):
    assert start(STACK, BY_VALUE[name]).params["layer"]["kernel"].shape == (3, 2, 2)


def test_stacks_are_found_in_wrappers_and_ladders_and_only_those_that_train_count():
    model, lars = pn.Sequential([pn.Remat(STACK), pn.Dense(1, name="head")]), BY_LEAF["lars"]
    with pytest.raises(ValueError, match="'repeat_0/layer/"):
        fit(model, [SGD, lars], validation=(X, None), stop=pn.Stop(patience=1), params=zeros(model))
    start(model, lars, trainable="head")
    start(model, optax.partition({0: SGD, 1: lars}, {"repeat_0": 0, "head": 1}))
    lone = pn.Repeat(pn.Repeat(pn.Dense(2, use_bias=False), 2), 2)
    start(lone, BY_VALUE["clipping"])
    with pytest.raises(ValueError, match="Repeat stacks"):
        start(lone, lars)


@pytest.mark.slow
def test_a_stack_trains_as_the_list_does_under_clipping_and_a_mask():
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), BY_VALUE["mask by name"])
    listed = pn.Sequential([dataclasses.replace(STACK.layer, name=None)] * 3)

    def stacked(params):
        return {"layer": jax.tree.map(lambda *copies: jnp.stack(copies), *params.values())}

    params, _ = listed.init(jax.random.key(0), X)
    found, expected = fit(STACK, optimizer, params=stacked(params)), fit(listed, optimizer)
    close = functools.partial(np.testing.assert_allclose, atol=1e-6)
    jax.tree.map(close, found.params, stacked(expected.params))
