"""`train_loop`, against loops in NumPy and against `fit`."""

import functools
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.train.problems import (
    ADAM,
    MODEL,
    Interruption,
    after_each_dispatch,
    fit_stripes,
    stripes,
    unroll_as_on_a_gpu,
)

X = np.arange(10, dtype=np.float32)


def summing(carry, batch, key):
    return carry + batch.sum(), {"mean": batch.mean(), "first": batch[0]}


def noisy(carry, batch, key):
    """The carry depends on the order of all batches and keys."""
    carry = {"sum": 0.9 * carry["sum"] + batch["x"].mean() + jax.random.normal(key)}
    return carry, {"z": carry["sum"], "a": batch["x"][0]}


def loop(step=noisy, carry=None, data=None, **options):
    usual = {"batch_size": 3, "steps": 23, "validate_every": 5}
    usual["validate"] = lambda carry: {"score": carry["sum"]}
    return pn.train_loop(step, carry or {"sum": 0}, data or {"x": X}, **usual | options)


def bits(result):
    values = {name: array.tolist() for name, array in result.step_values.items()}
    return result.carry["sum"].item(), result.history, values


@pytest.fixture(scope="module")
def unbroken():
    return bits(loop())


def test_records_come_every_so_many_steps_and_after_the_last_and_weigh_examples():
    options = {"batch_size": 4, "steps": 7, "validate_every": 3, "shuffle": False}
    result = pn.train_loop(summing, 0, X, validate=lambda carry: {"sum": carry}, **options)
    assert result.history == [
        {"step": 3, "mean": 4.5, "first": 3.2, "validation_sum": 45},
        {"step": 6, "mean": 4.5, "first": 3.2, "validation_sum": 90},
        {"step": 7, "mean": 1.5, "first": 0, "validation_sum": 96},
    ]
    assert list(result.history[0]) == ["step", "mean", "first", "validation_sum"]
    assert (result.carry, result.carry.dtype, result.reason) == (96, np.float32, "steps")
    assert result.step_values["first"].tolist() == [0, 4, 8, 0, 4, 8, 0]


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    result = pn.train_loop(summing, 0.0, X, batch_size=1, epochs=2)
    first, second = result.step_values["first"].reshape(2, 10).tolist()
    assert (sorted(first), sorted(second), first != second) == (list(X), list(X), True)
    assert [record["epoch"] for record in result.history] == [1, 2]


@pytest.mark.slow
def test_train_step_in_it_trains_what_fit_does():
    def step(state, batch, key):
        return pn.train_step(MODEL, pn.losses.cross_entropy, ADAM, state, batch)

    start = pn.init_train_state(MODEL, ADAM, stripes(1)[0], seed=3)
    own, fitted = (
        pn.train_loop(step, start, stripes(57), batch_size=8, epochs=3, seed=3),
        fit_stripes(seed=3, metrics=None),
    )
    assert own.history == fitted.history
    assert pn.weights_sha256(*own.carry.weights) == pn.weights_sha256(fitted.params, fitted.state)


def test_keys_differ_by_step_and_by_seed():
    def step(carry, batch, key):
        return carry, {"draw": jax.random.uniform(key)}

    runs = (pn.train_loop(step, None, X, batch_size=5, steps=9, seed=seed) for seed in (0, 1))
    assert len({draw for result in runs for draw in result.step_values["draw"]}) == 18


@pytest.mark.parametrize(
    "options", [{"steps_per_dispatch": 2}, {"stream": True}, {"data": [{"x": x} for x in X]}]
)
def test_dispatches_streams_and_sources_change_no_bit(options, unbroken):
    assert bits(loop(**options)) == unbroken


@pytest.mark.parametrize("validate_every", [1, 17, 100])
def test_records_that_cut_the_inner_loop_of_a_gpu_change_no_step(validate_every, monkeypatch):
    options = {"data": {"x": np.arange(40, dtype=np.float32)}, "batch_size": 1, "steps": 75}
    carry, _, values = bits(loop(**options))
    unroll_as_on_a_gpu(monkeypatch)
    assert bits(loop(validate_every=validate_every, **options))[::2] == (carry, values)


def test_a_function_gives_each_step_its_batch_and_is_not_asked_past_the_last():
    asked = []

    def batch(step):
        asked.append(step)
        return np.float32([step, 0])

    result = pn.train_loop(summing, 0, batch, steps=600, validate_every=290)
    assert result.step_values["first"].tolist() == list(range(600))
    assert [record["step"] for record in result.history] == [290, 580, 600]
    assert [step for step in asked if step] == list(range(1, 600))


