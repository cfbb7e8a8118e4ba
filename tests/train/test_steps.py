"""`fit` counted in steps, and with batches from a function."""

import functools

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import (
    ONE,
    SGD,
    SMALL,
    TEN,
    Interruption,
    bits,
    fit_clock,
    fit_losses,
    fit_small,
    interrupt_after,
    output_as_loss,
    stripes,
)


def test_steps_train_what_epochs_do_whatever_the_records():
    fit = functools.partial(fit_small, data=stripes(57))
    by_epoch, by_step = fit(), fit(epochs=None, steps=24, validate_every=5)
    assert bits(by_step)[0] == bits(by_epoch)[0] == bits(fit(validate_every=7))[0]
    assert [record["step"] for record in by_step.history] == [5, 10, 15, 20, 24]
    sizes = [8, 8, 1, 8, 8]  # The eighth batch is the short one.
    assert by_step.history[1]["loss"] == pytest.approx(
        np.average(by_epoch.step_losses[5:10], 0, sizes)
    )
    assert [record["step"] for record in fit(epochs=None, steps=10).history] == [8, 10]


def test_a_function_trains_what_its_batches_would_as_arrays():
    images, labels = stripes(56)

    def batch(step):
        return images[step % 7 * 8 :][:8], labels[step % 7 * 8 :][:8]

    arguments = SMALL, pn.losses.cross_entropy, SGD
    drawn = pn.fit(*arguments, batch, steps=14, validation=stripes(16))
    whole = pn.fit(*arguments, (images, labels), batch_size=8, epochs=2, shuffle=False)
    assert bits(drawn)[0] == bits(whole)[0]
    assert [list(record) for record in drawn.history] == [["step", "loss", "validation_loss"]]
    with pytest.raises(ValueError, match=r"this batch is data\(4\)"):
        pn.fit(*arguments, lambda step: (images[:8], labels[:8] + step // 4), steps=6)


def test_a_ladder_turns_at_a_record_and_resumes_past_it(tmp_path):
    def fit(steps, **options):
        scores = np.r_[9, 1, 9, 2, np.full(30, 5)].tolist()
        stop, counts = pn.Stop(patience=1), {"epochs": None, "steps": steps, "validate_every": 2}
        return fit_clock(tuple(scores), stop, [ONE, TEN], **counts, **options)

    whole = fit(7)
    assert [(record["step"], record["stage"]) for record in whole.history] == [
        (2, 0),
        (4, 0),
        (6, 1),
    ]
    assert (whole.params["time"], whole.best_epoch, whole.turns[0]["epoch"]) == (2, 1, 3)
    for steps in (3, 5, 7):
        resumed = fit(steps, run_dir=tmp_path, resume=True)
    assert bits(resumed) == bits(whole)


def test_with_a_stop_rule_the_optimizers_state_is_that_of_the_best_epoch(tmp_path):
    ladder = [optax.sgd(optax.constant_schedule(1.0)), optax.sgd(1.0, momentum=0.0)]
    for epochs in (4, 5):
        options = {"epochs": epochs, "run_dir": tmp_path, "resume": True}
        result = fit_clock((2, 1, 3, 3, 3), pn.Stop(patience=1), ladder, **options)
        assert (result.best_epoch, jax.tree.leaves(result.opt_state)) == (2, [2])


@pytest.mark.parametrize(
    "length", [{"steps": 10**12}, {"steps": 2**31}, {"epochs": np.int32(2**30)}]
)
def test_more_steps_than_the_counter_holds_are_refused_at_once(length):
    data, options = (np.ones((2, 1)), None), {"batch_size": 1, **length}
    with pytest.raises(ValueError, match="at most 2,147,483,647 steps"):
        pn.fit(SMALL, output_as_loss, SGD, data, **options)
    with pytest.raises(ValueError, match="at most 2,147,483,647 steps"):
        pn.train_loop(lambda carry, *_: (carry, {"loss": 0.0}), 0, data, **options)


def test_the_longest_run_starts():
    with pytest.raises(Interruption):
        fit_losses([1], batch_size=1, epochs=2**31 - 1, on_epoch=interrupt_after(2))


@pytest.mark.slow
def test_a_sweep_under_vmap_counts_steps_too():
    options = {"seeds": [0, 1], "batch_size": 8, "steps": 11, "validate_every": 3}
    arguments = SMALL, pn.losses.cross_entropy, lambda: SGD, stripes(20)
    together, in_turn = (
        pn.sweep(*arguments, vectorize=v, **options).members for v in (True, False)
    )
    for one, other in zip(together, in_turn, strict=True):
        assert [record["step"] for record in one.result.history] == [3, 6, 9, 11]
        np.testing.assert_allclose(one.result.step_losses, other.result.step_losses, rtol=1e-4)
