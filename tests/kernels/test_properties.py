"""Every path against the float64 oracles, over shapes, types and transforms."""

import hypothesis
import jax.numpy as jnp
import pytest
from hypothesis import strategies as st

from tests.covers import covered
from tests.kernels.cases import PALLAS, assert_matches_oracle, case
from tests.kernels.transforms import (
    EAGER,
    TRANSFORMS,
    eager_gradient,
    gradient_of_jit,
    tangent,
    together,
)

PATHS = [pytest.param("xla", marks=pytest.mark.slow), "auto", PALLAS]


def gated(a, b):
    return jnp.tanh(a) * b + 0.5


def _sizes(draw, rank, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(rank))


def _padding(draw, limits):
    pairs = st.tuples(*(st.tuples(st.integers(0, n), st.integers(0, n)) for n in limits))
    return draw(st.sampled_from(["SAME", "VALID"]) | pairs)


@st.composite
def convolutions(draw, op, for_kernels):
    rank = 2 if for_kernels else draw(st.sampled_from([2, 1, 3]))
    groups = 1 if for_kernels else draw(st.sampled_from([1, 2, 3]))
    most = 2 if for_kernels else 3  # The interpreter's time grows with taps times positions.
    size, dilation = _sizes(draw, rank, 1, most), _sizes(draw, rank, 1, 2)
    options = {"strides": _sizes(draw, rank, 1, most), "dilation": dilation, "groups": groups}
    options["padding"] = _padding(draw, [1 if for_kernels else 3] * rank)
    extra = _sizes(draw, rank, 1, 2 if for_kernels else 5)
    spatial = [(n - 1) * gap + more for n, gap, more in zip(size, dilation, extra, strict=True)]
    ins, outs = draw(st.sampled_from([8, 1, 3, 5])), draw(st.sampled_from([8, 1, 3]))
    shapes = [(draw(st.integers(1, 3)), *spatial, ins * groups), (*size, ins, outs * groups)]
    if op == "conv_relu_pool":
        shapes.append((outs * groups,))
        options["window"] = None if draw(st.booleans()) else _sizes(draw, rank, 1, 3)
    if options.get("window"):
        options.update(pool_strides=_sizes(draw, rank, 1, 2), pool_padding="SAME")
    return case(op, *shapes, **options)


@st.composite
def depthwise_convolutions(draw, _, for_kernels):
    op = draw(st.sampled_from(["conv", "conv_transpose", "conv_relu_pool"]))
    size, dilation = _sizes(draw, 2, 1, 3), _sizes(draw, 2, 1, 2)
    channels = draw(st.sampled_from([8, 24] if for_kernels else [8, 3]))
    options = {"strides": _sizes(draw, 2, 1, 2), "dilation": dilation, "groups": channels}
    options["padding"] = _padding(draw, [2, 2])
    spatial = [
        (n - 1) * gap + draw(st.integers(1, 2)) for n, gap in zip(size, dilation, strict=True)
    ]
    shapes = [(draw(st.sampled_from([2, 1, 3])), *spatial, channels), (*size, 1, channels)]
    if op == "conv_relu_pool":
        return case(op, *shapes, (channels,), window=None, **options)
    return case(op, *shapes, **options)


@st.composite
def pools(draw, op, for_kernels):
    rank = draw(st.sampled_from([2, 1, 3]))
    window = _sizes(draw, rank, 1, 2 if rank == 3 else 4)
    spatial = [n + draw(st.integers(0, 2 if for_kernels else 5)) for n in window]
    shape = (draw(st.integers(1, 5)), *spatial, draw(st.sampled_from([8, 1, 3, 24])))
    strides = _sizes(draw, rank, 1, 3) if draw(st.booleans()) else None
    padding = _padding(draw, [n - 1 for n in window])
    return case(op, shape, window=window, strides=strides, padding=padding)


@st.composite
def folds(draw, op, for_kernels):
    full = _sizes(draw, 2 if for_kernels else draw(st.integers(1, 4)), 1, 9)
    others = st.tuples(*(st.sampled_from([n, 1]) for n in full)) | st.sampled_from([(), full[1:]])
    shapes = draw(st.permutations([full, *draw(st.lists(others, min_size=1, max_size=4))]))
    step = draw(st.sampled_from(["mul", "max", "div", gated, "min", "sub", "add"]))
    return case(op, *shapes, op=step)


