"""Frozen weights cost nothing: no gradient, no optimizer state, no copy, and one file."""

import dataclasses
import functools
import itertools
import json
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.line import LINE, PARAMS, fit_line, followed_by
from tests.train.line import X as ONES
from tests.train.problems import SGD

BODY = pn.Sequential([pn.Dense(64), pn.BatchNorm(name="norm"), pn.Dense(64)], name="body")
MODEL = pn.Sequential([BODY, pn.Dense(1, name="head")])
X = np.random.default_rng(0).normal(3, 1, (8, 2)).astype(np.float32)
DATA, LOSS, ADAM = (X, X[:, :1]), pn.losses.squared_error, optax.adam(1e-2)
BODY_BYTES = 64 * 64 * 4


@functools.cache
def start():
    return MODEL.init(jax.random.key(0), X)


def fit(optimizer=ADAM, **options):
    given = dict(zip(("params", "state"), start(), strict=True))
    options = {"batch_size": 8, "epochs": 2, "trainable": "head", **given} | options
    return pn.fit(MODEL, LOSS, optimizer, DATA, **options)


def paths(tree):
    return {pn.core.leaf_name(path) for path, _ in jax.tree.leaves_with_path(tree)}


def digest(result):
    return pn.weights_sha256(result.params, result.state)


def stepped(options, options_of_step):
    """The paths of the params and the state that one step changes."""
    before = pn.init_train_state(MODEL, SGD, X, seed=0, **options)
    after, _ = jax.jit(lambda s: pn.train_step(MODEL, LOSS, SGD, s, DATA, **options_of_step))(
        before
    )
    pairs = ((s.params, s.state) for s in (before, after))
    changed = jax.tree.map(lambda a, b: None if np.array_equal(a, b) else 1, *pairs)
    return paths(changed[0]) | paths(changed[1])


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"trainable": "*/kernel", "frozen": "*_1"}, {"body/dense_0/kernel", "head/kernel"}),
        ({"trainable": "*/scale"}, {"body/norm/scale", "body/norm/mean", "body/norm/var"}),
    ],
)
def test_only_trainable_weights_move_and_statistics_follow_their_layer(options, changed):
    assert stepped(options, options) == changed
    assert stepped(options, {}) == changed  # The state remembers them.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": "*/lora_*"}, r"trainable names '\*/lora_\*', but no weights have"),
        ({"trainable": []}, "nothing to train, as it is empty"),
        ({"frozen": "h*"}, "nothing to train, as frozen covers all"),
    ],
)
def test_patterns_that_name_nothing_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


@pytest.mark.parametrize(
    "options", [{"frozen": "*"}, {"frozen": ["body", "head"]}, {"trainable": "*/mean"}]
)
def test_freezing_all_params_is_refused(options):
    state = jax.eval_shape(lambda: pn.init_train_state(MODEL, SGD, X, seed=0))
    for call in (
        functools.partial(fit, trainable=None),
        functools.partial(pn.init_train_state, MODEL, SGD, X, seed=0),
        functools.partial(pn.train_step, MODEL, LOSS, SGD, state, DATA),
    ):
        with pytest.raises(ValueError, match="nothing to train, as all the params are frozen"):
            call(**options)


def test_a_step_refuses_to_train_what_its_state_has_frozen():
    state = pn.init_train_state(MODEL, SGD, X, seed=0, trainable="head")
    with pytest.raises(ValueError, match=r"made with 'body/.* frozen.*the same frozen"):
        pn.train_step(MODEL, LOSS, SGD, state, DATA, frozen="head")


def test_new_moments_for_a_frozen_weight_are_refused_until_it_thaws():
    state = jax.eval_shape(lambda: pn.init_train_state(MODEL, ADAM, X, seed=0, frozen="body"))
    step = functools.partial(pn.train_step, MODEL, LOSS, ADAM, batch=DATA)
    state = dataclasses.replace(state, opt_state=jax.eval_shape(ADAM.init, state.params))
    with pytest.raises(ValueError, match=r"'body' frozen, but .* has moments.*frozen=\(\)"):
        jax.eval_shape(step, state)
    assert jax.eval_shape(step, dataclasses.replace(state, frozen=()))[0].frozen == ()


