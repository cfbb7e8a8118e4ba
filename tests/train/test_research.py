"""Losses with a key, with params or of a whole batch; `log`, `on_steps` and `validate`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.losses import OfBatch, squared_error

_RANDOM = np.random.default_rng(0)
X, Y = (_RANDOM.normal(size=(20, n)).astype(np.float32) for n in (3, 2))
MODEL, SGD = pn.Dense(2), optax.sgd(0.1)
PARAMS = MODEL.init(jax.random.key(0), X)[0]
LOG = {
    "norm": lambda step: optax.tree.norm(step.gradients),
    "move": lambda step: optax.tree.norm(step.updates) / optax.tree.norm(step.params),
    "number": lambda step: step.number,
}


def fit(loss=squared_error, **options):
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "params": PARAMS} | options
    return pn.fit(MODEL, loss, SGD, (X, Y), **options)


def spread(outputs, targets):
    return outputs.var(0).sum()


def penalty(outputs, targets, *, params):
    return (params["kernel"] ** 2).sum()


def in_parts(outputs, targets, *, params):
    return {
        "error": squared_error(outputs, targets),
        "spread": OfBatch(spread)(outputs, targets) / 2,
        "penalty": 0.1 * OfBatch(penalty),
        "bias": OfBatch(params["bias"].sum()),
    }


def noisy(outputs, targets, *, key):
    return squared_error(outputs, targets + jax.random.normal(key, targets.shape))


@pytest.mark.slow
def test_a_log_changes_no_bit_of_a_training_that_xla_optimizes():
    model = pn.Sequential([pn.Dense(64), pn.LayerNorm(), pn.Dense(130), jnp.tanh, pn.Dense(2)])

    def decayed(outputs, targets, *, params):  # Its gradients end in a product and a sum.
        return squared_error(outputs, targets) + 0.01 * optax.tree.norm(params, squared=True)

    def digest(log):
        result = pn.fit(model, decayed, optax.adam(0.01), (X, Y), batch_size=10, epochs=9, log=log)
        return pn.weights_sha256(result.params, result.state)

    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        total = {"total": lambda step: optax.tree.sum(step.gradients)}
        assert digest(LOG) == digest(total) == digest(None)
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def test_parts_of_the_batch_and_logged_values_are_those_of_a_plain_optax_loop():
    def loss(params, x, y):
        out = x @ params["kernel"] + params["bias"]
        own = 0.1 * (params["kernel"] ** 2).sum() + params["bias"].sum()
        return ((out - y) ** 2).mean() + 0.5 * out.var(0).sum() + own

    params, expected, gradient = PARAMS, [], jax.jit(jax.value_and_grad(loss))
    for number, first in enumerate([0, 8, 16] * 2):
        value, gradients = gradient(params, X[first : first + 8], Y[first : first + 8])
        norm = optax.tree.norm(gradients)
        expected.append([value, norm, 0.1 * norm / optax.tree.norm(params), number])
        params = optax.apply_updates(params, SGD.update(gradients, SGD.init(params))[0])
    result = fit(in_parts, log=LOG, validation=(X, Y))
    assert list(result.step_values) == ["loss", *LOG]
    np.testing.assert_allclose(np.transpose([*result.step_values.values()]), expected, rtol=1e-5)
    last = result.history[-1]
    assert last["number"] == pytest.approx((3 * 8 + 4 * 8 + 5 * 4) / 20)
    assert last["validation_bias"] == pytest.approx(float(params["bias"].sum()), rel=1e-5)


def test_the_key_of_a_loss_follows_from_the_seed_and_the_step():
    def draw(outputs, targets, key):
        return 0 * outputs[:, 0] + jax.random.uniform(key)

    first, again, other = (fit(draw, seed=seed).step_losses for seed in (0, 0, 1))
    assert first.tolist() == again.tolist()
    assert len({*first.round(5), *other.round(5)}) == 12
    with pytest.raises(ValueError, match="draw takes a key; pass seed="):
        pn.evaluate(MODEL, PARAMS, (X, Y), metrics={"draw": draw})


def test_an_argument_with_a_value_of_its_own_keeps_it():
    def scaled(outputs, targets, params):
        return jnp.full(len(outputs), params)

    metrics = {"own": functools.partial(scaled, params=3.0)}
    assert pn.evaluate(MODEL, PARAMS, (X, Y), metrics=metrics) == {"own": 3.0}


def test_a_failed_tracker_loses_no_step_and_gets_each_once(tmp_path):
    seen = []

    def track(first, values):
        seen.extend(enumerate(values["norm"], first))
        if first == 3:
            raise ConnectionError

    options = {"log": LOG, "steps_per_dispatch": 1, "run_dir": tmp_path, "resume": True}
    with pytest.raises(ConnectionError):
        fit(noisy, on_steps=track, **options)
    with pytest.raises(pn.RunError, match="log norm changed"):
        fit(noisy, **options | {"log": LOG | {"norm": LOG["move"]}})
    resumed, whole = fit(noisy, on_steps=track, **options), fit(noisy, log=LOG)
    assert seen == list(enumerate(whole.step_values["norm"]))
    assert resumed.history == whole.history
    np.testing.assert_equal(pn.read_run(tmp_path).step_values, whole.step_values)


@pytest.mark.parametrize("steps_per_dispatch", [1, 3, 100])
def test_a_tracker_gets_the_steps_that_led_up_to_a_nan(steps_per_dispatch):
    def step(count, batch, key):
        return count + 1, {"root": jnp.sqrt(2.5 - count)}

    def track(first, values):
        seen.extend(enumerate(values["root"] ** 2, first))

    seen, options = [], {"batch_size": 2, "steps": 9, "steps_per_dispatch": steps_per_dispatch}
    with pytest.raises(pn.NonFiniteLossError, match="at step 4"):
        pn.train_loop(step, 0, X, on_steps=track, **options)
    assert seen == [(n, pytest.approx(2.5 - n)) for n in range(3)]


def test_train_loop_gives_its_steps_to_a_tracker():
    seen = []
    pn.train_loop(
        lambda count, batch, key: (count + 1, {"count": count}),
        0,
        X,
        batch_size=8,
        steps=5,
        on_steps=lambda first, values: seen.extend(enumerate(values["count"], first)),
    )
    assert seen == [(n, n) for n in range(5)]


def test_stop_watches_a_score_of_validate():
    scores, biases = iter([3, 1, 2, 0]), []

    def validate(params, state):
        biases.append(params["bias"])
        return {"fid": next(scores)}

    stop = pn.Stop(patience=1, metric="fid", mode="min")
    result = fit(validate=validate, stop=stop, epochs=9, frozen="kernel")
    assert [record["validation_fid"] for record in result.history] == [3, 1, 2]
    np.testing.assert_array_equal(result.params["bias"], biases[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": spread}, "got a scalar.*OfBatch"),
        ({"loss": OfBatch(squared_error)}, "OfBatch must return one number for 'loss'"),
        ({"loss": OfBatch(3.0)}, "OfBatch needs a function"),
        ({"loss": OfBatch(spread), "micro_batch_size": 4}, "OfBatch.*micro_batch_size"),
        ({"loss": in_parts, "replicas": 2}, "spread is an OfBatch.*replicas"),
        ({"log": {"bias": lambda step: step.params["bias"]}}, r"'bias'.*shape \(2,\)"),
        ({"log": {"odd": lambda step: jnp.nan}}, "odd is nan at step 1"),
        ({"log": {"phase": lambda step: 1j * step.number}}, "'phase'.*no real number"),
        ({"loss": lambda *a: {"b": OfBatch(jnp.nan)}}, "loss is nan .* not finite: 'b';"),
        ({"log": {"loss": LOG["norm"]}}, "log cannot be named 'loss'"),
        ({"log": LOG["norm"]}, "log must be a dict"),
        ({"on_steps": []}, "on_steps must be a function"),
        ({"validate": lambda *_: {"fid": np.ones(2)}}, "one number for 'fid'"),
        ({"validate": lambda *_: {"fid": np.nan}}, "fid is nan"),
        ({"validate": lambda *_: {"loss": 1}, "validation": (X, Y)}, "cannot be named 'loss'"),
        ({"replicas": 3}, "batch_size 8 does not divide among 3 replicas"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((TypeError, ValueError, pn.NonFiniteLossError), match=message):
        fit(**options)


FREE_OPTIONS = {
    *("run_dir", "resume", "checkpoint_seconds", "notes", "tensorboard", "progress"),
    *("on_epoch", "on_steps", "stream", "cuda_graph", "steps_per_dispatch"),
    "validate",  # It has no trace. A resume has it repeat the best score.
}


def test_every_option_that_decides_a_result_is_in_the_manifest(tmp_path):
    options = {"micro_batch_size": 2, "replicas": 2, "trainable": "bias", "log": LOG}
    fit(run_dir=tmp_path, epochs=1, batch_size=20, augment=lambda key, x: x, **options)
    manifest = pn.read_run(tmp_path).manifest
    parts = (manifest[part] for part in ("settings", "data", "programs", "environment"))
    stored = {name.split()[0] for part in parts for name in part}
    names = {"params": "starting_weights", "state": "starting_weights", "mesh": "devices"}
    names["metrics"] = "loss"  # Each has a program beside the loss's.
    deciding = inspect.signature(pn.fit).parameters.keys() - FREE_OPTIONS
    assert {names.get(name, name) for name in deciding} - stored == set()


def test_replicas_average_their_own_statistics_and_weigh_ignored_labels():
    labels = np.where(np.arange(20) % 7 < 3, -1, np.arange(20) % 2)
    loss, options = pn.losses.CrossEntropy(ignore_label=-1), {"shuffle": False, "epochs": 1}
    plain, split = (
        pn.fit(MODEL, loss, SGD, (X, labels), batch_size=12, **options, **more)
        for more in ({}, {"replicas": 4, "micro_batch_size": 2})
    )
    np.testing.assert_allclose(split.step_losses, plain.step_losses, rtol=1e-5)
    np.testing.assert_allclose(split.params["kernel"], plain.params["kernel"], rtol=1e-5)

    norm = pn.BatchNorm()
    state = pn.fit(norm, squared_error, SGD, (X, X), batch_size=20, replicas=2, **options).state
    start = norm.init(jax.random.key(0), X)
    halves = [norm.apply(*start, half, train=True)[1] for half in (X[:10], X[10:])]
    for name, value in state.items():
        np.testing.assert_allclose(value, (halves[0][name] + halves[1][name]) / 2, rtol=1e-5)


def test_a_nan_from_validate_names_the_function_and_the_score():
    def frechet(*_):
        return {"size": 1, "fid": np.nan}

    message = "fid is nan; validate=frechet returned it after step 3, though the weights were"
    with pytest.raises(pn.NonFiniteLossError, match=message):
        fit(validate=frechet, validation=(X, Y))
    with pytest.raises(pn.NonFiniteLossError, match=r"loss is nan; look .* the validation data"):
        fit(validate=frechet, validation=(X, np.nan * Y))
    with pytest.raises(pn.NonFiniteLossError, match=message):
        pn.train_loop(lambda c, *_: (c, {"c": c}), 0, X, batch_size=8, epochs=1, validate=frechet)


def test_a_random_mask_that_is_often_empty_is_not_taken_for_ignored_labels():
    def masked(outputs, targets, key):
        mask = jax.random.bernoulli(key, 0.02, (len(outputs),))
        return pn.losses.Weighted(squared_error(outputs, targets), mask)

    losses = fit(masked, batch_size=2, epochs=20).step_losses
    assert 0 < np.count_nonzero(losses) < 40


TAGGER = pn.Sequential([pn.Embed(5, 4, name="words"), pn.Dropout(0.1), pn.Dense(2)])
TOKENS = np.where(np.arange(24) == 13, 7, np.arange(24) % 5).reshape(8, 3)  # In the third batch.
TAGS, TAG_LOSS = TOKENS % 2, pn.losses.CrossEntropy(ignore_label=-1)
IGNORED = np.where(TOKENS == 7, -1, TAGS)
TWO_DEVICES = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])
CAUSE = "; in the batch of step 3, words: indices must be from 0 to 4, got 7"


@pytest.mark.parametrize(
    ("tags", "options", "message"),
    [
        (TAGS, {}, "loss is nan at step 3"),
        (IGNORED, {}, "loss is nan at step 4"),
        (IGNORED, {"steps": 3}, "after the last step, step 3, though the loss was finite"),
        pytest.param(
            TAGS,
            {"replicas": 2, "frozen": "words", "mesh": TWO_DEVICES},
            "loss is nan at step 3",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_token_out_of_range_is_named_with_its_step_and_layer(tags, options, message):
    options = {"batch_size": 2, "steps": 4, "shuffle": False} | options
    with pytest.raises(pn.NonFiniteLossError, match=message + CAUSE):
        pn.fit(TAGGER, TAG_LOSS, SGD, (TOKENS, tags), **options)


def test_padding_that_is_out_of_range_but_masked_is_not_blamed_for_a_nan():
    model = pn.Sequential([pn.Embed(5, 2), jnp.nan_to_num])
    data = np.full(3, -1), np.float32([[0, 0], [0, 0], [0, np.nan]])
    with pytest.raises(pn.NonFiniteLossError, match="at step 3; lower the learning rate"):
        pn.fit(model, squared_error, SGD, data, batch_size=1, steps=3, shuffle=False)


def test_train_loop_names_a_token_out_of_range():
    def step(params, tokens, key):
        return params, {"size": TAGGER(params, tokens).sum()}

    params = TAGGER.init(jax.random.key(0), TOKENS)[0]
    with pytest.raises(pn.NonFiniteLossError, match="size is nan at step 3" + CAUSE):
        pn.train_loop(step, params, TOKENS, batch_size=2, steps=4, shuffle=False)


def bias_size(params, state):
    return {"size": abs(params["bias"]).sum()}


LADDER = {"optimizer": [SGD, SGD], "stop": pn.Stop(patience=1, min_improvement=99.0)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"replicas": 2, "micro_batch_size": 3}, {"frozen": "kernel", **LADDER}]
)
def test_the_options_resume_to_the_same_bits_on_a_mesh(options, tmp_path):
    def run(**more):
        more |= {"log": LOG, "validate": bias_size, "validation": (X, Y), "mesh": TWO_DEVICES}
        more |= {"optimizer": SGD, "batch_size": 8, "epochs": 3, "steps_per_dispatch": 1}
        return pn.fit(MODEL, noisy, data=(X[:16], Y[:16]), **more | options)

    def track(first, values):
        seen.extend(values["norm"])
        if first == 4:
            raise ConnectionError

    seen, whole = [], run()
    with pytest.raises(ConnectionError):
        run(run_dir=tmp_path, on_steps=track)
    assert run(run_dir=tmp_path, on_steps=track, resume=True).history == whole.history
    assert seen == whole.step_values["norm"].tolist()


@pytest.mark.slow
def test_a_member_of_a_vectorized_sweep_logs_what_it_would_alone():
    options = {"batch_size": 8, "epochs": 2, "log": LOG, "validate": bias_size}
    sweep = pn.sweep(MODEL, noisy, lambda: SGD, (X, Y), seeds=[0, 1], vectorize=True, **options)
    alone = pn.fit(MODEL, noisy, SGD, (X, Y), seed=1, **options)
    assert sweep.members[1].result.history == [pytest.approx(r, rel=1e-4) for r in alone.history]
