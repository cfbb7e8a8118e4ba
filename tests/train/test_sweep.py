import dataclasses
import shutil

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import (
    IDENTITY,
    Interruption,
    bits,
    counting_compilations,
    interrupt_after,
    output_as_loss,
)

MODEL = pn.Sequential([pn.Dropout(0.25), pn.Dense(1)])
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
DATA = X, X.sum(1, keepdims=True)
OPTIONS = {"batch_size": 4, "epochs": 3, "validation": DATA}
GRID = {"seeds": [0, 1, 2], "hyperparams": {"learning_rate": [0.1, 0.01]}}


def sweep(make=optax.sgd, loss=pn.losses.squared_error, **options):
    return pn.sweep(MODEL, loss, make, DATA, **{"vectorize": False} | GRID | OPTIONS | options)


def solo(optimizer, seed):
    return pn.fit(MODEL, pn.losses.squared_error, optimizer, DATA, seed=seed, **OPTIONS)


@pytest.fixture(scope="module")
def serial():
    return sweep()


def test_a_member_can_be_run_again_alone(serial):
    member = serial.members[4]
    assert (member.seed, member.hyperparams) == (1, {"learning_rate": 0.01})
    assert bits(solo(member.optimizer, member.seed)) == bits(member.result)
    plain = solo(optax.sgd(0.01), 1).step_losses
    np.testing.assert_allclose(member.result.step_losses, plain, rtol=1e-6)


def test_the_table_has_means_and_students_intervals(serial):
    row = serial.table[1]
    losses = [member.result.history[-1]["validation_loss"] for member in serial.members[3:]]
    half = 4.302653 * np.std(losses, ddof=1) / np.sqrt(3)
    interval = row.scores["validation_loss"]
    assert (row.hyperparams, row.count) == ({"learning_rate": 0.01}, 3)
    expected = np.mean(losses) + np.array([0, -half, half])
    np.testing.assert_allclose([interval.mean, interval.low, interval.high], expected, atol=1e-5)
    lines = str(serial).splitlines()
    assert lines[0].split() == ["learning_rate", "seeds", "loss", "validation_loss"]
    assert lines[2].endswith(f"{interval.mean:#.4g} +/- {half:#.2g}")


@pytest.mark.parametrize("vectorize", [False, True])
def test_it_compiles_once_and_a_member_that_blows_up_stops_no_other(serial, vectorize):
    def loss(outputs, targets):  # No other test has compiled this form.
        return pn.losses.squared_error(-outputs, -targets)

    rates = {"learning_rate": [0.1, 0.01, 1e30]}
    with counting_compilations() as names:
        found = sweep(loss=loss, hyperparams=rates, vectorize=vectorize, stop=pn.Stop())
    assert sum("run_" in name for name in names) == 1
    for member, expected in zip(found.members, serial.members, strict=False):
        np.testing.assert_allclose(
            member.result.step_losses, expected.result.step_losses, rtol=1e-4
        )
        best = min(record["validation_loss"] for record in member.result.history)
        assert member.scores["validation_loss"] == best
    assert (found.table[2].count, found.table[2].failed) == (0, 3)
    assert "learning_rate 1e+30, seed 2 failed: the loss is inf at step 2" in str(found)


def test_hyper_parameters_that_python_must_see_work_with_a_warning():
    def make(rate, kind):
        return kind(lambda _: rate if rate > 0 else 0.0)

    grid = {"rate": [-1.0], "kind": [optax.sgd]}
    with pytest.warns(UserWarning, match="needs rate as a Python number"):
        found = sweep(make, seeds=[0], hyperparams=grid)
    start, _ = MODEL.init(jax.random.key(0), X)
    jax.tree.map(np.testing.assert_array_equal, found.members[0].result.params, start)
    assert str(found).splitlines()[1].startswith("-1.0  sgd")


def test_values_with_no_name_of_their_own_go_by_their_place(tmp_path):
    schedules = [optax.linear_schedule(rate, 0, 5) for rate in (0.1, 0.2)]
    options = {"seeds": [0], "run_dir": tmp_path, "batch_size": 1, "epochs": 1}
    data, hyperparams = (np.ones(1), None), {"learning_rate": schedules}
    pn.sweep(IDENTITY, output_as_loss, optax.sgd, data, hyperparams=hyperparams, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "learning_rate-0_seed-0",
        "learning_rate-1_seed-0",
    ]


def test_a_frame_tells_secrets_apart_and_shows_none(tmp_path):
    grid = {"api_key": ["hush-a", "hush-b"]}
    found = sweep(lambda api_key: optax.sgd(0.1), seeds=[0], hyperparams=grid, run_dir=tmp_path)
    assert list(found.to_frame()["api_key"]) == ["#0", "#1"]
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.glob("*/*.json"))


def test_a_score_hides_neither_the_seed_nor_the_error_in_a_frame(serial):
    scored = dataclasses.replace(serial.members[1], test_scores={"seed": 0.5, "error": 0.25})
    failed = dataclasses.replace(serial.members[2], result=None, error="the loss is nan")
    frame = pn.Sweep([scored, failed]).to_frame()
    assert list(frame["run.seed"]) == [scored.seed, failed.seed]
    assert (frame["seed"][0], frame["error"].mean()) == (0.5, 0.25)
    assert frame["run.error"][1] == failed.error


def test_a_sweep_resumes_with_each_member_in_its_folder(serial, tmp_path):
    with pytest.raises(Interruption):
        sweep(seeds=[0], run_dir=tmp_path, on_epoch=interrupt_after(2))
    with pytest.raises(pn.RunError, match="has not finished"):
        pn.read_study(tmp_path)
    found = sweep(seeds=[0], run_dir=tmp_path, resume=True)
    assert pn.read_study(tmp_path).to_frame().to_dict("records") == [
        {"learning_rate": rate, "seed": 0, **member.scores}
        for rate, member in zip((0.1, 0.01), serial.members[::3], strict=True)
    ]
    assert [bits(m.result) for m in found.members] == [bits(m.result) for m in serial.members[::3]]
    assert pn.read_run(tmp_path / "learning_rate-0.01_seed-0").finished


def test_sweeps_in_one_folder_read_back_as_one_only_if_their_runs_are_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"hyperparams": {"learning_rate": [0.1]}, "run_dir": "~/sweep"}
    for seed in (0, 1):
        [member] = sweep(seeds=[seed], **options).members
    assert [row.count for row in pn.read_study("~/sweep").table] == [2]
    copy = shutil.copytree(member.folder, f"{member.folder} copy")
    with pytest.raises(pn.RunError, match="one run twice"):
        pn.read_study("~/sweep")
    shutil.rmtree(copy)
    sweep(seeds=[1], epochs=4, resume=True, **options)
    with pytest.raises(pn.RunError, match="differ in epochs"):
        pn.read_study("~/sweep")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": 8}, "seeds must be a list"),
        ({"seeds": [1, 1]}, "seeds has a value twice"),
        ({"seeds": [-1]}, "seed must be in"),
        ({"seed": 1}, "in place of seed"),
        ({"hyperparams": {"learning_rate": []}}, "is empty"),
        ({"make": optax.sgd(0.1)}, "make_optimizer must be a function"),
        ({"vectorize": True, "on_epoch": print}, "cannot go with on_epoch"),
    ],
)
def test_a_bad_argument_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**change)
