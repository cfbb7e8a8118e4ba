"""A second `fit` that goes on with the optimizer's state of a first."""

import dataclasses
import functools
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train import continued_run
from tests.train.line import LINE, PARAMS, fit_line, followed_by, weight
from tests.train.problems import ADAM

TWO_LINES = followed_by(LINE) | {"params": {"dense_0": PARAMS, "dense_1": PARAMS}}


def after(result, optimizer, **options):
    given = {"params": result.params, "opt_state": result.opt_state, "seed": 1}
    return fit_line(optimizer, **options | given)


def injected(rate):
    return optax.inject_hyperparams(optax.sgd)(rate)


def test_it_goes_on_with_the_moments_and_the_schedule_even_from_a_file(tmp_path):
    adam = optax.adam(optax.linear_schedule(0.1, 0.01, 6))
    first, whole = fit_line(adam, epochs=2), fit_line(adam, epochs=5)
    pn.save(tmp_path / "moments.safetensors", first.opt_state)
    loaded = dataclasses.replace(first, opt_state=pn.load(tmp_path / "moments.safetensors"))
    second, anew = after(loaded, adam, epochs=3), fit_line(adam, epochs=3, params=first.params)
    assert weight(second) == weight(after(first, adam, epochs=3)) == weight(whole) != weight(anew)
    assert jax.tree.structure(second.opt_state) == jax.tree.structure(whole.opt_state)


def test_it_goes_on_with_a_key_in_the_state():
    noisy = optax.noisy_sgd(0.1, key=0)
    assert weight(after(fit_line(noisy), noisy)) == weight(fit_line(noisy, epochs=2))


def test_it_takes_the_state_of_a_loop_that_kept_moments_for_an_adapters_scale():
    model, params = pn.lora(LINE, PARAMS, "*", rank=1)
    result = fit_line(ADAM, model=model, params=params, opt_state=ADAM.init(params), seed=1)
    assert result.params["lora_scale"].tolist() == params["lora_scale"].tolist()


def test_a_schedule_free_optimizer_goes_on_from_a_result_or_from_a_train_state():
    optimizer, ends = optax.contrib.schedule_free_adamw(0.1), []
    whole, first = (
        fit_line(optimizer, epochs=20),
        fit_line(optimizer, epochs=10, on_epoch=ends.append),
    )
    for earlier in (first, ends[-1].train_state):
        assert weight(after(earlier, optimizer, epochs=10)) == pytest.approx(
            weight(whole), abs=1e-6
        )
    assert optax.contrib.schedule_free_eval_params(first.opt_state, first.params) == first.params


@pytest.mark.parametrize(
    "make",
    [
        injected,
        lambda rate: optax.MultiSteps(injected(rate), 2),
        lambda rate: optax.GradientTransformation(  # As a user would keep a rate in the state.
            lambda _: {"learning_rate": np.float32(rate)},
            lambda g, state, _: (optax.tree.scale(-state["learning_rate"], g), state),
        ),
    ],
    ids=["injected", "wrapped", "own"],
)
def test_a_rate_in_the_state_cannot_overrule_the_new_optimizers(make):
    earlier = pn.init_train_state(LINE, make(0.1), np.ones((1, 1)), seed=0, params=PARAMS)
    with pytest.raises(ValueError, match=r"learning_rate' at 0\.1.*overrule.*optax\.tree\.set"):
        after(earlier, make(0.0))


def test_an_injected_rate_goes_on_where_both_agree_or_it_is_a_schedule():
    first = fit_line(injected(0.1))
    halved = optax.tree.set(first.opt_state, learning_rate=0.05)
    second = after(dataclasses.replace(first, opt_state=halved), injected(0.05))
    assert weight(second) == pytest.approx(0.8 * 0.9)
    falling = injected(lambda step: 0.1 / (1 + step))
    assert weight(after(fit_line(falling, epochs=2), falling)) == pytest.approx(0.72 * 14 / 15)


@pytest.mark.parametrize("optimizer", [ADAM, optax.flatten(ADAM)], ids=["plain", "flat"])
def test_weights_cannot_thaw_under_a_count_of_steps_that_they_did_not_take(optimizer):
    first = fit_line(optimizer, frozen="dense_0", **TWO_LINES)
    with pytest.raises(ValueError, match=r"dense_0/kernel'.* frozen.*leave opt_state out"):
        after(first, optimizer, **TWO_LINES)
    assert after(first, optimizer, frozen="dense_0", **TWO_LINES).opt_state[0].count == 2


def test_weights_thaw_and_freeze_under_plain_momentum_and_the_schedule_goes_on():
    sgd = optax.sgd(lambda step: 0.1 / (1 + step), momentum=0.5)
    first = fit_line(sgd, frozen="dense_0", **TWO_LINES)
    second = after(first, sgd, frozen="dense_1", **TWO_LINES)
    assert weight(second) == pytest.approx(1 - 0.05 * 2 * 0.8**2)
    assert second.opt_state[0].trace["dense_1"] == {"kernel": None}


def test_it_needs_its_own_optimizer_its_weights_and_a_seed(tmp_path):
    fit = functools.partial(fit_line, opt_state=fit_line(ADAM, run_dir=tmp_path).opt_state)
    with pytest.raises(ValueError, match="opt_state has no '0/trace/kernel'"):
        fit(optax.sgd(0.1, momentum=0.9), seed=1)
    with pytest.raises(ValueError, match="params is not"):
        fit(ADAM, params=None, seed=1)
    with pytest.raises(ValueError, match=r"seed is not.*pass another seed"):
        fit(ADAM)
    with pytest.raises(pn.RunError, match="the opt_state is new"):
        fit(ADAM, run_dir=tmp_path, resume=True, seed=0)


@pytest.mark.slow
def test_a_run_that_release_0_2_began_with_a_start_that_is_refused_resumes(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("continued-0.2.0.zip")) as archive:
        archive.extractall(tmp_path)
    with pytest.raises(ValueError, match="Repeat stacks"):
        continued_run.fit(seed=0, run_dir=tmp_path / "new", resume=True)
    with warnings.catch_warnings(action="ignore"):  # Of other versions and another machine.
        result = continued_run.fit(seed=0, run_dir=tmp_path / "run", resume=True)
    expected = pn.load(tmp_path / "result.safetensors")
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5)
    jax.tree.map(close, {"params": result.params, "losses": result.step_losses}, expected)
