"""The check on a card tells right kernels from wrong ones. Stand-ins on a CPU play the kernels."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purenet.kernels import _check, _explain
from purenet.kernels._op import Target
from purenet.kernels._window import Window
from purenet.kernels.convolution.ops import KernelGradient
from purenet.kernels.pooling import Scatter
from tests.kernels.cases import case

pytestmark = pytest.mark.usefixtures("on_the_cpu")
SLOW = pytest.mark.slow


def check(op, arrays, kernel):
    return _check.check(op, arrays, kernel, jax.devices("cpu")[0])


def calls(call):
    """The ops of a call's value, gradient and tangent, each with its operands."""
    function = call.function()

    def uses(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return pull_back(y), jax.jvp(function, arrays, arrays)

    found = _explain.calls(uses, *(jax.ShapeDtypeStruct(s, call.dtype) for s in call.shapes))
    return list({op: (op, arrays) for op, arrays, *_ in found}.values())


class Replay:
    """Checks results that are given in NumPy, so that one program serves them all."""

    def __init__(self, op, arrays):
        self._op, self._arrays, self._results = op, arrays, None

    def __call__(self, *operands):
        types = jax.eval_shape(self._op.reference, *operands)
        return jax.pure_callback(lambda: self._results, types)

    def check(self, results):
        self._results = tuple(results)
        return check(self._op, self._arrays, self)


def like_a_card(op, arrays):
    """The CPU path's results. It sums in float32 and in another order, and rounds at the end."""
    examples = _check.Trial(op).examples(*arrays)
    widened = [x.astype("float32") if x.dtype == jnp.bfloat16 else x for x in examples]
    [in_xla] = op.forms(Target("cpu", exported=True), *arrays)
    pairs = zip(
        jax.jit(in_xla.function)(*widened), jax.eval_shape(op.reference, *examples), strict=True
    )
    return [np.asarray(result).astype(wanted.dtype) for result, wanted in pairs]


def spoiled(y):
    """Each way to be wrong, by name."""
    for axis in np.flatnonzero(np.array(y.shape) > 1):
        yield f"reversed along {axis}", np.flip(y, axis)
        yield f"shifted along {axis}", np.roll(y, 1, axis)
    yield "constant", np.full_like(y, np.median(y.astype("float32")))
    yield "offset", (y + 1).astype(y.dtype)
    last, one = np.flatnonzero(y)[-1], y.copy()
    one.flat[last] = 0
    yield "one value is missing", one
    if y.dtype != np.int8:
        yield "too large", (y.astype("float32") * 1.04).astype(y.dtype)


def smooth(a, b):
    return jnp.log(a) * jnp.tanh(b) + b


FUSED = case("conv_relu_pool", (8, 6, 6, 64), (3, 3, 64, 8), (8,), window=(2, 2), dropout=0.1)
CALLS = [
    case("conv", (8, 5, 5, 1), (1, 1, 1, 4), strides=2),
    case("conv", (8, 5, 5, 8), (3, 3, 1, 8), groups=8),
    case("conv_relu_pool", (8, 5, 5, 8), (3, 3, 8, 8), (8,), window=None, dropout=0.1),
    case("conv_relu_pool", (8, 5, 5, 3), (3, 3, 3, 8), (8,), window=(3, 3), pool_strides=2),
    case("max_pool", (4, 16, 16, 8), window=(8, 8)),
    case("avg_pool", (4, 9, 9, 8), window=(7, 7), strides=1, padding="SAME"),
    case("combine", (16, 8), (16, 1), (), op="max"),
    case("combine", *[(32, 64)] * 5, op="div"),
    case("combine", *[(16, 8)] * 3, op=smooth),
]


@pytest.mark.parametrize(
    "call",
    [
        case("conv", (8, 3, 3, 64), (3, 3, 64, 8)).to("bfloat16"),
        pytest.param(FUSED.to("bfloat16"), marks=SLOW),
        *(
            pytest.param(call.to(dtype), marks=SLOW)
            for call, dtype in zip(CALLS, itertools.cycle(["float32", "bfloat16"]))
        ),
    ],
    ids=str,
)
def test_an_op_passes_with_a_card_s_rounding_and_fails_with_any_result_spoiled(call):
    for op, arrays in calls(call):
        right, replay = like_a_card(op, arrays), Replay(op, arrays)
        assert replay.check(right) is None, op
        for n, result in enumerate(right):
            for fault, wrong in spoiled(result):
                found = replay.check([*right[:n], wrong, *right[n + 1 :]])
                assert "values are off" in (found or ""), (op, n, fault)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((64, 28, 28, 2), 1),
        pytest.param((256, 28, 28, 16), 1, marks=SLOW),
        pytest.param((64, 112, 112, 8), 8, marks=SLOW),
    ],
)
def test_a_long_sum_in_bfloat16_passes_in_any_order_and_fails_when_scrambled(shape, groups):
    channels, size = shape[-1], shape[1]
    call = case("conv", shape, (3, 3, channels // groups, channels), groups=groups).to("bfloat16")
    [(op, arrays)] = [found for found in calls(call) if isinstance(found[0], KernelGradient)]
    x, slope = (array.astype("float32") for array in _check.Trial(op).examples(*arrays))
    x, replay = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), Replay(op, arrays)

    def gradient(images):
        taps = [x[images, r : r + size, c : c + size] for r in range(3) for c in range(3)]
        sums = [tap.reshape(-1, channels).T @ slope[images].reshape(-1, channels) for tap in taps]
        return np.reshape([np.diag(s) for s in sums] if groups > 1 else sums, call.shapes[1])

    parts = [gradient(slice(first, None, 4)) for first in range(4)]
    right = functools.reduce(np.add, parts[::-1])
    assert replay.check([right.astype(jnp.bfloat16)]) is None
    for wrong in (
        right[::-1, ::-1, ::-1, ::-1],
        np.full_like(right, right.mean()),
        right - gradient(slice(-1, None)),
    ):
        assert "values are off" in replay.check([wrong.astype(jnp.bfloat16)])


def test_the_examples_have_ties_and_zeros_under_relu_and_no_card_rounds_them():
    [(op, arrays), *_] = calls(
        case("conv_relu_pool", (8, 6, 6, 2), (3, 3, 2, 8), (8,), window=(2, 2))
    )
    x, kernel, bias = examples = _check.Trial(op).examples(*arrays)
    for array in examples:  # What bfloat16 holds, tf32 does.
        np.testing.assert_array_equal(array.astype(jnp.bfloat16).astype("float32"), array)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    y = np.einsum("nhwirc,rcio->nhwo", windows, kernel) + bias
    cells = y.reshape(8, 3, 2, 3, 2, 8).transpose(0, 1, 3, 5, 2, 4).reshape(8, 3, 3, 8, 4)
    best, first, last = cells.max(-1), cells.argmax(-1), 3 - cells[..., ::-1].argmax(-1)

    def verdict(winners, passes):
        results = np.maximum(best, 0), np.where(passes, winners, -1).astype("int8")
        return replay.check(results)

    replay = Replay(op, arrays)
    assert verdict(first, best > 0) is None
    assert verdict(last, best > 0)
    assert verdict(first, best >= 0)


def test_a_pool_that_pads_with_zeros_fails():
    padded = case("max_pool", (2, 7, 7, 8), window=(7, 7), padding="SAME", strides=2)
    [(op, arrays), *_] = calls(padded)
    maxima, winners = like_a_card(op, arrays)
    assert Replay(op, arrays).check([np.maximum(maxima, 0), winners])


SCATTER = Scatter(Window((3, 3), (3, 3), (3, 3), ((0, 0), (0, 0)), (1, 1)))
POOLED = [jax.ShapeDtypeStruct((16, 1, 1, 8), dtype) for dtype in ("float32", "int8")]


def test_the_check_reaches_the_last_cell_and_ignores_the_program_s_settings():
    def forgetful(gradient, winners):
        assert not jax.config.jax_enable_x64
        return SCATTER.reference(gradient, jnp.where(winners == 8, -1, winners))

    with jax.enable_x64(True):
        assert "values are off" in check(SCATTER, POOLED, forgetful)


def test_a_result_of_another_shape_or_type_fails():
    assert "in place of" in check(SCATTER, POOLED, lambda gradient, _: (gradient,))
    assert "in place of" in check(
        SCATTER, POOLED, lambda *a: (SCATTER.reference(*a)[0].astype("bfloat16"),)
    )


def test_the_reference_runs_on_the_host_where_jax_s_platforms_leave_the_cpu_out(monkeypatch):
    def no_cpu(*_, **__):
        raise RuntimeError("Unknown backend cpu")

    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", no_cpu)
        host = _check._host.__wrapped__()
    monkeypatch.setattr(_check, "_host", lambda: host)
    assert host.platform == "cpu"
    assert check(SCATTER, POOLED, SCATTER.reference) is None
