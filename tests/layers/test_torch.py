"""Resizing, pools and norms give PyTorch's values and gradients, over settings drawn at random."""

import functools

import jax
import numpy as np
import pytest

import purenet as pn
from tests.layers.programs import params_for, quickly

pytestmark = pytest.mark.slow
DRAWS = 3


@pytest.fixture
def torch():
    import torch

    return torch


def maps(random, rank, least=1):
    """Few distinct values, so that maxima tie."""
    shape = (2, *random.integers(least, 30 if rank == 1 else 10, rank), 2)
    return np.float32(random.integers(-4, 5, shape))


def assert_equal_to(torch, cases):
    """Each case is a layer, its input, and PyTorch's function of that input with channels first."""
    expected, cotangents = [], []
    for _, x, theirs in cases:
        x = torch.tensor(x, requires_grad=True)
        y = theirs(x.movedim(-1, 1).contiguous()).movedim(1, -1)
        cotangents.append(np.float32(np.random.default_rng(0).normal(size=y.shape)))
        y.backward(torch.tensor(cotangents[-1]))
        expected.append((y.detach().numpy(), x.grad.numpy()))

    def ours(layer, x, cotangent):
        y, backward = jax.vjp(functools.partial(layer, {}), x)
        assert y.shape == cotangent.shape, (layer, x.shape)
        return y, *backward(cotangent)

    layers, inputs, _ = zip(*cases, strict=True)
    results = quickly(lambda *arrays: list(map(ours, layers, *arrays)))(inputs, cotangents)
    for layer, x, got, wanted in zip(layers, inputs, results, expected, strict=True):
        for a, b in zip(got, wanted, strict=True):
            np.testing.assert_allclose(a, b, 1e-5, 3e-5, err_msg=f"{layer} on {x.shape}")


@pytest.mark.parametrize(
    ("mode", "rank", "options"),
    [
        *((mode, rank, {}) for mode in ("nearest", "nearest-exact", "area") for rank in (1, 2)),
        *((mode, rank, {}) for rank, mode in enumerate(("linear", "bilinear", "trilinear"), 1)),
        ("bicubic", 2, {}),
        *(
            (m, 2, {o: True})
            for m in ("bilinear", "bicubic")
            for o in ("align_corners", "antialias")
        ),
    ],
)
def test_resize_is_interpolate(torch, mode, rank, options):
    random, cases = np.random.default_rng([rank, len(mode), len(str(options))]), []
    interpolate = functools.partial(torch.nn.functional.interpolate, mode=mode, **options)
    # Where a scale of 1.1 keeps the size, PyTorch's other kernels and their gradients disagree.
    scales = [0.34, 0.5, 0.6, 1, 1.7, 2, 3] + [1.1] * (
        "linear" in mode and "antialias" not in options
    )
    least = 1 + ("antialias" in options)  # PyTorch's antialias is wrong for a result of one column.
    for _ in range(DRAWS):
        size = tuple(random.integers(least, 14, rank).tolist())
        scale = tuple(random.choice(scales, rank).tolist())
        by_size = pn.Resize(size, mode=mode, **options)
        by_scale = pn.Resize(scale=scale, mode=mode, **options)
        cases += [
            (by_size, maps(random, rank), functools.partial(interpolate, size=size)),
            (
                by_scale,
                maps(random, rank, 3 * least),
                functools.partial(interpolate, scale_factor=scale),
            ),
        ]
    assert_equal_to(torch, cases)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_adaptive_pools_are_pytorchs(torch, rank):
    random, cases = np.random.default_rng(rank), []
    for layer, kind in [(pn.AdaptiveAvgPool, "Avg"), (pn.layers.AdaptiveMaxPool, "Max")] * DRAWS:
        size = tuple(n or (None if rank > 1 else 1) for n in random.integers(0, 7, rank).tolist())
        theirs = getattr(torch.nn, f"Adaptive{kind}Pool{rank}d")(size)
        cases.append((layer(size), maps(random, rank), theirs))
    assert_equal_to(torch, cases)


@pytest.mark.parametrize("path", ["auto", "xla"])
@pytest.mark.parametrize("rank", [1, 2])
def test_pools_with_every_option_are_pytorchs(torch, rank, path):
    random, cases = np.random.default_rng([rank, len(path)]), []
    while len(cases) < 4 * DRAWS:
        window, strides, gaps = (tuple(n) for n in random.integers(1, 5, (3, rank)).tolist())
        padding = tuple(int(random.integers(n // 2 + 1)) for n in window)
        x, both = maps(random, rank), {"padding": padding, "ceil_mode": random.random() < 0.7}
        if len(cases) % 2:
            layer = pn.MaxPool(window, strides=strides, dilation=gaps, **both)
            theirs = getattr(torch.nn, f"MaxPool{rank}d")(window, strides, dilation=gaps, **both)
        else:
            counted = random.random() < 0.5
            layer = pn.AvgPool(window, strides=strides, count_padding=counted, **both)
            kind = getattr(torch.nn, f"AvgPool{rank}d")
            theirs = kind(window, strides, count_include_pad=counted, **both)
        try:
            has_values = theirs(torch.tensor(x).movedim(-1, 1)).isfinite().all()
        except RuntimeError:
            has_values = False
        if has_values:
            cases.append((layer, x, theirs))
        else:
            with pytest.raises(ValueError, match=r"does not fit|nothing but padding"):
                layer({}, x)
    with pn.kernels.implementation(path):
        assert_equal_to(torch, cases)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_norms_over_several_axes_are_pytorchs(torch, axes):
    x, functional = maps(np.random.default_rng(axes), 2, 3), torch.nn.functional
    for kind, theirs in ((pn.LayerNorm, functional.layer_norm), (pn.RMSNorm, functional.rms_norm)):
        layer = kind(axes=axes, epsilon=0.1)
        params = params_for(layer, x)
        weights = [torch.tensor(params[name]) for name in ("scale", "bias") if name in params]
        expected = theirs(torch.tensor(x), x.shape[-axes:], *weights, eps=0.1)
        np.testing.assert_allclose(quickly(layer)(params, x), expected, atol=1e-5)
