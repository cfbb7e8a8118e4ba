"""The CPU path on unusual shapes. Float64 reaches its form in plain XLA."""

import itertools

import jax
import numpy as np
import pytest

from purenet import kernels
from tests.kernels.cases import assert_matches_oracle, case


def fused(x, kernel, window, **options):
    return case("conv_relu_pool", x, kernel, kernel[-1:], window=window, **options)


SLOW = pytest.mark.slow
# Kinds of shapes that the property suite's small ones leave out.
FORMS = {
    "groups": case("conv", (2, 6, 5, 24), (3, 3, 4, 12), groups=6, strides=(2, 1)),
    "depthwise, widening": case("conv", (2, 8, 5, 3), (3, 2, 1, 6), groups=3, strides=(2, 1)),
    "a long window": case("conv", (2, 300, 2), (150, 2, 3), strides=4),
    "1x1": case("conv", (3, 3, 3, 16), (1, 1, 16, 24), strides=2),
    "many phases": case("conv_transpose", (2, 3, 2, 6), (6, 5, 6, 5), strides=4),
    "padding past the window": case(
        "conv",
        (2, 4, 5, 8),
        (2, 3, 8, 8),
        strides=(1, 2),
        dilation=(2, 1),
        padding=((5, 0), (4, 3)),
    ),
    "few channels": fused((3, 9, 10, 3), (4, 3, 3, 8), (2, 2), padding=((3, 0), (1, 2))),
    "no pool": fused((2, 5, 6, 1), (3, 3, 1, 4), None),
    "a pool that only skips": fused((2, 5, 6, 1), (3, 3, 1, 4), (1, 1), pool_strides=2),
}
MORE = {
    "many boxes": case("conv", (5, 30, 30, 96), (2, 3, 96, 2), strides=(2, 1)),
    "a stem": case("conv", (2, 20, 21, 3), (7, 7, 3, 8), strides=2, padding=3),
    "a recipe's layer": fused((19, 14, 14, 32), (3, 3, 32, 64), (2, 2)).to("bfloat16"),
    "a large pool": case("max_pool", (2, 14, 14, 4), window=(12, 12), strides=3, padding="SAME"),
    "a long fold": case("combine", *[(5,)] * 40, op="mul"),
}


@pytest.mark.parametrize("name", [*FORMS, *(pytest.param(name, marks=SLOW) for name in MORE)])
def test_a_form_matches_the_oracle(name):
    assert_matches_oracle((FORMS | MORE)[name], "auto")


@SLOW
@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(FORMS, itertools.cycle(["float64", "bfloat16"])))
)
def test_a_form_matches_the_oracle_in_another_type(name, dtype):
    assert_matches_oracle(FORMS[name].to(dtype), "auto")


@pytest.mark.parametrize("op", [kernels.conv, kernels.conv_transpose])
def test_the_memory_of_float64_gradients_does_not_grow_with_the_taps(op):
    x, kernel = np.zeros((8, 32, 32, 8)), np.zeros((9, 9, 8, 8))
    gradients = jax.jit(jax.grad(lambda x, kernel: (op(x, kernel) * x).sum(), (0, 1)))
    with jax.enable_x64(True), jax.default_device("cpu"):
        memory = gradients.lower(x, kernel).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * x.nbytes  # A copy of x for each tap would be 81.


@pytest.mark.parametrize(
    ("ins", "outs"), [(1, 17), *(pytest.param(*both, marks=SLOW) for both in [(1, 8), (4, 32)])]
)
def test_a_fused_pool_keeps_ties_and_infinities(ins, outs):
    random = np.random.default_rng(0)
    flat = np.broadcast_to(random.normal(size=(16, 1, 1, ins)), (16, 12, 12, ins)).astype("float32")
    kernel, bias = (
        random.normal(size=(5, 5, ins, outs)).astype("float32"),
        np.zeros(outs, "float32"),
    )

    def fused_op(x):
        return kernels.conv_relu_pool(x, kernel, bias, (2, 2), padding="VALID")

    @jax.jit
    def result_and_gradient(x):
        y, pull_back = jax.vjp(fused_op, x)
        return y, pull_back(np.ones(y.shape, "float32"))[0]

    # Every window is a tie, so the last row and column lie under no winner.
    gradient = np.asarray(result_and_gradient(flat)[1])
    assert gradient[:, :-1, :-1].any()
    assert not gradient[:, -1].any()
    assert not gradient[:, :, -1].any()
    flat[0, 5, 5, 0] = np.inf
    found = result_and_gradient(flat)[0]
    with kernels.implementation("xla"):
        expected = fused_op(flat)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("path", ["auto", "xla"])
def test_the_backward_program_of_a_fold_grows_linearly(path):
    def lines(count):
        gradient = jax.grad(lambda xs: kernels.combine("mul", *xs).sum())
        with kernels.implementation(path):
            lowered = jax.jit(gradient).lower([jax.ShapeDtypeStruct((64,), "float32")] * count)
        return lowered.as_text().count("\n")

    assert lines(80) <= 12 * lines(8)