@pytest.mark.parametrize(
    "optimizer", [optax.contrib.schedule_free_adamw(0.1), optax.contrib.prodigy()]
)
def test_the_dtype_of_a_frozen_weight_does_not_reach_the_optimizer(optimizer):
    narrow = {"kernel": np.ones((1, 1), jnp.bfloat16)}
    options = followed_by(LINE) | {"params": {"dense_0": narrow, "dense_1": PARAMS}}
    counts = {"epochs": None, "steps": 300, "validate_every": 300}
    result = fit_line(
        optimizer, data=lambda _: (ONES, ONES / 2), frozen="dense_0", **counts | options
    )
    assert result.params["dense_0"]["kernel"].dtype == jnp.bfloat16
    assert result.params["dense_1"]["kernel"].item() == pytest.approx(0.5, abs=0.01)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result.opt_state)} == {"float32", "int32"}
    assert getattr(result.opt_state, "weight_sum", 3) == pytest.approx(300 * 0.1**2, rel=1e-4)


class Wide(pn.Layer):
    """Layers that each ask whether they are frozen, directly and under `Scope.pure`."""

    count: int

    def forward(self, scope, x):
        for number in range(self.count):
            scope.pure(f"part_{number}", Part(), x)
            x = scope.run(f"part_{number}", Part(), x)
        return x


class Part(pn.Layer):
    def forward(self, scope, x):
        scope.param("base", (), jax.nn.initializers.ones)
        extra = scope.param("lora_b", (), jax.nn.initializers.zeros)
        return x if scope.frozen else x + extra


class Traced(Exception):
    pass


@pytest.mark.parametrize(
    "patterns",
    [
        lambda _: {"trainable": "*/lora_*"},
        pytest.param(lambda names: {"frozen": [f"{n}/b*" for n in names]}, marks=pytest.mark.slow),
    ],
    ids=["one pattern", "one for each layer"],
)
def test_the_work_of_freezing_is_linear_in_the_leaves(patterns, monkeypatch):
    def stop(*_, **__):
        raise Traced

    def calls(count):
        """Of purenet's own functions, until `fit` has traced its step."""
        events, source = itertools.count(), str(Path(pn.__file__).parent)
        params = {f"part_{n}": {"base": zero, "lora_b": zero} for n in range(count)}
        options = {"model": Wide(count), "params": params, **patterns(params)}
        sys.setprofile(
            lambda frame, *_: frame.f_code.co_filename.startswith(source) and next(events)
        )
        try:
            with pytest.raises(Traced):
                fit_line(**options)
        finally:
            sys.setprofile(None)
        return next(events)

    zero = jnp.zeros(())
    monkeypatch.setattr(jax.stages.Traced, "lower", stop)
    monkeypatch.setattr(jax.extend.core, "jaxpr_as_fun", stop)
    calls(1)  # It fills caches.
    small, middle, large = calls(2), calls(4), calls(6)
    assert 0 < large - middle <= 1.01 * (middle - small)


@pytest.mark.slow
def test_a_step_freezes_weights_of_a_state_that_was_made_for_all():
    state = pn.init_train_state(MODEL, ADAM, X, seed=0)
    step = functools.partial(pn.train_step, MODEL, LOSS, ADAM, batch=DATA, frozen="body")
    end, _ = jax.lax.scan(lambda state, _: step(state), state, length=2)
    np.testing.assert_array_equal(
        end.params["body"]["dense_1"]["kernel"], start()[0]["body"]["dense_1"]["kernel"]
    )
    np.testing.assert_allclose(
        end.params["head"]["kernel"], fit().params["head"]["kernel"], atol=1e-6
    )


KEPT = {"average": 0.5, "validation": DATA, "stop": pn.Stop(patience=9)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, ends, programs = tmp_path_factory.mktemp("run"), [], []
    compile_ = jax.stages.Lowered.compile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            jax.stages.Lowered, "compile", lambda *a: programs.append(compile_(*a)) or programs[-1]
        )
        return folder, fit(run_dir=folder, on_epoch=ends.append, **KEPT), ends, programs[-1]


def test_the_loop_only_reads_frozen_weights_and_keeps_nothing_about_them(run):
    _, result, ends, program = run
    kernel, state = start()[0]["body"]["dense_1"]["kernel"], ends[-1].train_state
    for params in (result.params, state.params, state.weights[0]):
        assert params["body"]["dense_1"]["kernel"] is kernel
    assert not any("body" in path for path in paths((result.opt_state, state.average)))
    memory = program.memory_analysis()
    assert memory.argument_size_in_bytes > BODY_BYTES > memory.output_size_in_bytes
    assert memory.temp_size_in_bytes < BODY_BYTES  # No gradient of that size, and no copy.


