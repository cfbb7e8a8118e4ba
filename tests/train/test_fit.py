import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import (
    ADAM,
    IDENTITY,
    METRICS,
    MODEL,
    SGD,
    SMALL,
    after_each_dispatch,
    bits,
    fit_losses,
    fit_small,
    fit_stripes,
    output_as_loss,
    stripes,
    unroll_as_on_a_gpu,
)


def test_it_learns_and_keeps_a_record_of_each_epoch():
    held_out = stripes(16, seed=1)
    result = fit_stripes(epochs=8, validation=held_out)
    keys = ["epoch", "step", "loss", "accuracy", "validation_loss", "validation_accuracy"]
    assert all(list(record) == keys for record in result.history)
    assert [(r["epoch"], r["step"]) for r in result.history] == [(n, 8 * n) for n in range(1, 9)]
    assert result.history[-1]["validation_accuracy"] == 1
    metrics = {"loss": pn.losses.cross_entropy, **METRICS}
    scores = pn.evaluate(
        MODEL, result.params, held_out, state=result.state, metrics=metrics, batch_size=8
    )
    assert scores["loss"] == result.history[-1]["validation_loss"]


def test_it_equals_a_loop_over_train_step():
    images, labels = stripes(56)
    step = jax.jit(functools.partial(pn.train_step, SMALL, pn.losses.cross_entropy, SGD))
    train_state, losses = pn.init_train_state(SMALL, SGD, images[:8], seed=3), []
    for start in [*range(0, 56, 8)] * 2:
        train_state, values = step(train_state, (images[start:][:8], labels[start:][:8]))
        losses.append(values["loss"])
    result = fit_small(epochs=2, seed=3, shuffle=False)
    close = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=2e-3)
    close(result.step_losses, losses)
    jax.tree.map(close, (result.params, result.state), (train_state.params, train_state.state))


