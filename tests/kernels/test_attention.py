"""Attention beyond the property suite: its edge cases, memory, choices and errors."""

import functools
import json

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from purenet import kernels
from purenet.kernels import attend, attention
from tests.kernels import oracles
from tests.kernels.cases import assert_matches_oracle, case, error, value_and_gradient
from tests.kernels.transforms import gradient_of_tangent, tangent_of_gradient

SHORT, LONG = 3, 7  # Under `small_blocks`.
X = np.ones((2, 3, 4, 8), "float32")


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype("float32") for shape in shapes]


def gradient(function):
    return jax.value_and_grad(lambda arrays: (function(*arrays).astype("float32") ** 2).sum())


def assert_close(results, expected):
    for result, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert error(result, wanted) <= 1e-5


def test_a_query_averages_the_values_by_its_weights():
    query, key = np.full((1, 1, 1, 1), np.log(3)), np.reshape([0.0, 2.0], (1, 2, 1, 1))
    assert_allclose(attention(query, key, 2 + 2 * key, scale=0.5), 0.25 * 2 + 0.75 * 6, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_blocks_of_a_long_call_match_the_oracle(dtype):
    shapes = [(1, 530, 2, 4), (1, 530, 1, 4), (1, 530, 1, 4)]
    assert_matches_oracle(case("attention", *shapes, causal=True).to(dtype), "auto")


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.slow
@pytest.mark.parametrize(("path", "steps"), [("auto", LONG), ("xla", SHORT)])
def test_padding_is_never_read_and_a_query_that_sees_nothing_gives_zeros(path, steps):
    arrays = normal(*[(3, steps, 1, 2)] * 3)
    lengths, key_lengths, hidden = (2, steps, steps), (1, 0, steps), np.zeros((steps, steps), "f")
    hidden[1], hidden[2, :2] = -np.inf, -np.inf
    given = {"lengths": lengths, "key_lengths": key_lengths}
    expected = value_and_gradient(
        functools.partial(oracles.attention, mask=hidden == 0, **given), *arrays
    )
    arrays = [array.copy() for array in arrays]  # JAX may still be reading them.
    arrays[0][0, 2:] = arrays[1][0, 1:] = arrays[2][1] = np.nan
    with kernels.implementation(path):
        results = value_and_gradient(functools.partial(attention, bias=hidden, **given), *arrays)
    assert_close(results, expected)
    assert not results[0][:, 1].any()
    assert not results[0][1].any()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("steps", [SHORT, pytest.param(LONG, marks=pytest.mark.slow)])
def test_a_huge_finite_bias_on_every_key_leaves_even_weights_in_the_gradient_too(steps):
    query, key, value = normal(*[(1, steps, 1, 2)] * 3)
    total = jax.jit(jax.grad(lambda value: attention(query, key, value, bias=-1e30).sum()))
    assert_allclose(total(value), 1, 1e-6)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("path", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_dropout_multiplies_the_weights_in_both_derivatives_too(path):
    *arrays, draws = normal((2, LONG, 2, 3), *[(2, LONG, 1, 3)] * 2, (1, 2, LONG, LONG))
    factors = np.float32(draws > 0) * 2

    def plain(query, key, value):
        logits = jax.numpy.einsum("bqhd,bkgd->bhqk", query, key) / 3**0.5
        weights = jax.nn.softmax(logits, where=np.tri(LONG, dtype=bool)[None, None]) * factors
        return jax.numpy.einsum("bhqk,bkgd->bqhd", weights, value)

    def derivatives(function):
        return jax.jit(lambda a: (jax.jvp(function, a, a), gradient(function)(a)))(arrays)

    with kernels.implementation(path):
        results = derivatives(functools.partial(attend, causal=True, dropout=factors))
    assert_close(results, derivatives(plain))


def test_under_jit_an_impossible_length_spoils_only_its_example():
    y = jax.jit(lambda n: attention(X, X, X, key_lengths=n))(np.array([4, 2]))
    assert np.isnan(y[0]).all()
    assert_array_equal(y[1], X[1])


def test_a_scale_can_be_learned():
    arrays = normal(*[(1, 3, 1, 2)] * 3)
    ours = jax.jit(jax.grad(lambda scale: attention(*arrays, scale=scale).sum()))
    plain = jax.jit(
        jax.grad(lambda s: oracles.attention(arrays[0] * s, *arrays[1:], scale=1).sum())
    )
    assert_allclose(ours(0.7), plain(0.7), 1e-5)


@pytest.mark.parametrize("size", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_the_values_may_have_another_size(size):
    assert_matches_oracle(case("attention", (1, 2, 1, 3), (1, 4, 1, 3), (1, 4, 1, size)), "auto")


def test_with_no_keys_the_result_is_zero():
    assert_array_equal(attention(X, X[:, :0], X[:, :0]), 0 * X)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_whole_jacobians_match_the_oracle(transform):
    [x] = normal((1, 5, 1, 2))
    ours, plain = (
        jax.jit(transform(lambda x, f=function: f(x, x * x, -x, causal=True)))(x)
        for function in (attention, oracles.attention)
    )
    assert error(ours, plain) <= 1e-5


@pytest.mark.slow
def test_the_curvature_is_right_where_the_cotangent_is_zero():
    [x] = normal((1, 4, 1, 2))

    def curvature(function):
        def distance(x):
            y = function(x, x * x, -x)
            return ((y - jax.lax.stop_gradient(y)) ** 2).sum()

        return jax.jit(lambda x: jax.jvp(jax.grad(distance), (x,), (x,))[1])(x)

    assert error(curvature(attention), curvature(oracles.attention)) <= 1e-5


def peak_bytes(function, steps):
    arrays = [jax.ShapeDtypeStruct((1, steps, 4, 64), "float32")] * 3
    memory = jax.jit(function).lower(arrays).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


CAUSAL = functools.partial(attention, causal=True)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(gradient(CAUSAL), id="gradient"),
        pytest.param(lambda a: jax.jvp(CAUSAL, a, a), id="tangent", marks=pytest.mark.slow),
        pytest.param(
            gradient(lambda q, k, v: attention(q, k, v, lengths=[9], mask=k[0, :, 0, 0] > 0)),
            id="padded",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_memory_is_linear_in_the_length(function):
    assert peak_bytes(function, 8192) <= 8 * peak_bytes(function, 1024)


@pytest.mark.usefixtures("small_blocks", "on_the_cpu")
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Explicit, P("devices")),
        pytest.param(AxisType.Auto, P("devices"), marks=pytest.mark.slow),
        pytest.param(AxisType.Manual, P("devices"), marks=pytest.mark.slow),
        pytest.param(AxisType.Explicit, P(None, None, "devices"), marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, P(None, None, "devices"), marks=pytest.mark.slow),
    ],
)
def test_a_long_call_stays_in_blocks_on_many_devices(kind, spec):
    arrays = normal(*[(2, LONG, 2, 3)] * 3, (LONG, LONG))
    function = case("attention", causal=True).function
    expected, function = jax.jit(gradient(function(oracles)))(arrays), function()
    kinds = (AxisType.Auto if kind == AxisType.Manual else kind,)
    mesh = jax.make_mesh((2,), ("devices",), kinds, devices=jax.devices("cpu")[:2])
    specs = (spec, spec, spec, P())
    if kind == AxisType.Manual:
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=spec)
    placed = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    compiled = jax.jit(gradient(function)).lower(placed).compile()
    assert_close(compiled(placed), expected)
    assert "all-gather" not in compiled.as_text()
    assert [choice.path for choice in kernels.explain(gradient(function), placed)] == ["blocks"] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks", "on_the_cpu")