@st.composite
def attentions(draw):
    batch, key_heads, group = _sizes(draw, 3, 1, 2)
    queries, keys = (draw(st.sampled_from([6, 3, 8, 11])) for _ in range(2))
    options = {"causal": draw(st.booleans()), "scale": draw(st.sampled_from([None, 0.3]))}
    keys, size = queries if options["causal"] else keys, draw(st.integers(2, 5))
    shapes = [(batch, queries, key_heads * group, size), *[(batch, keys, key_heads, size)] * 2]
    full = batch, key_heads * group, queries, keys
    for name, steps in [("lengths", queries), ("key_lengths", keys)]:
        if draw(st.booleans()):
            options[name] = (draw(st.integers(3, steps)), *_sizes(draw, batch - 1, 0, steps))
    if draw(st.booleans()):
        options["mask"] = draw(st.tuples(*(st.sampled_from([n, 1]) for n in full)))
    if draw(st.booleans()):  # One that is the same for all keys would have a gradient of 0.
        shapes.append((*draw(st.tuples(*(st.sampled_from([n, 1]) for n in full[:3]))), keys))
    return case("attention", *shapes, **options)


STRATEGIES = {
    "conv": convolutions,
    "conv_transpose": convolutions,
    "conv_relu_pool": convolutions,
    "depthwise": depthwise_convolutions,
    "max_pool": pools,
    "avg_pool": pools,
    "combine": folds,
}
SMALL = {
    "conv": case("conv", (2, 2, 3, 5), (2, 2, 5, 3), strides=(1, 2)),
    "conv_transpose": case("conv_transpose", (2, 1, 2, 3), (2, 2, 3, 2), strides=2),
    "conv_relu_pool": case(
        "conv_relu_pool", (2, 2, 4, 2), (1, 2, 2, 3), (3,), window=(2, 2), dropout=0.25
    ),
    "max_pool": case("max_pool", (2, 2, 3, 3), window=(2, 2), strides=1, padding="SAME"),
    "avg_pool": case("avg_pool", (2, 2, 3, 3), window=(2, 2), strides=1, padding="SAME"),
    "combine": case("combine", (2, 5), (5,), (), op="mul"),
    "depthwise": case("conv", (2, 2, 3, 8), (2, 2, 1, 8), strides=(1, 2), groups=8),
}
JITTED = [transform for transform in TRANSFORMS if transform not in EAGER]


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("op", STRATEGIES)
def test_a_path_matches_the_oracle_at_any_shape_type_and_transform(op, path):
    dtypes = ["float32", "bfloat16"] if path == "pallas" else ["float32", "bfloat16", "float64"]

    @hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])
    @hypothesis.given(
        STRATEGIES[op](op, path == "pallas"), st.sampled_from(dtypes), st.sampled_from(TRANSFORMS)
    )
    def matches(drawn, dtype, transform):
        assert_matches_oracle(drawn.to(dtype), path, transform)

    matches()


@pytest.mark.parametrize(("number", "op"), list(enumerate(SMALL)))
def test_every_op_works_under_a_quarter_of_the_transforms(number, op):
    assert_matches_oracle(SMALL[op], "auto", together(*JITTED[number % 4 :: 4]))


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("op", SMALL)
def test_every_op_works_under_every_transform(op, path):
    assert_matches_oracle(SMALL[op], path, together(*JITTED))


@pytest.mark.slow
@covered(1, op=SMALL, transform=EAGER, path=PATHS)
def test_every_op_has_a_gradient_outside_jit(op, transform, path):
    assert_matches_oracle(SMALL[op], path, transform)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("path", ["xla", "auto"])
@hypothesis.settings(
    max_examples=6,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
@hypothesis.given(
    attentions(), st.sampled_from(["float32", "bfloat16", "float64"]), st.sampled_from(TRANSFORMS)
)
def test_attention_matches_the_oracle_at_any_shape_type_and_transform(
    path, drawn, dtype, transform
):
    assert_matches_oracle(drawn.to(dtype), path, transform)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("steps", "transform"),
    [
        (7, gradient_of_jit),
        pytest.param(7, together(*JITTED), marks=pytest.mark.slow),
        pytest.param(7, eager_gradient, marks=pytest.mark.slow),
        pytest.param(3, together(gradient_of_jit, tangent), marks=pytest.mark.slow),
    ],
)
def test_attention_works_under_every_transform(steps, transform):
    """Short calls take the same code with one tile."""
    shapes = (2, steps, 4, 2), (2, steps, 2, 2), (2, steps, 2, 2), (4, steps, steps)
    small = case("attention", *shapes, causal=True, key_lengths=(steps, 2))
    assert_matches_oracle(small, "auto", transform)
