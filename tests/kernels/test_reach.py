"""A value reaches only the results that read it, on every path.

Each test runs one program on clean operands and on operands with a few wild values, and compares
all that must not depend on those. The oracles say which results read them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from purenet import kernels
from tests.kernels import oracles
from tests.kernels.cases import PALLAS, case, error

SLOW = pytest.mark.slow
HUGE, LOWEST = 1e30, np.finfo("float32").min


def fused(x, kernel, window, **options):
    return case("conv_relu_pool", x, kernel, kernel[-1:], window=window, **options)


# With these, each kernel of the CPU path runs.
FORMS = [
    case("conv", (2, 7, 6, 24), (3, 3, 4, 12), groups=6),
    case("conv_transpose", (2, 4, 5, 6), (3, 3, 6, 3), strides=2),
    fused((3, 11, 12, 3), (3, 2, 3, 8), (2, 2)),
    case("conv_transpose", (2, 4, 3, 6), (6, 5, 6, 5), strides=4),
    case("conv", (2, 16, 16, 64), (3, 3, 64, 64)),
    case("conv", (2, 17, 3), (3, 1, 6), groups=3, strides=2, dilation=3),
    case("max_pool", (2, 9, 4), window=(3,), strides=2, padding="SAME"),
    case("avg_pool", (2, 5, 6, 5, 2), window=(2, 3, 2), strides=1, padding="SAME"),
]
MORE_FORMS = [
    case("conv", (2, 7, 6, 12), (3, 2, 12, 5), dilation=(1, 2), padding=((2, 0), (2, 0))),
    case("conv", (2, 9, 8, 3), (3, 3, 3, 8), strides=2),
    case("conv", (2, 12, 11, 5), (6, 5, 5, 6)),
    case("conv", (2, 5, 5, 16), (1, 1, 16, 8), strides=2),
    case("conv", (2, 4, 5, 4, 4), (2, 3, 2, 2, 4), groups=2),
    case("conv_transpose", (2, 9, 6), (3, 6, 8), strides=2),
    fused((3, 10, 9, 8), (3, 5, 8, 8), (2, 2), dropout=0.25),
    fused((2, 9, 9, 20), (3, 3, 20, 8), (3, 3), pool_strides=2, pool_padding="SAME"),
    case("max_pool", (2, 70, 2), window=(30,), strides=7),
]
# One for each family of GPU kernels: direct, resident, stepping, depthwise and the pools.
KERNELS = [
    fused((3, 5, 5, 1), (3, 3, 1, 8), (2, 2)),
    case("conv", (9, 3, 5, 8), (3, 3, 8, 8)),
    case("conv", (3, 4, 3, 8), (2, 2, 8, 8), strides=2).to("bfloat16"),
    case("conv", (3, 5, 4, 8), (3, 3, 1, 8), groups=8, strides=2),
    case("max_pool", (3, 4, 3, 8), window=(2, 2), strides=1),
    case("avg_pool", (3, 3, 4, 8), window=(2, 2), strides=1, padding="SAME").to("bfloat16"),
]


def drawn(seed):
    random = np.random.default_rng(seed)
    rank, groups = seed % 3 + 1, int(random.choice([1, 1, 2, 4]))
    ins, outs = map(int, random.choice([1, 3, 8, 20], 2))

    def each(low, high):
        return tuple(random.integers(low, high + 1, rank).tolist())

    return case(
        "conv_transpose" if seed % 2 else "conv",
        (2, *each(5, 6), ins * groups),
        (*each(1, 3), ins, outs * groups),
        strides=each(1, 3 if rank < 3 else 2),
        padding=tuple(zip(each(0, 4), each(0, 2), strict=True)),
        dilation=each(1, 1 + seed // 2 % 2),
        groups=groups,
    )


@functools.cache
def windows(call):
    """A linear function of x with positive weights, whose windows are the call's."""
    options = dict(call.options)
    if call.op.endswith("_pool") and len(call.shapes) == 1:
        return functools.partial(oracles.avg_pool, **options)
    kernel = np.ones(call.shapes[1], "float32")
    if call.op != "conv_relu_pool":
        return lambda x: call.function(oracles)(x, kernel)
    pool = options["window"], options.get("pool_strides"), options.get("pool_padding", "VALID")
    return lambda x: oracles.avg_pool(oracles.conv(x, kernel), *pool)