def test_a_folder_holds_them_once_and_gives_whole_weights(run, tmp_path):
    folder, result, _, _ = run
    bits = np.asarray(start()[0]["body"]["dense_1"]["kernel"]).tobytes()
    counts = {file.name: file.read_bytes().count(bits) for file in folder.rglob("*.safetensors")}
    assert counts.pop("frozen.safetensors") == 1
    assert set(counts.values()) == {0}
    stored = pn.read_run(folder)
    assert pn.weights_sha256(*stored.weights()) == digest(result)
    assert stored.manifest["result"]["weights_sha256"] == digest(result)

    unfinished = shutil.copytree(folder, tmp_path / "run")
    (unfinished / "weights.safetensors").unlink()
    (unfinished / "manifest.json").write_text(json.dumps(stored.manifest | {"result": None}))
    assert pn.weights_sha256(*pn.read_run(unfinished).weights()) == digest(result)


def test_a_resume_mends_a_damaged_file_of_frozen_weights_and_leaves_a_whole_one(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    file = folder / "frozen.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(pn.RunError, match=r"frozen\.safetensors.*damaged.*resume the run"):
        pn.read_run(folder).weights()
    fit(run_dir=folder, resume=True, **KEPT)
    assert file.read_bytes() == content
    written = file.stat().st_mtime_ns
    longer = fit(run_dir=folder, resume=True, epochs=3, **KEPT)
    assert file.stat().st_mtime_ns == written
    assert digest(longer) == digest(fit(epochs=3, **KEPT))


@pytest.mark.slow
def test_a_resume_refuses_other_patterns_and_other_frozen_weights(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    with pytest.raises(pn.RunError, match=r"trainable was \['head'\] and is \['\*/bias'\]"):
        fit(run_dir=folder, resume=True, trainable="*/bias", **KEPT)
    with pytest.raises(pn.RunError, match="starting_weights changed"):
        fit(run_dir=folder, resume=True, state=jax.tree.map(lambda a: a + 1, start()[1]), **KEPT)


@pytest.mark.slow
def test_a_report_knows_the_model_of_a_run_with_frozen_weights(run, tmp_path):
    pn.write_report(run[0], MODEL, DATA, path=tmp_path / "report.html")
    other = pn.Sequential([BODY, jnp.tanh, pn.Dense(1, name="head")])
    with pytest.raises(pn.RunError, match="computes something else"):
        pn.write_report(run[0], other, DATA, path=tmp_path / "report.html")


@pytest.mark.slow
def test_a_resume_takes_the_stored_frozen_weights_where_the_seed_now_draws_others(
    tmp_path, monkeypatch
):
    def otherwise(model, key, x, init=pn.Sequential.init):
        """As on another machine: the same traced program, and other values."""
        weights = init(model, key, x)
        is_traced = isinstance(key, jax.core.Tracer)
        return weights if is_traced else jax.tree.map(lambda a: a * 1.001, weights)

    seeded = {"params": None, "state": None}
    fit(run_dir=tmp_path, epochs=1, **seeded)
    monkeypatch.setattr(pn.Sequential, "init", otherwise)
    assert digest(fit(run_dir=tmp_path, resume=True, **seeded)) == digest(fit())
    assert digest(fit(**seeded)) != digest(fit())


@pytest.mark.slow
def test_a_comparison_goes_by_scores_and_results_where_records_have_older_digests(run, tmp_path):
    older = shutil.copytree(run[0], tmp_path / "run")
    manifest = pn.read_run(older).manifest
    for entry, end in zip(manifest["epochs"], run[2], strict=True):
        entry["weights_sha256"] = pn.weights_sha256(*end.train_state.weights)
    (older / "manifest.json").write_text(json.dumps(manifest))
    assert pn.compare_runs(older, run[0]).identical
    manifest["epochs"][run[1].best_epoch - 1]["weights_sha256"] = "0" * 64
    (older / "manifest.json").write_text(json.dumps(manifest))
    assert pn.compare_runs(older, run[0]).cause == "the weights differ"


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.partition({"body": SGD, "head": ADAM}, {"body": "body", "head": "head"}),
        optax.adamw(1e-2, weight_decay=0.0, mask={"body": True, "head": False}),
        optax.flatten(ADAM),
    ],
    ids=["labels", "mask", "flatten"],
)
def test_an_optimizer_that_is_laid_out_for_all_weights_still_fits(optimizer):
    np.testing.assert_allclose(
        fit(optimizer).params["head"]["kernel"], fit().params["head"]["kernel"], atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_given", [True, False])
def test_a_vectorized_sweep_trains_what_each_member_would_alone(is_given):
    params, state = start() if is_given else (None, None)
    options = {"params": params, "state": state, "trainable": "head", "epochs": 2, "batch_size": 4}
    sweep = pn.sweep(MODEL, LOSS, lambda: ADAM, DATA, seeds=[0, 1], vectorize=True, **options)
    found, alone = sweep.members[1].result.params, fit(seed=1, **options).params
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, alone)