def test_the_steps_in_a_dispatch_never_show_in_the_bits():
    expected = bits(fit_stripes())
    for steps in (1, 3):
        assert bits(fit_stripes(steps_per_dispatch=steps)) == expected


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (fit_small, {}),
        pytest.param(
            fit_stripes,
            {"augment": pn.data.augment.Shift(1), "average": 0.9},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_inner_loop_of_a_gpu_never_shows_in_the_bits(fit, options, monkeypatch):
    expected = bits(fit(batch_size=2, **options))
    unroll_as_on_a_gpu(monkeypatch)
    for steps in (None, 1, 17):
        assert bits(fit(batch_size=2, steps_per_dispatch=steps, **options)) == expected


def test_the_inner_loop_of_a_gpu_derives_no_key(monkeypatch):
    def keys_derived_in_loops():
        programs, as_function = [], jax.extend.core.jaxpr_as_fun
        with monkeypatch.context() as patch:
            patch.setattr(
                jax.extend.core, "jaxpr_as_fun", lambda p: programs.append(p) or as_function(p)
            )
            data = np.ones(32, np.float32), None
            pn.fit(pn.Dropout(0.123), output_as_loss, SGD, data, batch_size=2, epochs=1)
        loops = [str(e) for e in programs[-1].eqns if e.primitive.name == "while"]
        return [loop.count("random_fold_in") > 0 for loop in loops]

    assert keys_derived_in_loops() == [True]
    unroll_as_on_a_gpu(monkeypatch)
    assert keys_derived_in_loops() == [False, False]


@pytest.mark.parametrize(("step_seconds", "steps"), [(1 / 64, 64), (0.25, 8), (1, 4), (30, 1)])
def test_a_dispatch_lasts_a_second_or_up_to_four_for_slow_steps(step_seconds, steps, monkeypatch):
    ends = [0]
    monkeypatch.setattr("time.perf_counter", lambda: ends[-1] * step_seconds)
    after_each_dispatch(monkeypatch, ends.append)
    fit_losses(np.ones(200), batch_size=1)
    assert np.diff(ends)[:3].tolist() == [1, steps, steps]


def test_validation_changes_no_weight_and_another_seed_does():
    weights = bits(fit_small())[0]
    assert bits(fit_small(validation=stripes(16)))[0] == weights
    assert bits(fit_small(seed=1))[0] != weights


def test_more_epochs_trace_nothing_more():
    def traces(epochs):
        sizes = []

        def loss(outputs, targets):
            sizes.append(len(outputs))
            return outputs

        data = np.ones(23, np.float32), None
        options = {"validation": data, "steps_per_dispatch": 2}
        pn.fit(IDENTITY, loss, SGD, data, batch_size=4, epochs=epochs, **options)
        return sizes

    assert traces(3) == traces(1)


@pytest.mark.parametrize("batch_size", [2, 4, 9])
def test_a_short_batch_is_weighed_by_its_count(batch_size):
    result = fit_losses([1, 1, 1, 1, 36], batch_size=batch_size)
    assert result.history[0]["loss"] == pytest.approx(8, rel=1e-6)


@pytest.mark.parametrize(("rows", "drop", "steps"), [(4, False, 2), (5, False, 3), (5, True, 2)])
def test_the_number_of_steps(rows, drop, steps):
    result = fit_losses(np.ones(rows), batch_size=2, drop_remainder=drop)
    assert (result.history[0]["step"], len(result.step_losses)) == (steps, steps)


def test_every_example_is_used_once_an_epoch_in_a_new_order():
    orders = fit_losses(range(50), batch_size=1, epochs=3).step_losses.reshape(3, 50)
    assert (np.sort(orders) == np.arange(50)).all()
    assert len({tuple(order) for order in [*orders, np.arange(50)]}) == 4
    assert fit_losses(range(50), batch_size=1, shuffle=False).step_losses.tolist() == [*range(50)]


def test_a_last_batch_of_one_row_leaves_batch_norms_statistics():
    options = {"epochs": 1, "shuffle": False}
    whole, cut = fit_stripes(**options), fit_stripes(**options, drop_remainder=True)
    jax.tree.map(np.testing.assert_array_equal, whole.state, cut.state)
    assert whole.history[0]["step"] == cut.history[0]["step"] + 1


def test_pytrees_stay_paired_through_the_shuffle_and_optaxs_losses_fit():
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    model = pn.Sequential([lambda x: x["a"] + x["b"][0]])
    data = {"a": x, "b": (jnp.asarray(2 * x),)}, 3 * x + np.float32([1, 3])
    result = pn.fit(model, optax.squared_error, SGD, data, batch_size=3, epochs=1)
    assert result.step_losses.tolist() == [5, 5]


def test_the_callers_arrays_survive_even_as_two_leaves():
    model, shared = pn.Sequential([pn.Dense(2, use_bias=False)] * 2), jnp.eye(2)
    params = {"dense_0": {"kernel": shared}, "dense_1": {"kernel": shared}}
    x = jnp.ones((4, 2))
    loss = pn.losses.squared_error
    result = pn.fit(model, loss, SGD, (x, 2 * x), batch_size=4, epochs=2, params=params)
    assert result.history[0]["loss"] == 1
    assert result.history[1]["loss"] < 1
    np.testing.assert_array_equal(params["dense_0"]["kernel"], np.eye(2))
    np.testing.assert_array_equal(x, np.ones((4, 2)))


def test_on_epoch_gets_states_that_stay_valid_and_times_stay_out_of_the_history():
    events = []
    result = fit_small(on_epoch=events.append)
    assert [event.record for event in events] == result.history
    assert [event.seconds for event in events] == result.epoch_seconds
    assert result.train_seconds == sum(result.epoch_seconds)
    first = events[0].train_state.params
    jax.tree.map(np.testing.assert_array_equal, first, fit_small(epochs=1).params)


def test_times_leave_out_what_is_not_theirs(monkeypatch):
    clock = [0.0]

    def passing(seconds, value=None):
        clock[0] += seconds
        return value

    def loss(outputs, targets):  # Traced to train, to validate, and to check each.
        return passing(100, outputs)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    after_each_dispatch(monkeypatch, lambda _: passing(1))
    data = np.ones(4, np.float32), None
    options = {"validation": data, "on_epoch": lambda _: passing(10)}
    result = pn.fit(IDENTITY, loss, SGD, data, batch_size=4, epochs=2, **options)
    assert (result.compile_seconds, result.epoch_seconds) == (100, [1, 1])
    traces, rest = divmod(clock[0], 100)
    assert traces > 2
    assert rest == 22


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("steps_per_dispatch", [1, 100])
def test_a_non_finite_loss_raises_and_names_the_first_such_step(bad, steps_per_dispatch):
    options = {"batch_size": 2, "shuffle": False, "steps_per_dispatch": steps_per_dispatch}
    with pytest.raises(pn.NonFiniteLossError, match=f"loss is {bad} at step 2, in epoch 1"):
        fit_losses([1, 1, bad, 1, bad], **options)


def test_a_nan_gradient_raises_at_the_next_step_or_at_the_end():
    model, data = pn.Sequential([pn.Dense(1), jnp.sqrt]), (np.zeros((2, 1), np.float32), None)
    with pytest.raises(pn.NonFiniteLossError, match="at step 2, in epoch 2"):
        pn.fit(model, output_as_loss, SGD, data, batch_size=2, epochs=2)
    with pytest.raises(pn.NonFiniteLossError, match=r"dense_0/.* NaN after the last step, step 1"):
        pn.fit(model, output_as_loss, SGD, data, batch_size=2, epochs=1)


def test_an_unhashable_loss_works_and_its_check_sees_all_the_data():
    @dataclasses.dataclass
    class Loss:
        seen: list

        def __call__(self, outputs, targets):
            return outputs

        def check(self, output_shapes, targets):
            self.seen.append((output_shapes.shape, len(targets)))

    loss, x = Loss([]), np.ones((6, 3), np.float32)
    pn.fit(IDENTITY, loss, SGD, (x, x), batch_size=2, epochs=1, validation=(x[:1], x[:1]))
    assert loss.seen == [((6, 3), 6), ((1, 3), 1)]


def test_it_runs_one_op_at_a_time_for_a_debugger():
    seen = []
    model = pn.Sequential([lambda x: seen.append(x) or x])
    with jax.disable_jit():
        pn.fit(model, output_as_loss, SGD, (np.float32([7]), None), batch_size=1, epochs=1)
    assert np.asarray(seen[-1]) == 7


IMAGES, LABELS = stripes(4)


@pytest.mark.parametrize("label", [2, -1, 0.7])
@pytest.mark.parametrize("where", ["data", "validation"])
def test_a_bad_label_is_refused_before_training(label, where):
    pairs = {"data": (IMAGES, LABELS), where: (IMAGES, np.array([0, 1, 1, label]))}
    with pytest.raises(ValueError, match=f"^{where} does not suit loss: .* example 3 has label"):
        pn.fit(SMALL, pn.losses.cross_entropy, ADAM, **pairs, batch_size=2, epochs=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": -1}, r"seed must be in \[0, 2\*\*32\)"),
        ({"seed": 2**32 + 1}, r"seed must be in \[0, 2\*\*32\)"),
        ({"seed": 1.5}, "seed must be a whole number"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"epochs": None}, "epochs must be a whole number"),
        ({"steps_per_dispatch": 0}, "steps_per_dispatch must be at least 1"),
        ({"batch_size": 5, "drop_remainder": True}, "would drop all 4 examples"),
        ({"data": (IMAGES, LABELS[:3])}, r"data\[0\] has 4, data\[1\] has 3"),
        ({"data": (IMAGES[:0], LABELS[:0])}, "data has no examples"),
        ({"data": (IMAGES, LABELS.tolist())}, r"np\.asarray"),
        ({"data": IMAGES}, r"data must be a pair \(inputs, targets\)"),
        ({"validation": (IMAGES[:3], LABELS)}, r"validation\[0\] has 3"),
        ({"optimizer": optax.adam}, r"such as optax\.adam\(1e-3\)"),
        ({"loss": "cross_entropy"}, "loss must be a function"),
        ({"loss": pn.losses.CrossEntropy}, r"loss is a class; write CrossEntropy\(\.\.\.\)"),
        ({"metrics": [pn.losses.accuracy]}, "metrics must be a dict"),
        ({"metrics": {"step": pn.losses.accuracy}}, "cannot be named 'step'"),
    ],
)
def test_a_bad_argument_is_refused(change, message):
    arguments = {"loss": pn.losses.cross_entropy, "optimizer": ADAM, "data": (IMAGES, LABELS)}
    with pytest.raises((TypeError, ValueError), match=message):
        pn.fit(SMALL, **arguments | {"batch_size": 2, "epochs": 1} | change)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"kernel": np.ones((2, 3))}, r"'kernel' of shape \(2, 3\), but the model needs \(2, 4\)"),
        ({"kernal": np.ones((2, 4))}, r"no 'kernel' \(nearest: kernal\)"),
        ({"kernel": np.ones((2, 4)), "bias": np.ones(4)}, "that the model does not: bias"),
    ],
)
def test_params_of_another_model_are_refused(params, message):
    model, data = pn.Dense(4, use_bias=False), (np.ones((1, 2)), None)
    with pytest.raises(ValueError, match=message):
        pn.fit(model, output_as_loss, SGD, data, batch_size=1, epochs=1, params=params)
