"""Shapes large enough to reach each form of the tuned CPU path."""

import jax
import numpy as np
import pytest

from purenet import kernels
from tests.kernels.cases import assert_matches_oracle, case
from tests.kernels.transforms import TRANSFORMS


def fused(x, kernel, window, **options):
    return case("conv_relu_pool", x, kernel, kernel[-1:], window=window, **options)


SLOW = pytest.mark.slow
# Each of these reaches a form that the property suite's small shapes do not.
LARGE = {
    "wide groups": case("conv", (3, 5, 5, 64), (3, 3, 32, 8), groups=2),
    "windows in uneven slices": case("conv", (5, 30, 30, 40), (5, 5, 40, 6), strides=2),
    "the gradient's windows": case("conv", (2, 7, 6, 12), (3, 2, 12, 5), dilation=(1, 2)),
    "a product a tap": case("conv", (2, 7, 7, 5), (6, 5, 5, 6)),
    "1x1, large": case("conv", (3, 3, 3, 16), (1, 1, 16, 24), strides=2),
    "bundles of groups": case("conv", (2, 6, 5, 24), (3, 3, 4, 12), groups=6, strides=2),
    "depthwise, widening": case("conv", (2, 8, 5, 3), (3, 3, 1, 6), groups=3, strides=(2, 1)),
    "many phases": case("conv_transpose", (2, 3, 2, 6), (6, 5, 6, 5), strides=4),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_form_matches_the_oracle(name):
    assert_matches_oracle(LARGE[name], "auto")


@SLOW
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["bundles of groups", "windows in uneven slices"])
def test_a_large_form_works_under_every_transform(name, transform):
    assert_matches_oracle(LARGE[name], "auto", transform)


@SLOW
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("name", LARGE)
def test_a_large_form_matches_the_oracle_in_other_types(name, dtype):
    assert_matches_oracle(LARGE[name].to(dtype), "auto")


@pytest.mark.parametrize(("channels", "groups"), [(64, 1), (16, 4)])
def test_a_nan_stays_in_its_windows_and_its_group(channels, groups):
    x = np.ones((8, 16, 16, channels), "float32")
    x[1, 5, 6, 0] = np.nan
    y = kernels.conv(x, np.ones((3, 3, channels // groups, channels), "float32"), groups=groups)
    expected = np.zeros(x.shape, bool)
    expected[1, 4:7, 5:8, : channels // groups] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize(
    "call",
    [
        case("conv", (9, 28, 28, 32), (3, 3, 32, 64)),
        case("conv", (7, 13, 16, 16), (3, 3, 16, 24), padding=((0, 3), (2, 1))),
        case("conv", (2, 20, 21, 3), (7, 7, 3, 8), strides=2, padding=3),
        case("conv", (2, 300, 2), (150, 2, 3), strides=4),
        case("conv", (2, 9, 9, 8), (3, 3, 1, 8), groups=8),
        fused((19, 14, 14, 32), (3, 3, 32, 64), (2, 2)),
        fused((8, 15, 13, 16), (3, 3, 16, 16), (2, 2)),
        fused((8, 15, 13, 16), (3, 3, 16, 16), (2, 2), pool_padding="SAME"),
        fused((8, 12, 12, 16), (3, 3, 16, 16), None),
        fused((2, 5, 6, 1), (3, 3, 1, 4), None),
        fused((2, 5, 6, 1), (3, 3, 1, 4), (1, 1), pool_strides=2),
        fused((3, 12, 13, 1), (5, 5, 1, 16), (2, 2), padding="VALID"),
        fused((3, 9, 10, 3), (4, 3, 3, 8), (2, 2), padding=((3, 0), (1, 2))),
        fused((3, 9, 8, 8), (2, 5, 8, 5), (2, 2)),
        case("max_pool", (2, 14, 14, 4), window=(12, 12), strides=3, padding="SAME"),
        case("combine", *[(5,)] * 40, op="mul"),
    ],
    ids=str,
)
def test_a_form_matches_the_oracle(call, dtype):
    assert_matches_oracle(call.to(dtype), "auto")


@pytest.mark.parametrize(("ins", "outs"), [(1, 8), (1, 17), (4, 32)])
def test_a_spread_kernel_keeps_ties_and_infinities(ins, outs):
    random = np.random.default_rng(0)
    flat = np.broadcast_to(random.normal(size=(16, 1, 1, ins)), (16, 12, 12, ins)).astype("float32")
    kernel, bias = (
        random.normal(size=(5, 5, ins, outs)).astype("float32"),
        np.zeros(outs, "float32"),
    )

    def result_and_gradient(x, path):
        with kernels.implementation(path):
            y, pull_back = jax.vjp(
                lambda x: kernels.conv_relu_pool(x, kernel, bias, (2, 2), padding="VALID"), x
            )
            return y, pull_back(np.ones_like(y))[0]

    # Every window is a tie, so the last row and column lie under no winner.
    gradient = np.asarray(result_and_gradient(flat, "auto")[1])
    assert gradient[:, :-1, :-1].any()
    assert not gradient[:, -1].any()
    assert not gradient[:, :, -1].any()
    flat[0, 5, 5, 0] = np.inf
    found, expected = (result_and_gradient(flat, path)[0] for path in ("auto", "xla"))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("path", ["auto", "xla"])
def test_the_backward_program_of_a_fold_grows_linearly(path):
    def lines(count):
        gradient = jax.grad(lambda xs: kernels.combine("mul", *xs).sum())
        with kernels.implementation(path):
            lowered = jax.jit(gradient).lower([jax.ShapeDtypeStruct((64,), "float32")] * count)
        return lowered.as_text().count("\n")

    assert lines(80) <= 12 * lines(8)
