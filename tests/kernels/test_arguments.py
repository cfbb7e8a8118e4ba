import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from purenet import kernels
from purenet.kernels import avg_pool, combine, conv, conv_relu_pool, conv_transpose, max_pool
from tests.kernels.cases import PATHS

X, KERNEL = np.ones((1, 2, 2, 4), "float32"), np.ones((3, 3, 4, 6), "float32")
BYTES = np.array([200, 200, 200, 100], "uint8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: max_pool(X, (3, 3)), "3x3 window does not fit a 2x2 input"),
        (lambda: conv(X, KERNEL, padding="VALID"), "3x3 window does not fit a 2x2 input"),
        (lambda: max_pool(X, (2, 2), padding=2), "2x2 window over a 2x2 input .* but padding"),
        (lambda: avg_pool(X, (2, 2), padding=[(0, 2), (0, 0)]), "nothing but padding"),
        (lambda: max_pool(X, 2), r"tuple .* such as \(2, 2\)"),
        (lambda: max_pool(X, (2, 0)), "window must be a positive integer"),
        (lambda: max_pool(X[0], (2, 2)), r"\(batch, height, width, channels\).*x\[None\]"),
        (lambda: avg_pool(BYTES.reshape(1, 2, 2, 1), (2, 2)), "uint8; convert it first"),
        (lambda: conv(X.astype("int32"), KERNEL), "int32; convert it first"),
        (lambda: conv(X[..., :3], KERNEL), "takes 4 channels, but x .* has 3"),
        (lambda: conv(X, KERNEL[0, 0]), r"kernel must be \(\*size, in, out\)"),
        (lambda: conv(X, KERNEL, groups=3), "divides both the 4 input and the 6 output"),
        (lambda: conv(X, KERNEL, strides=(1, 1, 1)), "strides must be .* or 2 of them"),
        (lambda: conv(X, KERNEL, dilation=1.5), "dilation must be a positive integer"),
        (lambda: conv(X, KERNEL, padding="FULL"), 'padding must be "SAME"'),
        (lambda: conv(X, KERNEL, padding=-1), "none of them negative"),
        (lambda: conv_transpose(X, KERNEL, padding=0), "leaves no result"),
        (lambda: conv_relu_pool(X, KERNEL, np.ones(4), (2, 2)), r"bias must have shape \(6,\)"),
        (lambda: conv_relu_pool(X, KERNEL, None, None, dropout=0.5), "a rate .* and one .* key"),
        (lambda: conv_relu_pool(X, KERNEL, None, None, dropout=(1, jax.random.key(0))), "a rate"),
        (lambda: combine("plus", X, X), "op must be one of 'add'"),
        (lambda: combine("add"), "at least one array"),
        (lambda: combine("add", [X, X]), "its own argument"),
        (lambda: combine("add", X, KERNEL), r"\(1, 2, 2, 4\), \(3, 3, 4, 6\) do not broadcast"),
        (lambda: combine("add", BYTES, BYTES), "uint8 values could wrap"),
        (lambda: kernels.implementation("triton"), '"auto", "pallas" or "xla"'),
        (lambda: kernels.emulate("sm_75"), "choose from sm_80"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_type_of_x_decides_and_float32_weights_get_float32_gradients():
    x = jnp.asarray(X, "bfloat16")
    y, pull_back = jax.vjp(lambda *a: conv_relu_pool(x, *a, (2, 2)), KERNEL, jnp.ones(6))
    assert y.dtype == "bfloat16"
    assert [gradient.dtype for gradient in pull_back(y)] == ["float32"] * 2


def test_an_empty_batch_gives_an_empty_result_and_zero_gradients():
    y, pull_back = jax.vjp(lambda k: conv_relu_pool(X[:0], k, None, (2, 2)), KERNEL)
    assert y.shape == (0, 1, 1, 6)
    assert_array_equal(pull_back(y)[0], 0 * KERNEL)


def test_a_map_over_no_kernels_gives_an_empty_result_and_zero_gradients():
    y, pull_back = jax.vjp(jax.vmap(conv, (None, 0)), jnp.asarray(X), jnp.asarray(KERNEL)[None][:0])
    assert y.shape == (0, *X.shape[:-1], 6)
    assert_array_equal(pull_back(y)[0], 0 * X)


def test_combine_promotes_as_jax_numpy_does():
    assert combine("mul", jnp.ones(2, "bfloat16"), 2.0, 3).dtype == "bfloat16"
    assert combine("add", jnp.ones(2, "bfloat16"), jnp.ones(2)).dtype == "float32"
    assert (combine("add", 1.0, 2.0) * jnp.ones(2, "bfloat16")).dtype == "bfloat16"
    assert combine("sub", 5, 2, 1) == 2
    assert combine("div", 1, 2) == 0.5


def test_a_long_bfloat16_sum_is_added_in_float32():
    assert combine("add", jnp.bfloat16(256), *[jnp.bfloat16(1)] * 40) == 296


def test_a_function_that_is_not_elementwise_is_applied_in_turn():
    a = np.array([[1.0, 2], [3, 4]], "float32")
    assert_array_equal(combine(jnp.matmul, a, a, a), a @ a @ a)
    assert_array_equal(combine(jnp.matmul, np.ones((3, 2), "float32"), a[0]), [3, 3, 3])
    assert_array_equal(combine(lambda x, y: x + y / x.size, a, a), a + a / 4)
    assert_array_equal(combine(lambda x, y: x**x.ndim + y, a, a), a * a + a)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_function_that_reads_its_inputs_dtype_sees_their_own(dtype):
    def masked(a, b):
        return jnp.where(b > 0, a, jnp.finfo(a.dtype).min)

    x = np.array([1, 0], jnp.dtype(dtype))
    assert jax.jit(lambda x: combine(masked, x, x))(x).tolist() == [1, jnp.finfo(dtype).min]
    [choice] = kernels.explain(lambda x: combine(lambda a, b: a * 0.1 - 1e9 * b, x, x), x)
    assert "plain JAX" not in choice.op


def test_a_function_may_close_over_what_is_being_differentiated():
    def total(scale):
        return combine(lambda a, b: a + scale * b, *jnp.arange(4.0))

    assert jax.grad(total)(2.0) == 6


def test_a_function_keeps_the_values_that_it_saw_when_it_was_passed():
    @jax.jit
    def three(x):
        return [combine(lambda a, b: a * scale + b, x, x) for scale in (1, 2, 3)]  # noqa: B023

    assert_allclose(three(jnp.float32(1)), [2, 3, 4])


def test_functions_that_differ_only_in_their_derivatives_are_told_apart():
    def gradient(slope):
        rescaled = jax.custom_jvp(lambda a: a)
        rescaled.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return jax.grad(lambda a: combine(lambda a, b: rescaled(a) * b, a, a * 0 + 1))(jnp.ones(()))

    assert [gradient(1.0), gradient(-5.0)] == [1, -5]
    assert jax.jit(gradient)(3.0) == 3


def test_a_linear_fold_and_a_mapped_tangent_can_be_transposed():
    a, rows = jnp.arange(4.0), jnp.ones((3, 4))
    assert_array_equal(jax.linear_transpose(lambda x: combine("sub", x, x, x), a)(a)[0], -a)
    assert_array_equal(jax.linear_transpose(lambda x: combine("mul", rows, x), a)(rows)[0], [3] * 4)
    _, linear = jax.linearize(lambda x: combine("mul", x, a, a), a)
    assert_array_equal(jax.linear_transpose(jax.vmap(linear), rows)(rows)[0], rows * a * a)
    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(lambda x: combine("mul", x, x), a)(a)


@pytest.mark.parametrize("path", PATHS)
def test_the_ops_work_under_jax_s_debugging_switches(path):
    gradient = jax.grad(lambda bias: conv_relu_pool(X, KERNEL, bias, (2, 2)).sum())
    with kernels.implementation(path):
        with jax.disable_jit(), jax.numpy_rank_promotion("raise"):
            assert_array_equal(gradient(jnp.ones(6)), np.ones(6))
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            combine("div", jnp.zeros(2), jnp.zeros(2))


@pytest.mark.parametrize(("precision", "wanted"), [(None, False), ("highest", True)])
def test_the_default_precision_reaches_every_product(precision, wanted):
    gradient = jax.value_and_grad(lambda *a: conv(*a).sum(), (0, 1))
    with jax.default_matmul_precision(precision), kernels.implementation("xla"):
        text = jax.jit(gradient).lower(X, KERNEL).as_text()
    products = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert ["HIGHEST" in line for line in products] == [wanted] * 3


def test_a_precision_that_is_set_inside_jit_reaches_attention_on_a_gpu():
    def loss(x):
        with jax.default_matmul_precision("highest"):
            return (kernels.attention(x, x, x) ** 2).sum()

    text = jax.jit(jax.grad(loss)).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    assert {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line} == {True}


def test_float64_that_is_enabled_inside_jit_is_computed_in_float64():
    @jax.jit
    def mean_less_a_half(x):
        with jax.enable_x64(True):
            return (avg_pool(x.astype("float64"), (2,)) - 0.5).astype("float32")

    assert mean_less_a_half(np.float32([[[1], [2**-40]]])) == 2**-41


def test_a_float_with_no_infinity_has_maxima():
    x = np.array([[[-3], [-2], [-1]]], jnp.float8_e4m3fn)
    with kernels.implementation("xla"):
        assert np.ravel(max_pool(x, (2,), padding="SAME")).tolist() == [-2, -1]
