import functools
import importlib.util

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import purenet as pn
from tests.layers.programs import quickly, random_params

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(16, 3)).astype("f")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        x = nn.Dense(4, kernel_init=boxed, name="dense")(x)
        self.sow("losses", "size", x.sum())
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9, name="norm")(x)
        return nn.Dropout(0.5, deterministic=not train)(x)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(3, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.dense(x)))


BLOCK = pn.Sequential([pn.Dense(4, name="dense"), pn.BatchNorm(name="norm"), pn.Dropout(0.5)])


def check_training(params, y, statistics):
    """Of any of the three blocks, after one step from new statistics."""
    hidden = X @ params["dense"]["kernel"]
    normal = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5)
    kept = np.asarray(y) != 0
    assert 0.25 < kept.mean() < 0.75
    close(y, 2 * normal * kept)
    close(statistics["norm"]["mean"], 0.1 * hidden.mean(0))


def check_inference(params, y, statistics):
    mean, var = statistics["norm"]["mean"], statistics["norm"]["var"]
    close(y, (X @ params["dense"]["kernel"] - mean) / np.sqrt(var + 1e-5))


@pytest.fixture(scope="module", params=[LinenBlock(), NnxBlock], ids=["linen", "nnx"])
def guest(request):
    model = pn.Sequential([pn.from_flax(request.param, name="guest")])
    return model, *jax.device_get(model.init(KEY, X))


def statistics_of(state):
    return state["guest"].get("batch_stats", state["guest"])


def test_a_flax_modules_variables_are_plain_nested_dicts(guest):
    _, params, state = guest
    shapes = {"dense": {"kernel": (3, 4), "bias": (4,)}, "norm": {"scale": (4,), "bias": (4,)}}
    assert jax.tree.map(np.shape, params) == {"guest": shapes}
    assert jax.tree.map(np.shape, statistics_of(state)) == {"norm": {"mean": (4,), "var": (4,)}}
    assert len(jax.tree.leaves(state)) == 2


def test_a_flax_module_trains_with_state_and_dropout_and_infers_without(guest):
    model, params, state = guest
    train = jax.jit(lambda key: model.apply(params, state, X, train=True, key=key))
    y, new_state = jax.device_get(train(KEY))
    check_training(params["guest"], y, statistics_of(new_state))
    assert not statistics_of(state)["norm"]["mean"].any()
    assert (train(KEY)[0] == y).all()
    assert (train(jax.random.key(1))[0] != y).any()
    y = jax.jit(model)(params, X, state=new_state)
    check_inference(params["guest"], y, statistics_of(new_state))


def test_gradients_reach_a_flax_module_and_a_frozen_one_keeps_its_state(guest):
    model, params, state = guest

    def total(params):
        y, new_state = model.apply(params, state, X, train=True, key=KEY, frozen=("guest",))
        return y.sum(), new_state

    gradient, new_state = jax.jit(jax.grad(total, has_aux=True))(params)
    close(gradient["guest"]["dense"]["kernel"], np.tile(X.sum(0)[:, None], 4))
    assert not statistics_of(new_state)["norm"]["mean"].any()


def test_a_missing_key_missing_state_and_misshapen_params_are_refused_with_the_path(guest):
    model, params, state = guest
    with pytest.raises(Exception, match=r"guest: .*(PRNG|pass key=)"):
        jax.eval_shape(lambda: model.apply(params, state, X, train=True))
    with pytest.raises(Exception, match=r"guest: .*mean"):
        jax.eval_shape(model, params, X)
    with pytest.raises(Exception, match=r"guest: .*shape"):
        jax.eval_shape(model, jax.tree.map(lambda a: a[..., :1], params), X, state=state)


def test_a_built_nnx_module_brings_the_weights_that_it_had():
    module = nnx.Sequential(nnx.Linear(3, 2, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0)))
    layer = pn.from_flax(module, call=lambda module, x, train: module(x[0]) + x[1])
    module.layers[0].kernel[...] *= 5
    params, _ = layer.init(KEY, (X, 1.0))
    assert params["layers"]["0"].keys() == {"kernel", "bias"}
    close(jax.jit(layer)(params, (X, 1.0))[:, 0], X.sum(1) + 1)