@pytest.mark.parametrize(
    ("path", "transform"), [("auto", tangent_of_gradient), ("xla", gradient_of_tangent)]
)
def test_second_derivatives_take_an_explicitly_sharded_batch(path, transform):
    arrays = normal(*[(2, LONG, 2, 3)] * 3, (LONG, LONG))
    function = case("attention", causal=True, lengths=(LONG, 2)).function
    expected = transform(function(oracles), *arrays)
    mesh = jax.make_mesh((2,), ("devices",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), kernels.implementation(path):
        placed = jax.device_put(arrays, [P("devices")] * 3 + [P()])
        assert_close(transform(function(), *placed), expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.slow
@pytest.mark.parametrize("shape", [f"b, {LONG}, 1, 2", "b, steps, 1, 2"])
def test_it_is_exported_with_open_sizes(shape):
    open_sized = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    masked = jax.jit(lambda q, k, v: CAUSAL(q, k, v, mask=k[:, None, None, :, 0, 0] < 9))
    exported = jax.export.export(masked, platforms=["cpu", "cuda"])(*[open_sized] * 3)
    arrays = normal(*[(2, LONG, 1, 2)] * 3)
    expected = jax.jit(functools.partial(oracles.attention, causal=True))(*arrays)
    assert error(exported.call(*arrays), expected) <= 1e-5


def choices(card, dtype="bfloat16", steps=128, size=64, deterministic=True, **options):
    arrays = [jax.ShapeDtypeStruct((2, steps, 4, size), dtype)] * 3
    function = gradient(functools.partial(attention, **options))
    if deterministic is not None:
        function = kernels.determinism(deterministic)(function)
    return kernels.explain(function, arrays, card=card)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("card", "call", "paths", "reason"),
    [
        (None, {"steps": 8}, "cpu cpu", "tuned"),
        (None, {"steps": 1024}, "cpu cpu", "a generated kernel"),
        ("sm_90", {"causal": True, "key_lengths": (1, 2)}, "cudnn cudnn", "fits"),
        ("sm_90", {"dtype": "float32"}, "xla xla", "not float32"),
        ("sm_90", {"dtype": "float32", "steps": 2048}, "blocks blocks", "not float32"),
        ("sm_90", {"size": 20}, "xla xla", "multiple of 8"),
        ("sm_90", {"bias": 0.5}, "xla xla", "no mask or bias"),
        ("sm_90", {"deterministic": None}, "cudnn xla", "kernels.determinism"),
        ("sm_90", {"steps": 8192}, "cudnn blocks", "whole matrix"),
        ("sm_80", {}, "cudnn xla", "not be deterministic"),
        ("sm_80", {"steps": 8192, "deterministic": False}, "cudnn cudnn", "fits"),
    ],
)
def test_explain_says_which_path_runs_and_why(card, call, paths, reason):
    found = choices(card, **call)
    assert [choice.path for choice in found] == paths.split()
    assert reason in found[1].reason


def test_determinism_that_the_environment_may_turn_on_is_not_taken_to_be_off(monkeypatch):
    jax.devices()  # XLA reads the variable only once.
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert choices("sm_90", deterministic=False)[1].path == "xla"


@pytest.mark.usefixtures("on_the_cpu")
def test_xla_is_the_plain_form_and_pallas_does_not_refuse():
    with kernels.implementation("xla"):
        assert {choice.path for choice in choices(None, steps=1024)} == {"xla"}
    with kernels.implementation("pallas"):
        assert_array_equal(attention(X, X, X), X)


@pytest.mark.usefixtures("on_the_cpu")
def test_stored_choices_pin_the_size_of_a_block(tmp_path):
    choices(None, steps=1024).save(path := tmp_path / "choices.json")
    stored = json.loads(path.read_text())
    stored["choices"][1] |= {"path": "blocks", "tile": 64}
    path.write_text(json.dumps(stored))
    with kernels.pin(path):
        assert [choice.tile for choice in choices(None, steps=1024)] == [None, 64]
    stored["choices"][1]["tile"] = 0
    path.write_text(json.dumps(stored))
    with (
        kernels.pin(path),
        pytest.raises(ValueError, match=r"Tile 0 is pinned .* positive integer"),
    ):
        choices(None, steps=1024)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": X[0]}, r"\(batch, steps, heads, size\).*x\[None\]"),
        ({"key": X.astype(int)}, "key must hold floats"),
        ({"value": X[:, :2]}, "the steps and the heads of key"),
        ({"query": X[..., :4]}, "the size of query"),
        ({"key": X[:, :, :3], "value": X[:, :, :3]}, "3 heads must divide the query's 4"),
        ({"query": X[:, :1], "causal": True}, "1 queries and 3 keys"),
        ({"lengths": [1.0, 2.0]}, "lengths must hold integers"),
        ({"lengths": 2}, r"shape \(2,\)"),
        ({"key_lengths": [1, 4]}, "from 0 to the 3 steps, got 4"),
        ({"mask": np.ones((3, 3))}, "mask must be boolean"),
        ({"mask": np.ones((2, 3, 3), bool)}, r"mask\[:, None\] for"),
        ({"bias": np.ones((3, 3), bool)}, "bias must hold floats"),
        ({"bias": np.ones((1,) * 5)}, "bias must broadcast"),
        ({"scale": np.ones(4)}, "one number"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**{"query": X, "key": X, "value": X} | change)
