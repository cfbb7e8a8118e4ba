"""How "auto" chooses on a GPU. A CPU plays the card, with the interpreter running the kernels."""

import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import threading
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import purenet as pn
from experiments.recipes import CNN_RECIPES, RECIPES
from purenet import kernels
from purenet.kernels import __main__ as command
from purenet.kernels import _explain, _op, _verdicts
from purenet.kernels._settings import card_of
from purenet.kernels.pooling import MaxPool
from tests.kernels.cases import case, needs_kernels

X = np.arange(16 * 4 * 8, dtype="float32").reshape(16, 2, 2, 8)
STORED = Path(__file__).with_name("choices-v1.json")


def pool(x):
    return kernels.max_pool(x, (2, 2))


def paths(function, *args, **options):
    return [choice.path for choice in kernels.explain(function, *args, **options)]


def as_in_a_new_process():
    _verdicts._known.clear()
    jax.clear_caches()
    if _op.HAS_KERNELS:
        from purenet.kernels.mosaic import interpreter

        interpreter._jitted.cache_clear()


@pytest.fixture(autouse=True)
def _on_the_cpu_with_an_empty_cache(on_the_cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("PURENET_CACHE", str(tmp_path))


@pytest.fixture
def hopper():
    as_in_a_new_process()
    with kernels.emulate("sm_90"):
        yield
    as_in_a_new_process()


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(_verdicts, "check", lambda *_: None)


def test_a_cpu_takes_the_tuned_path_and_the_choice_reaches_a_jit_that_has_already_run():
    def gradient(x, kernel):
        return jax.grad(lambda kernel: kernels.conv(x, kernel).sum())(kernel)

    jitted, arrays = jax.jit(gradient), (jnp.ones((8, 12, 12, 16)), jnp.ones((3, 3, 16, 16)))
    assert paths(jitted, *arrays) == ["cpu"]
    assert "stablehlo.convolution" not in jitted.lower(*arrays).as_text()
    with kernels.implementation("xla"):
        assert paths(jitted, *arrays) == ["xla"]
        assert "stablehlo.convolution" in jitted.lower(*arrays).as_text()


def test_a_gradient_keeps_the_implementation_of_a_block_that_has_ended():
    @jax.jit
    def inside(x):
        with kernels.implementation("xla"):
            return pool(x).sum()

    assert paths(jax.grad(inside), X) == ["xla", "xla"]


@pytest.mark.slow
@pytest.mark.parametrize(("value", "output"), [("xla", "xla"), ("cuda", "PURENET_KERNELS must be")])
def test_the_environment_sets_the_default(value, output):
    program = "import purenet; print(purenet.kernels.current_implementation())"
    finished = subprocess.run(
        [sys.executable, "-c", program],
        env={**os.environ, "PURENET_KERNELS": value},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert output in (finished.stderr if finished.returncode else finished.stdout)


def test_an_old_jax_leaves_everything_to_xla_and_says_why(monkeypatch):
    monkeypatch.setattr(_op, "HAS_KERNELS", False)
    assert paths(pool, X, card="sm_90") == ["xla"]
    with kernels.implementation("pallas"), pytest.raises(ValueError, match=r"need jax 0\.11\.2"):
        pool(X)


@needs_kernels
@pytest.mark.parametrize(
    ("name", "batch"), [("pooled", None), ("wide", 1), ("pooled", 97), ("wide", 4096)]
)
def test_hopper_runs_all_of_both_recipes_on_the_kernels(name, batch):
    model = RECIPES[name].model
    x = jax.ShapeDtypeStruct((batch or RECIPES[name].batch_size, 28, 28, 1), "float32")
    params, _ = jax.eval_shape(model.init, jax.random.key(0), x)
    gradient = jax.grad(lambda params, x: model(params, x).sum())
    assert paths(gradient, params, x, card="sm_90a") == ["pallas"] * 5


@needs_kernels
@pytest.mark.parametrize(
    ("name", "tiles"),
    [("sprint", [16, 8, 8, 8, 16]), ("accurate", [16, 8, 8, *[None] * 6, 8, 8, 8, 8, 16])],
)
def test_hopper_takes_the_resident_kernels_wherever_they_fit(name, tiles):
    model, x = CNN_RECIPES[name].model, jax.ShapeDtypeStruct((125, 28, 28, 1), "float32")
    params, state = jax.eval_shape(model.init, jax.random.key(0), x)
    gradient = jax.grad(lambda params, state, x: model(params, x, state=state).sum())
    choices = kernels.explain(gradient, params, state, x, card="sm_90")
    assert [choice.tile for choice in choices if choice.op.startswith("conv")] == tiles


@needs_kernels
@pytest.mark.parametrize(
    ("card", "call", "path", "reason"),
    [
        ("sm_90", case("conv", (32, 14, 14, 256), (3, 3, 256, 256)), "xla", "arithmetic decides"),
        ("sm_90", case("conv", (32, 32, 32, 3), (3, 3, 3, 64)), "pallas", "launches and memory"),
        ("sm_90", case("conv", (1, 32, 32, 3), (3, 3, 3, 64)), "xla", "under 8 images"),
        ("sm_90", case("conv", (125, 14, 14, 64), (3, 3, 64, 64)), "pallas", "launches"),
        ("sm_90", case("conv", (128, 56, 56, 64), (3, 3, 64, 64)), "xla", "arithmetic decides"),
        ("sm_90", case("conv", (128, 56, 56, 64), (1, 1, 64, 128), strides=2), "xla", "strides"),
        ("sm_90", case("conv", (32, 9, 8), (3, 8, 8)), "xla", "two spatial axes"),
        ("sm_80", case("conv", (32, 9, 9, 8), (3, 3, 8, 8)), "xla", "only on Hopper"),
        ("sm_80", case("conv", (32, 9, 9, 8), (3, 3, 8, 8)).to("bfloat16"), "pallas", "launches"),
        ("sm_120", case("avg_pool", (32, 8, 8, 64), window=(2, 2)), "pallas", "launches"),
        ("sm_90", case("max_pool", (32, 8, 8, 8), window=(2, 2)).to("float16"), "xla", "float16"),
        ("sm_90", case("combine", *[(32768, 1024)] * 3, op="mul"), "xla", "fuses"),
        ("sm_90", case("combine", (4,), (4,), op=jnp.arctan2), "xla", "cannot compute atan2"),
    ],
    ids=str,
)
def test_the_rule_goes_by_card_op_shape_and_type(card, call, path, reason):
    arrays = [jax.ShapeDtypeStruct(shape, call.dtype) for shape in call.shapes]
    [choice] = kernels.explain(call.function(), *arrays, card=card)
    assert (choice.path, choice.target) == (path, card)
    assert reason in choice.reason


@needs_kernels
@pytest.mark.parametrize("capability", ["8.7", "8.8", "10.1", "10.3", "11.0", "12.1"])
def test_every_card_of_a_covered_family_gets_the_kernels(capability):
    card = card_of(types.SimpleNamespace(compute_capability=capability))
    [choice] = kernels.explain(pool, X, card=card.architecture)
    assert (choice.path, choice.target) == ("pallas", "sm_" + capability.replace(".", ""))


@pytest.mark.parametrize("capability", ["7.5", "13.0", "gfx90a", ""])
def test_a_card_of_another_family_is_passed_over(capability):
    assert card_of(types.SimpleNamespace(compute_capability=capability)) is None


@needs_kernels
def test_the_highest_precision_keeps_float32_off_the_tensor_cores():
    with jax.default_matmul_precision("highest"):
        assert paths(kernels.conv, X, jnp.ones((3, 3, 8, 8)), card="sm_90") == ["xla"]
        assert paths(kernels.conv, X[..., :1], jnp.ones((3, 3, 1, 8)), card="sm_90") == ["pallas"]


@needs_kernels
@pytest.mark.parametrize(
    ("channels", "size", "options", "why_not"),
    [
        ((96, 96), 7, {"strides": 2}, None),
        ((8, 8), 3, {"dilation": 3}, None),
        ((8, 8), 5, {"dilation": 2}, "span up to 7x7"),
        ((8, 8), 3, {"strides": 3}, "strides up to 2"),
        ((12, 12), 3, {}, "multiples of 8"),
        ((8, 16), 3, {}, "one for each channel in and out"),
        ((8, 8), 3, {"window": (2, 2)}, "fuse no pool"),
    ],
)
def test_auto_takes_the_depthwise_kernels_or_says_why_not(channels, size, options, why_not):
    def loss(x, kernel):
        how = {"window": None, "groups": channels[0], **options}
        return kernels.conv_relu_pool(x, kernel, None, **how).sum()

    shapes = (8, 12, 12, channels[0]), (size, size, 1, channels[1])
    arrays = [np.ones(shape, "float32") for shape in shapes]
    choices = kernels.explain(jax.grad(loss, (0, 1)), *arrays, card="sm_80")
    assert [choice.path for choice in choices] == ["xla" if why_not else "pallas"] * 3
    assert all((why_not or "memory") in choice.reason for choice in choices)


@needs_kernels
def test_pallas_raises_where_no_kernel_fits():
    with kernels.implementation("pallas"):
        with pytest.raises(kernels.NoKernelError, match=r"No Pallas kernel fits conv .* one group"):
            kernels.conv(X, jnp.ones((3, 3, 4, 8)), groups=2)
        with pytest.raises(kernels.NoKernelError, match="No Pallas kernel fits this combine"):
            kernels.combine(jnp.matmul, jnp.eye(2), jnp.eye(2))


@needs_kernels
def test_a_kernel_is_checked_once_and_then_used(hopper, monkeypatch):
    assert_array_equal(jax.jit(pool)(X), X[:, 1:, 1:])
    as_in_a_new_process()
    monkeypatch.setattr(_verdicts, "check", lambda *_: pytest.fail("checked again"))
    assert "callback" in jax.jit(pool).lower(X).as_text()


@needs_kernels
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda self, tile, x: (x[:, :1, :1],), "relative error"),
        (lambda self, tile, x: (x[:, :1, :1] * np.nan,), "relative error is nan"),
        (lambda *_: 1 / 0, "division by zero"),
    ],
)
def test_a_kernel_that_fails_is_passed_over_with_one_warning(hopper, monkeypatch, kernel, cause):
    monkeypatch.setattr(MaxPool, "gpu", kernel)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_array_equal(pool(X), X[:, 1:, 1:])
        assert_array_equal(jax.jit(lambda x: -pool(x))(X), -X[:, 1:, 1:])
        [choice] = kernels.explain(pool, X)
    assert ["failed its check" in str(warning.message) for warning in caught] == [True]
    assert choice.path == "xla"
    assert "failed its check" in choice.reason
    assert cause in choice.reason