@pytest.mark.slow
def test_a_linen_module_that_holds_a_list_or_has_slashes_in_its_names_computes_as_in_flax():
    module = nn.Sequential([nn.WeightNorm(nn.Dense(2)), nn.leaky_relu])
    layer = pn.from_flax(module)
    ours, theirs = (random_params(jax.eval_shape(each.init, KEY, X)) for each in (layer, module))
    close(quickly(layer)(ours[0], X), quickly(module.apply)(theirs, X))


@pytest.mark.slow
def test_spectral_norm_goes_on_from_its_stored_vector():
    module = nn.SpectralNorm(nn.Dense(2))
    layer = pn.from_flax(module, call=lambda module, x, train: module(x, update_stats=train))
    params, state = random_params(jax.eval_shape(layer.init, KEY, X))
    [sigma, u] = jax.tree.leaves(state)
    stored = {"layer_instance/kernel/sigma": sigma, "layer_instance/kernel/u": u}
    theirs = functools.partial(module.apply, update_stats=True, mutable="batch_stats")
    expected = quickly(theirs)({"params": params, "batch_stats": stored}, X)
    got = quickly(functools.partial(layer.apply, train=True, key=KEY))(params, state, X)
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        close(*pair)


def test_an_nnx_class_may_take_rngs_by_name_only():
    params, _ = jax.eval_shape(pn.from_flax(functools.partial(nnx.Linear, 3, 2)).init, KEY, X)
    assert params["kernel"].shape == (3, 2)


@pytest.mark.parametrize("module", [nn.Dense(2), nnx.Sequential()])
def test_a_flax_module_that_is_not_wrapped_is_refused(module):
    with pytest.raises(TypeError, match=r"nor trained; wrap it in pn\.from_flax"):
        pn.Sequential([module])


def test_a_model_inside_linen_has_its_own_params_batch_stats_and_dropout():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return pn.to_linen(BLOCK, name="inner")(x, train)

    variables = jax.jit(lambda: Outer().init(KEY, X, True))()
    params = variables["params"]["inner"]
    y, changed = jax.jit(
        lambda v: Outer().apply(v, X, True, rngs={"dropout": KEY}, mutable=["batch_stats"])
    )(variables)
    check_training(params, y, changed["batch_stats"]["inner"])
    y = jax.jit(lambda v: Outer().apply(v, X, False))(variables | changed)
    check_inference(params, y, changed["batch_stats"]["inner"])


@pytest.mark.slow
def test_a_model_inside_nnx_trains_under_its_optimizer_and_follows_eval():
    params, state = BLOCK.init(KEY, X)
    inner = pn.to_nnx(BLOCK, params, state, rngs=nnx.Rngs(0))
    outer = nnx.Sequential(inner)
    optimizer = nnx.Optimizer(outer, optax.sgd(1.0), wrt=nnx.Param)

    @nnx.jit
    def step(outer, optimizer):
        gradient, y = nnx.grad(lambda outer: ((y := outer(X)).sum(), y), has_aux=True)(outer)
        optimizer.update(outer, gradient)
        return y

    y = np.asarray(step(outer, optimizer))
    new_params, new_state = inner.to_purenet()
    check_training(params, y, new_state)
    close(new_params["norm"]["bias"], -2.0 * (y != 0).sum(0))
    assert ((step(outer, optimizer) != 0) != (y != 0)).any()
    outer.eval()
    new_params, new_state = inner.to_purenet()
    close(nnx.jit(lambda m: m(X))(outer), jax.jit(BLOCK)(new_params, X, state=new_state))


@pytest.mark.parametrize("wrong", [nn.Dense, pn.Dense(1), 3])
def test_what_is_no_flax_module_is_refused(wrong):
    with pytest.raises(TypeError, match="expected a Flax module"):
        pn.from_flax(wrong)


def test_without_flax_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install flax"):
        pn.to_linen(BLOCK)


def test_a_linen_module_that_holds_its_mode_is_refused_unless_call_keeps_it():
    module = nn.BatchNorm(use_running_average=False)
    with pytest.raises(ValueError, match=r"holds use_running_average=False.*pass call="):
        pn.from_flax(module)
    layer = pn.from_flax(module, call=lambda module, x, train: module(x))
    params, state = layer.init(KEY, X)
    close(jax.jit(layer)(params, X, state=state), (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))