def spots(shape, seed=0):
    """One value of the first example, and all channels at one position of the last."""
    random, chosen = np.random.default_rng(seed), np.zeros(shape, bool)
    chosen[(0, *random.integers(shape[1:]))] = True
    chosen[(-1, *(size // 2 for size in shape[1:-1]))] = True
    return chosen


def with_gradients(function, dtype):
    """(cotangent, *arrays) -> [the result, *the gradients], as one program."""

    @jax.jit
    def program(cotangent, *arrays):
        y, pull_back = jax.vjp(function, *(array.astype(dtype) for array in arrays))
        return [y, *pull_back(cotangent.astype(y.dtype))]

    return lambda *arrays: jax.device_get(program(*(np.float32(array) for array in arrays)))


def assert_same(found, expected, where=...):
    tolerance = 2e-2 if expected.dtype == jnp.bfloat16 else 1e-5
    assert error(found[where], expected[where]) <= tolerance


@functools.cache
def reached(linear, shape):
    """The results that read x's `spots`, and the places in x that the result's `spots` read."""

    @jax.jit
    def program(x):
        y, pull_back = jax.vjp(linear, x)
        return y != 0, pull_back(spots(y.shape).astype("float32"))[0] != 0

    return jax.device_get(program(spots(shape).astype("float32")))


def assert_stays_in_its_windows(function, linear, shapes, dtype, *, drops=False):
    random, wild = np.random.default_rng(1), spots(shapes[0])
    x, *weights = (random.normal(size=shape) for shape in shapes)
    readers, read = reached(linear, shapes[0])
    assert not readers.all()
    run, cotangent = with_gradients(function, dtype), random.normal(size=readers.shape) * ~readers

    def with_wild(first, last):
        values = np.full(x.shape, last)
        values[0] = first
        return np.where(wild, values, x)

    y, *gradients = run(cotangent, x, *weights)
    found, *found_gradients = run(cotangent, with_wild(-HUGE, HUGE), *weights)
    assert_same(found, y, ~readers)
    for pair in zip(found_gradients, gradients, strict=True):
        assert_same(*pair)
    found = run(cotangent, with_wild(np.inf, np.nan), *weights)[0]
    assert_same(found, y, ~readers)
    assert drops or np.isnan(found[-1][readers[-1]]).all()
    for value in (HUGE, np.nan):
        found = run(np.where(spots(y.shape), value, cotangent), x, *weights)[1]
        assert_same(found, gradients[0], ~read)


def check(call, path):
    with kernels.implementation(path):
        operands = call.function(), windows(call.to("float32")), call.shapes
        assert_stays_in_its_windows(*operands, call.dtype, drops="dropout" in dict(call.options))


def cover():
    """Each form on both paths, and on one of them in bfloat16."""
    for number, call in enumerate(FORMS + MORE_FORMS):
        pair = (call, call.to("bfloat16")) if number % 4 < 3 else (call.to("bfloat16"), call)
        yield pytest.param(pair[0], "auto", marks=[SLOW] * (call not in FORMS))
        yield pytest.param(pair[1], "xla", marks=[SLOW] * (call not in FORMS[::3]))


@pytest.mark.parametrize(("call", "path"), list(cover()), ids=str)
def test_a_value_reaches_only_its_windows(call, path):
    check(call, path)


@SLOW
@pytest.mark.parametrize("path", ["auto", "xla"])
@pytest.mark.parametrize("seed", range(6))
def test_a_value_reaches_only_its_windows_in_a_random_convolution(seed, path):
    check(drawn(seed), path)


@pytest.mark.filterwarnings("ignore:invalid value")  # The interpreter multiplies in NumPy.
@pytest.mark.parametrize("path", [PALLAS])
@pytest.mark.parametrize("call", KERNELS, ids=str)
def test_a_value_reaches_only_its_windows_in_a_gpu_kernel(call, path):
    check(call, path)


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (pn.Resize((5, 13)), "float32"),
        pytest.param(pn.Resize(scale=1.5, mode="nearest-exact"), "bfloat16", marks=SLOW),
        (pn.Resize((17, 5), mode="linear", align_corners=True), "bfloat16"),
        pytest.param(pn.Resize((7, 20), mode="bicubic"), "float32", marks=SLOW),
        (pn.Resize((5, 4), mode="bicubic", antialias=True), "float32"),
        pytest.param(pn.Resize((4, 5), mode="area"), "float32", marks=SLOW),
        (pn.AdaptiveMaxPool((4, 5)), "float32"),
    ],
    ids=str,
)
def test_a_value_reaches_only_its_windows_in_a_resize(layer, dtype):
    """A resize is linear, so its windows are where it takes a few ones among zeros."""
    linear = pn.AdaptiveAvgPool(layer.size) if isinstance(layer, pn.AdaptiveMaxPool) else layer
    functions = (functools.partial(each, {}) for each in (layer, linear))
    assert_stays_in_its_windows(*functions, [(2, 13, 14, 2)], dtype)


@pytest.mark.parametrize(
    ("inputs", "outputs", "mode", "antialias"),
    [(7, 25, "linear", False), (15, 11, "bicubic", False), (7, 5, "linear", True)],
)
def test_a_pixel_with_a_weight_of_exactly_zero_is_not_read(inputs, outputs, mode, antialias):
    """At these sizes, a pixel lies on a zero of some result's filter only up to rounding."""
    pixels, results = np.indices((inputs, outputs))
    # In units of 1 / (2 * outputs) pixels, all are whole numbers.
    distances = abs((2 * pixels + 1) * outputs - (2 * results + 1) * inputs)
    width = 2 * (inputs if antialias else outputs)
    unread = (distances > 0) & (distances % width == 0)
    x = np.where(np.eye(inputs, dtype=bool), np.float32(HUGE), np.float32(1))[..., None]
    layer = pn.Resize((outputs,), mode=mode, antialias=antialias)
    y = np.asarray(jax.jit(layer)({}, x))[1:-1, :, 0]  # The pixels at the edges are repeated.
    assert unread[1:-1].any()
    np.testing.assert_allclose(y[unread[1:-1]], 1, 1e-5)


def test_in_float64_a_nan_stays_in_its_channel():
    x = np.ones((1, 5, 4))
    x[0, 0, 0] = np.nan
    with jax.enable_x64(True), kernels.implementation("xla"):
        y = kernels.conv(x, np.ones((3, 1, 4)), padding="VALID", groups=4)
    np.testing.assert_array_equal(y, 3 * x[:, :3])


def test_a_huge_pixel_and_a_hole_leave_exact_sums_of_ones():
    x, kernel = np.ones((1, 32, 32, 64), "float32"), np.ones((3, 3, 64, 64), "float32")
    x[0, 9, 9], x[0, 18:25, 17:24] = 1e20, 0
    y = np.asarray(kernels.conv(x, kernel))
    assert (y[0, 11, 11] == 576).all()
    assert not y[0, 19:24, 18:23].any()


def test_under_pixel_cnns_mask_later_pixels_do_not_move_earlier_results():
    x = np.random.default_rng(0).normal(size=(1, 32, 32, 64)).astype("float32")
    kernel = np.ones((3, 3, 64, 64), "float32")
    kernel[1, 1:] = kernel[2] = 0
    earlier = (np.arange(32 * 32) <= 9 * 32 + 9).reshape(1, 32, 32)
    for later in (HUGE, x + 1):
        changed = np.where(earlier[..., None], x, later).astype("float32")
        y, other = (np.asarray(kernels.conv(each, kernel))[earlier] for each in (x, changed))
        np.testing.assert_array_equal(other, y)


@pytest.mark.parametrize("outlier", [1, 10, 100, 1e4])
def test_winograds_method_keeps_each_pixel_exact_beside_a_larger_value(outlier):
    random = np.random.default_rng(0)
    x, kernel = (random.normal(size=s).astype("f") for s in [(2, 16, 16, 64), (3, 3, 64, 64)])
    x[0, 6, 6] *= outlier
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    expected = np.einsum("nhwcij,ijco->nhwo", windows, kernel, optimize=True)
    with jax.default_device(jax.devices("cpu")[0]):
        assert "purenet_winograd" in jax.jit(kernels.conv).lower(x, kernel).as_text()
        errors = np.linalg.norm(kernels.conv(x, kernel) - expected, axis=-1)
    assert (errors <= 1e-5 * np.linalg.norm(expected, axis=-1)).all()


def test_under_padding_in_front_later_pixels_do_not_move_earlier_results():
    x = np.random.default_rng(0).normal(size=(2, 16, 16, 64)).astype("float32")
    kernel, changed = np.ones((3, 3, 64, 64), "float32"), x.copy()
    changed[:, 10:] += 1
    y, other = (kernels.conv(each, kernel, padding=((2, 0), (2, 0))) for each in (x, changed))
    np.testing.assert_array_equal(np.asarray(other)[:, :10], np.asarray(y)[:, :10])


def test_fit_learns_beside_a_huge_pixel_that_the_loss_leaves_out():
    y = np.random.default_rng(0).normal(size=(2, 16, 16, 16)).astype("float32")
    x, counted = y.copy(), np.ones((1, 16, 16, 1), bool)
    x[:, 9, 9], counted[:, 8:11, 8:11] = 1e20, False

    def loss(outputs, targets):
        return (jnp.where(counted, outputs - targets, 0) ** 2).mean((1, 2, 3))

    result = pn.fit(pn.Conv(16, (3, 3)), loss, optax.sgd(3.0), (x, y), batch_size=2, steps=60)
    assert result.history[-1]["loss"] < 0.003


@pytest.mark.parametrize("path", ["auto", "xla"])
def test_padding_longer_than_the_window_gives_right_gradients(path):
    """Their own padding is negative, with which XLA's convolution has read past its input."""
    x, kernel = np.ones((8, 4, 32), "float32"), np.ones((2, 32, 17), "float32")
    enlarge = functools.partial(kernels.conv_transpose, padding=((8, 0),), dilation=4)
    shrink = functools.partial(kernels.conv, padding=((0, 0), (7, 0)))
    with kernels.implementation(path):
        of_kernel = with_gradients(enlarge, "float32")(np.ones((8, 8, 17)), x, kernel)[2]
        arrays = np.ones((1, 15, 7, 8)), np.ones((1, 15, 2, 8)), np.ones((1, 3, 8, 8))
        of_x = with_gradients(shrink, "float32")(*arrays)[1]
    assert (of_kernel == [[[0]], [[32]]]).all()
    assert (of_x == [[16], [8]]).all()


STEPS, LATE = 7, 5  # The wild values are at step LATE.
SEES = np.random.default_rng(0).random((2, 1, STEPS, STEPS)) < 0.6
SEES[:, :, 1] = False
SEES[:, :, 2:4, LATE] = [False, True]
TRIANGLE, PADDED = np.tri(STEPS, dtype=bool), np.arange(STEPS) < LATE
# Arguments that hide keys, and which query then sees which key.
HIDINGS = {
    "causal": ({"causal": True}, TRIANGLE),
    "mask": ({"mask": SEES, "bias": np.float32(np.where(SEES, LOWEST, HUGE))}, SEES),
    "bias": ({"bias": np.float32(np.where(SEES, 0, -np.inf))}, SEES),
    "lengths": ({"lengths": [LATE] * 2, "key_lengths": [LATE] * 2}, PADDED & PADDED[:, None]),
}
ATTENTION_PATHS = ("cpu", "blocks", "xla")


def attention_cover():
    for n, hiding in enumerate(HIDINGS):
        for m, path in enumerate(ATTENTION_PATHS):
            dtype = "bfloat16" if (n + m) % 3 == 1 else "float32"
            yield pytest.param(hiding, path, dtype, marks=[SLOW] * (n != m))


@pytest.fixture
def attention_path(request, path):
    if path == "blocks":
        request.getfixturevalue("small_blocks")
    with kernels.implementation("xla" if path == "xla" else "auto"):
        yield


def at_the_late_step(value, x):
    return np.where((np.arange(STEPS) == LATE).reshape(-1, *[1] * (x.ndim - 2)), value, x)


@pytest.mark.usefixtures("attention_path")
@pytest.mark.parametrize(("hiding", "path", "dtype"), list(attention_cover()))
def test_a_hidden_step_reaches_no_result_and_no_gradient(hiding, path, dtype):
    options, sees = HIDINGS[hiding]
    random = np.random.default_rng(0)
    cotangent, *arrays = (random.normal(size=(2, STEPS, heads, 3)) for heads in (4, 4, 2, 2))
    readers = np.broadcast_to(sees, (2, 1, STEPS, STEPS))[:, 0, :, LATE]
    spared = ~readers & (np.arange(STEPS) != LATE)
    cotangent *= spared[..., None, None]
    run = with_gradients(functools.partial(kernels.attention, **options), dtype)
    y, *gradients = run(cotangent, *arrays)
    assert not y[~np.broadcast_to(sees, (2, 1, STEPS, STEPS))[:, 0].any(-1)].any()
    for value in (HUGE, -3e38, np.inf, np.nan):
        for wild in ([0], [1], [0, 1, 2], [2]):
            given = (at_the_late_step(value, x) if n in wild else x for n, x in enumerate(arrays))
            found, *found_gradients = run(cotangent, *given)
            assert_same(found, y, spared)
            for pair in zip(found_gradients, gradients, strict=True):
                assert_same(*pair)
    assert np.isnan(found[readers]).all()
    if readers.any():
        of_query = run(np.ones_like(y), *arrays[:2], at_the_late_step(np.nan, arrays[2]))[1]
        assert np.isnan(of_query[readers]).all()


@pytest.mark.usefixtures("attention_path")
@pytest.mark.parametrize("path", ["cpu", pytest.param("xla", marks=SLOW)])
def test_a_hidden_step_reaches_no_tangent(path):
    x = np.random.default_rng(0).normal(size=(1, STEPS, 1, 3))
    attend = functools.partial(kernels.attention, causal=True)
    tangent = jax.jit(lambda x, change: jax.jvp(attend, (x,) * 3, (change,) * 3)[1])
    expected = np.asarray(tangent(x, x))
    for value in (HUGE, np.inf, np.nan):
        wild = at_the_late_step(value, x)
        for found in jax.device_get([tangent(wild, wild), tangent(x, wild)]):
            assert_same(found, expected, np.s_[:, :LATE])
    assert np.isnan(found[:, LATE:]).all()


@SLOW
@pytest.mark.parametrize("hiding", HIDINGS)
def test_a_hidden_step_reaches_no_second_derivative_in_any_order(hiding):
    options, sees = HIDINGS[hiding]
    arrays, change = map(list, np.random.default_rng(0).normal(size=(2, 3, 2, STEPS, 1, 3)))
    readers = np.broadcast_to(sees, (2, 1, STEPS, STEPS))[:, 0, :, LATE]
    spared = (~readers & (np.arange(STEPS) != LATE))[..., None, None]

    def loss(arrays):
        return (jnp.where(spared, kernels.attention(*arrays, **options), 0) ** 2).sum()

    @jax.jit
    def second(arrays, change):
        def along(function):
            return lambda arrays: jax.jvp(function, (arrays,), (change,))[1]

        def penalty(arrays):
            return sum((gradient**2).sum() for gradient in jax.grad(loss)(arrays))

        orders = along(jax.grad(loss)), jax.grad(along(loss)), along(along(loss)), jax.grad(penalty)
        return jax.tree.leaves([order(arrays) for order in orders])

    expected = jax.device_get(second(arrays, change))
    for value in (HUGE, np.inf, np.nan):
        wild = ([at_the_late_step(value, x) for x in each] for each in (arrays, change))
        for pair in zip(jax.device_get(second(*wild)), expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("order", ["forward", pytest.param("reverse", marks=SLOW)])
def test_a_hidden_nan_reaches_no_second_derivative_and_one_that_is_seen_does(order):
    x = np.random.default_rng(0).normal(size=(1, STEPS, 1, 3)).astype("float32")

    def second(attention, x, counted):
        def loss(x):
            return (jnp.where(counted, attention(x, x, x, causal=True), 0) ** 2).sum()

        if order == "forward":
            return jax.jvp(jax.grad(loss), (x,), (x,))[1]
        return jax.grad(lambda y: jax.jvp(loss, (y,), (x,))[1])(x)

    steps, second = np.arange(STEPS).reshape(1, -1, 1, 1), jax.jit(second, static_argnums=0)
    expected, wild = second(oracles.attention, x, steps < LATE), at_the_late_step(np.nan, x)
    assert error(second(kernels.attention, wild, steps < LATE), expected) <= 1e-5
    assert np.isnan(second(kernels.attention, wild, steps >= 0)[:, :LATE]).all()


@SLOW
@pytest.mark.usefixtures("attention_path")
@pytest.mark.parametrize("path", ATTENTION_PATHS)
def test_with_dropout_a_later_step_reaches_no_earlier_result_and_no_weight(path):
    layer, random = (
        pn.MultiHeadAttention(2, causal=True, dropout_rate=0.25),
        np.random.default_rng(0),
    )
    cotangent, x = random.normal(size=(2, 2, STEPS, 4))
    cotangent[:, LATE:] = 0
    shapes, tree = jax.tree.flatten(jax.eval_shape(layer.init, jax.random.key(0), x)[0])
    weights = [random.normal(size=leaf.shape) for leaf in shapes]

    def dropping(x, *weights):
        return layer.apply(tree.unflatten(weights), {}, x, train=True, key=jax.random.key(0))[0]

    run = with_gradients(dropping, "float32")
    y, *gradients = run(cotangent, x, *weights)
    found, *found_gradients = run(cotangent, at_the_late_step(HUGE, x), *weights)
    assert_same(found, y, np.s_[:, :LATE])
    # The key's bias has a gradient of 0, which only all of them together give a scale.
    assert_same(*(np.concatenate(each, None) for each in (found_gradients, gradients)))
    found = run(cotangent, at_the_late_step(np.nan, x), *weights)[0]
    assert_same(found, y, np.s_[:, :LATE])
    assert np.isnan(found[:, LATE:]).all()


@pytest.mark.parametrize("way", ["inference", "dropout", "export"])
def test_the_lowest_bias_on_the_only_visible_key_uncovers_no_other(way):
    layer = pn.MultiHeadAttention(1, causal=True, dropout_rate=1e-9, use_bias=False)
    params = {
        name: {"kernel": np.ones((1, 1, 1), "f")} for name in ("query", "key", "value", "out")
    }
    bias = np.float32([[[LOWEST, 0, 0]], [[-np.inf, 0, 0]], [[0, 0, 0]]])
    inputs = {"x": np.float32([[[1], [2], [30]]] * 2 + [[[1], [HUGE], [np.nan]]]), "bias": bias}
    if way == "export":
        y = pn.export(layer, params, inputs).call(inputs)
    else:
        apply = functools.partial(layer.apply, train=way == "dropout", key=jax.random.key(0))
        y, _ = jax.jit(apply)(params, {}, inputs)
    np.testing.assert_array_equal(np.asarray(y)[:, 0, 0], [1, 0, 1])


def test_what_seek_forgets_reaches_no_later_result():
    blocks = pn.Repeat(pn.Residual(pn.MultiHeadAttention(1, causal=True, use_bias=False)), 2)
    model, random = pn.Sequential([pn.Embed(9, 4), blocks]), np.random.default_rng(0)
    whole, lengths = np.array([[3, 4, 5, 6], [7, 8, 0, 0], [2, 1, 0, 0]]), np.array([3, 1, 1])
    shapes = jax.eval_shape(model.init, jax.random.key(0), whole)[0]
    params = jax.tree.map(lambda leaf: np.float32(random.normal(size=leaf.shape)), shapes)
    params["embed_0"]["embedding"][0] = HUGE
    prompts = np.array([[3, 4, 5], [7, 99, 99], [2, 0, 0]])  # 99 is outside the vocabulary.

    @jax.jit
    def decode(prompts, lengths):
        state = pn.models.init_cache(model, params, prompts, 5)
        first, state = model.apply(params, state, prompts, train=False)
        state = pn.models.seek(state, lengths)
        second, _ = model.apply(params, state, np.array([[6], [8], [1]]), train=False)
        return first[:, 0], second[:, 0], model(params, whole)

    first, second, expected = jax.device_get(decode(prompts, lengths))
    assert error(first, expected[:, 0]) <= 1e-5
    assert error(second, expected[np.arange(3), lengths]) <= 1e-5
    second = np.asarray(decode(prompts, np.array([4, -1, 1]))[1])  # Two are outside the cache.
    assert np.isnan(second).all(-1).tolist() == [True, True, False]