def test_a_stop_rule_counts_records_and_gives_the_best_carry():
    def validate(carry):
        return {"distance": abs(carry - 6)}

    stop = pn.Stop(patience=2, metric="distance", mode="min")
    options = {"validate": validate, "validate_every": 3, "stop": stop}
    result = pn.train_loop(summing, 0, lambda _: np.ones(1, np.float32), **options)
    assert (result.carry, result.best_epoch, result.reason) == (6, 2, "plateau")
    assert result.history[-1]["step"] == 12


@pytest.mark.parametrize("first", [3, 10, 12])
def test_a_run_that_is_given_more_steps_ends_as_if_it_had_always_had_them(
    first, tmp_path, unbroken
):
    short = loop(steps=first, run_dir=tmp_path)
    assert pn.read_run(tmp_path).history == short.history
    assert bits(loop(run_dir=tmp_path, resume=True)) == unbroken
    run = pn.read_run(tmp_path)
    assert (run.carry()["sum"].item(), run.history) == unbroken[:2]
    assert run.step_values["z"].tolist() == unbroken[2]["z"]


def test_a_finished_run_resumes_to_its_result_with_nothing_to_do(tmp_path, unbroken):
    loop(run_dir=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert bits(loop(run_dir=tmp_path, resume=True, validate=pytest.fail)) == unbroken
    assert {path: path.read_bytes() for path in before} == before


@pytest.fixture(scope="module")
def broken_off(tmp_path_factory):
    def crash(steps):
        if steps == 14:
            raise Interruption

    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        after_each_dispatch(patch, crash)
        with pytest.raises(Interruption):
            loop(run_dir=folder, steps_per_dispatch=1, checkpoint_seconds=0)
    return folder


@pytest.fixture
def run(broken_off, tmp_path):
    return shutil.copytree(broken_off, tmp_path / "run")


def test_a_run_resumes_between_records_though_its_values_come_in_another_order(run, unbroken):
    def reordered(*arguments):
        carry, values = noisy(*arguments)
        return carry, dict(reversed(values.items()))

    assert pn.read_run(run).carry(like={"sum": jnp.zeros(())})["sum"] == unbroken[2]["z"][12]
    assert bits(loop(reordered, run_dir=run, resume=True)) == unbroken


def renamed(*arguments):
    carry, values = noisy(*arguments)
    return carry, {"b": values["a"], "z": values["z"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": lambda c, b, k: noisy(c, {"x": 2 * b["x"]}, k)}, "the step changed"),
        ({"step": renamed}, r"values was \['a', 'z'\]"),
        ({"carry": {"sum": 1}}, "the starting_carry changed"),
        ({"data": {"x": X + 1}}, "the data's content changed"),
        ({"validate_every": 4}, "validate_every was 5 and is 4"),
        ({"steps": 12}, "with 12 steps, as the run has reached step 13"),
        ({"steps": None, "validate_every": None, "epochs": 9}, "was 'by step' and is 'by epoch'"),
    ],
)
def test_another_run_is_refused(run, change, message):
    with pytest.raises(pn.RunError, match=message):
        loop(run_dir=run, resume=True, **change)


def test_after_an_upgrade_a_step_resumes_if_it_computes_the_same(run, unbroken, monkeypatch):
    monkeypatch.setattr(jax, "__version__", "99")
    with pytest.raises(pn.RunError, match="the step changed"):
        loop(lambda c, b, k: noisy(c, {"x": -b["x"]}, k), run_dir=run, resume=True)
    with pytest.warns(UserWarning, match="jax was"):
        result = loop(
            lambda c, b, k: noisy(c, {"x": b["x"][::-1][::-1]}, k), run_dir=run, resume=True
        )
    assert result.carry["sum"] == pytest.approx(unbroken[0])


def test_a_report_has_the_values_by_step_and_the_pictures(run):
    with pytest.raises(pn.RunError, match=r"use carry\(\)"):
        pn.read_run(run).weights()
    page = pn.write_report(run, pictures={"Mine": np.ones((3, 2, 2, 1))}).read_text()
    assert all(part in page for part in ('alt="z by step"', 'alt="score by step"', 'alt="Mine"'))
    with pytest.raises(ValueError, match=r"needs \(count, height, width, channels\)"):
        pn.write_report(run, pictures={"Mine": np.ones((3, 2, 2))})


def test_any_value_that_is_not_finite_names_itself_and_its_step():
    def step(carry, batch, key):
        return carry + 1, {"fine": 0, "critic": 1 / (2 - carry)}

    with pytest.raises(pn.NonFiniteLossError, match="the critic is inf at step 3;"):
        pn.train_loop(step, 0, X, batch_size=2, steps=9)


def test_a_carry_that_blows_up_unseen_is_never_saved_and_never_returned(tmp_path):
    def step(carry, batch, key):
        return {"sum": carry["sum"] * 1e15}, {}

    with warnings.catch_warnings(record=True) as caught, pytest.raises(pn.NonFiniteLossError):
        loop(step, {"sum": 1.0}, validate=None, validate_every=1, steps=4, run_dir=tmp_path)
    assert "no checkpoint is written, since 'sum' holds" in str(caught[0].message)
    assert pn.read_run(tmp_path).carry()["sum"] == pytest.approx(1e30)


def test_a_resume_refuses_another_validate_for_its_stop_rule_and_another_late_batch(tmp_path):
    def data(step, scale=1):
        return {"x": X[:3] * (scale if step else 1)}

    stop = pn.Stop(metric="score", mode="max")
    again = functools.partial(loop, stop=stop, data=data, run_dir=tmp_path, resume=True)
    again(steps=10)
    with pytest.raises(pn.RunError, match="validate changed"):
        again(validate=lambda carry: {"score": 2 * carry["sum"]})
    with pytest.raises(pn.RunError, match=r"data\(9\) changed"):
        again(data=functools.partial(data, scale=2))
    assert bits(again()) == bits(loop(stop=stop, data=data))


def test_validate_can_neither_change_the_carry_nor_lose_its_steps(tmp_path, unbroken):
    with pytest.raises(KeyError):
        loop(validate=lambda carry: carry["typo"], run_dir=tmp_path)
    assert pn.read_run(tmp_path).carry()["sum"] == unbroken[2]["z"][4]
    clearing = {
        "validate": lambda c: {"score": c.pop("sum")},
        "on_epoch": lambda e: e.carry.clear(),
    }
    assert bits(loop(run_dir=tmp_path, resume=True, **clearing)) == unbroken


def returning(carry=None, values=None):
    return lambda own, batch, key: (own if carry is None else carry, values or {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 3}, "step must be a function"),
        ({"step": lambda carry, batch, key: carry}, r"must return \(carry, values\)"),
        ({"step": returning(values=1.0)}, "numbers by name"),
        ({"step": returning(values={"loss": np.ones(3)})}, r"one number for 'loss'.*shape \(3,\)"),
        ({"step": returning(values={"step": 1})}, "cannot be named 'step'"),
        ({"step": returning({"other": 1.0})}, "a carry like the one that it gets"),
        ({"step": returning({"sum": np.ones(2)})}, r"changes carry\['sum'\] from int32\[\] to"),
        ({"carry": {"sum": 0, "adam": ADAM}}, r"carry\['adam'\].init is a function"),
        ({"validate": lambda carry: 1.0}, "validate must return numbers by name"),
        ({"stop": pn.Stop(patience=1)}, r"validate returns \['score'\]"),
        ({"stop": pn.Stop(patience=1), "validate": None}, "pass validate="),
        ({"carry": {"sum": 0.5}, "step": returning({"sum": np.int32(1)})}, "float32.. to int32"),
        ({"data": list(np.ones((9, 3)))}, "join examples with np.stack"),
        ({"data": iter(X)}, "is an iterator"),
        ({"epochs": 2}, "give only one"),
        ({"batch_size": None}, "batch_size must be a whole number"),
        ({"data": {"x": X, "y": X[:3]}}, "must have as many examples"),
        ({"data": lambda step: {"x": X[:4]}}, r"batch_size is 3, but data\(0\) has 4"),
        ({"data": lambda n: {"x": X[: 3 + n // 7]}}, r"data\(7\) is .*\[4\].*but data\(0\) is"),
        ({"data": lambda _: {"x": X[:3]}, "steps": None, "epochs": 2}, "has no epochs"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loop(**change)


def test_a_function_that_does_not_repeat_gets_no_folder(tmp_path):
    draw = functools.partial(np.random.default_rng(0).random, 3, np.float32)
    with pytest.raises(ValueError, match=r"data\(0\) differs each time"):
        loop(data=lambda step: {"x": draw()}, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_of_version_2_opens_and_resumes(tmp_path, unbroken):
    """It is a copy of `broken_off`."""
    folder = shutil.copytree(Path(__file__).with_name("loop-v2"), tmp_path / "run")
    assert [record["step"] for record in pn.read_run(folder).history] == [5, 10]
    with warnings.catch_warnings(action="ignore"):  # It is from another machine.
        result = loop(run_dir=folder, resume=True)
    assert result.step_values["z"] == pytest.approx(unbroken[2]["z"], rel=1e-5)
