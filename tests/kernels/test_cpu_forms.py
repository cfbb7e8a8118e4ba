"""Shapes large enough to reach each form of the tuned CPU path."""

import jax
import pytest

from purenet import kernels
from tests.kernels.cases import assert_matches_oracle, case


def fused(x, kernel, window, **options):
    return case("conv_relu_pool", x, kernel, kernel[-1:], window=window, **options)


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
        case("max_pool", (2, 14, 14, 4), window=(12, 12), strides=3, padding="SAME"),
        case("combine", *[(5,)] * 40, op="mul"),
    ],
    ids=str,
)
def test_a_form_matches_the_oracle(call, dtype):
    assert_matches_oracle(call.to(dtype), "auto")


@pytest.mark.parametrize("path", ["auto", "xla"])
def test_the_backward_program_of_a_fold_grows_linearly(path):
    def lines(count):
        gradient = jax.grad(lambda xs: kernels.combine("mul", *xs).sum())
        with kernels.implementation(path):
            lowered = jax.jit(gradient).lower([jax.ShapeDtypeStruct((64,), "float32")] * count)
        return lowered.as_text().count("\n")

    assert lines(80) <= 12 * lines(8)