@needs_kernels
def test_fit_checks_its_kernels_side_by_side_and_each_once(hopper, monkeypatch):
    all_there, checked = threading.Barrier(2, timeout=60), []

    def check(op, *_):
        checked.append(type(op).__name__)
        all_there.wait()
        return "it is left out"

    monkeypatch.setattr(_verdicts, "check", check)
    model = pn.Sequential([pn.Conv(8, (3, 3)), jax.nn.relu, pn.Flatten(), pn.Dense(2)])
    data = np.ones((8, 2, 2, 1), "float32"), np.zeros(8, "int32")
    with pytest.warns(RuntimeWarning, match="it is left out"):
        pn.fit(model, pn.losses.cross_entropy, optax.sgd(0.1), data, batch_size=8, epochs=1)
    assert sorted(checked) == ["ConvReluPool", "WeightGradients"]


@needs_kernels
def test_a_kernel_with_dropout_shares_its_choice_but_has_a_verdict_of_its_own(hopper, monkeypatch):
    monkeypatch.setattr(_verdicts, "check", lambda op, *_: op.geometry.drop and "a wrong mask")

    def choice(dropout):
        fused = functools.partial(kernels.conv_relu_pool, bias=None, window=None, dropout=dropout)
        return kernels.explain(fused, X, jnp.ones((3, 3, 8, 8)))[0]

    with pytest.warns(RuntimeWarning, match="a wrong mask"):
        plain, dropping = choice(None), choice((0.5, jax.random.key(0)))
    assert plain.op == dropping.op
    assert (plain.path, dropping.path) == ("pallas", "xla")


@needs_kernels
def test_choices_can_be_stored_edited_and_pinned(hopper, unchecked, tmp_path):
    [choice] = choices = kernels.explain(pool, X)
    choices.save(tmp_path / "choices.json")
    assert kernels.Choices.load(tmp_path / "choices.json") == choices
    with kernels.pin(kernels.Choices((dataclasses.replace(choice, path="xla"),))):
        assert "callback" not in jax.jit(pool).lower(X).as_text()
    with (
        kernels.pin(kernels.Choices((dataclasses.replace(choice, tile=7),))),
        pytest.raises(ValueError, match="Tile 7 is pinned"),
    ):
        pool(X)


@needs_kernels
def test_a_file_of_version_1_still_pins():
    with kernels.pin(STORED):
        [choice] = kernels.explain(pool, X, card="sm_90")
    assert (choice.path, choice.tile, choice.reason) == ("pallas", 512, "pinned")


@needs_kernels
def test_a_table_of_version_1_still_chooses(hopper, unchecked, tmp_path):
    (tmp_path / "kernels").mkdir()
    shutil.copy(STORED.with_name("table-v1.json"), tmp_path / "kernels/table-cpu-sm_90.json")
    [choice] = kernels.explain(pool, X)
    assert (choice.path, choice.tile) == ("pallas", 2048)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}", "", "not valid JSON"),
        ('"version": 1', '"version": 2', "version 2.*upgrade purenet"),
        ("purenet kernel choices", "weights", "does not hold purenet's kernel choices"),
        ('"target"', '"card"', "is damaged"),
        ('"pallas"', '"triton"', "'triton' is no path"),
    ],
)
def test_a_damaged_file_of_choices_is_refused(tmp_path, old, new, message):
    (tmp_path / "choices.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"choices.json.*{message}"):
        kernels.pin(tmp_path / "choices.json")


@needs_kernels
@pytest.mark.slow
def test_a_tuned_table_overrides_the_rule_and_a_pin_overrides_the_table(hopper, monkeypatch):
    by_rule, narrow = kernels.explain(pool, X), X[..., :3]
    assert [by_rule[0].path, *paths(pool, narrow)] == ["pallas", "xla"]
    monkeypatch.setattr(_explain, "_seconds", lambda *_: [1, 2, 3, 4])
    kernels.tune(pool, X)
    monkeypatch.setattr(_explain, "_seconds", lambda *_: [4, 3, 1, 2])
    kernels.tune(pool, narrow)
    tuned = [*kernels.explain(pool, X), *kernels.explain(pool, narrow)]
    assert [(choice.path, choice.tile) for choice in tuned] == [("xla", None), ("pallas", 512)]
    with kernels.pin(by_rule):
        assert paths(pool, X) == ["pallas"]


@needs_kernels
@pytest.mark.slow
def test_the_command_times_every_candidate_and_writes_the_table(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command, "LAYERS", {"tiny": (pool, (2, 2, 8), [])})
    command.main(["tune", "--emulate", "sm_90", "--batch-sizes", "16"])
    [table] = tmp_path.glob("kernels/table-*.json")
    assert str(table) in capsys.readouterr().out
    reasons = [choice.reason for choice in pn.kernels.Choices.load(table)]
    assert len(reasons) == 3
    assert all("XLA" in reason and reason.count("tile") == 3 for reason in reasons)


def test_the_command_says_that_it_needs_a_card(capsys):
    with pytest.raises(SystemExit, match="1"):
        command.main(["tune"])
    assert "NVIDIA card" in capsys.readouterr().err
