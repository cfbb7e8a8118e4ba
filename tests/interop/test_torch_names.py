"""The map of names in both directions. The oracles are NumPy and, in the slow tests, PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import purenet as pn
from tests.interop.test_torch import NAMES, VECTORS, Decoder, Reader, example, resnet
from tests.layers.programs import quickly

STEPS = jax.ShapeDtypeStruct((1, 3, 4), "float32")
PAIR = pn.Sequential([pn.Dense(2, name="body"), pn.Dense(3, name="head")])


def tensors_of(**shapes):
    random = np.random.default_rng(0)
    return {
        name.replace("__", "."): random.normal(size=shape).astype("f")
        for name, shape in shapes.items()
    }


def assert_equal(ours, expected):
    jax.tree.map(np.testing.assert_array_equal, ours, expected)


@pytest.mark.parametrize(
    ("name", "model", "options"),
    [
        ("resnet", resnet(), {"names": NAMES}),
        pytest.param("decoder", Decoder(), {"channels": {"": "first"}}, marks=pytest.mark.slow),
        pytest.param("reader", Reader(), {"names": {"second": "lstm.l1"}}, marks=pytest.mark.slow),
    ],
)
def test_saving_gives_back_the_tensors_that_pytorch_wrote(name, model, options, tmp_path):
    path, x, _ = example(name)
    weights = pn.load_torch(path, model, x, ignore="example", **options)
    pn.save_torch(tmp_path / "net.safetensors", model, *weights, x, **options)
    ours, theirs = load_file(tmp_path / "net.safetensors"), load_file(path)
    assert set(ours) == {name for name in theirs if not name.startswith("example")}
    for name, tensor in ours.items():
        assert (tensor.shape, tensor.dtype) == (theirs[name].shape, theirs[name].dtype)
        if "bias_ih" in name:  # Only the sum of a gate's two biases counts.
            other = name.replace("_ih", "_hh")
            np.testing.assert_allclose(tensor + ours[other], theirs[name] + theirs[other], 1e-6)
        elif "bias_hh" not in name and "num_batches" not in name:
            assert_equal(tensor, theirs[name])
    assert_equal(pn.load_torch(ours, model, x, **options), weights)


def test_patterns_fused_projections_and_in_out_matrices_serve_both_directions():
    layers = [pn.MultiHeadAttention(2, name="attention"), pn.Dense(4, use_bias=False, name="up")]
    model = pn.Sequential([pn.Sequential(layers, name=f"block_{n}") for n in (0, 1)])
    names = {
        "block_*": "h.* (in, out)",
        "*/attention": "*.attn",
        ("*/value", "*/query", "*/key"): "*.fused",
        "block_*/attention/out": "h.*.proj",
        "block_1/up": "last",
    }
    shapes = {"attn__fused__weight": (4, 12), "attn__fused__bias": 12}
    shapes |= {"proj__weight": (4, 4), "proj__bias": 4}
    shapes = {f"h__{n}__{name}": shape for n in (0, 1) for name, shape in shapes.items()}
    tensors = tensors_of(**shapes, h__0__up__weight=(4, 4), last__weight=(4, 4))
    params, state = pn.load_torch(tensors, model, STEPS, names)
    attention = params["block_1"]["attention"]
    assert_equal(
        attention["query"]["kernel"].reshape(4, 4), tensors["h.1.attn.fused.weight"][:, 4:8]
    )
    assert_equal(attention["key"]["bias"].ravel(), tensors["h.1.attn.fused.bias"][8:])
    assert_equal(attention["out"]["kernel"].reshape(4, 4), tensors["h.1.proj.weight"])
    assert_equal(params["block_1"]["up"]["kernel"], tensors["last.weight"])
    assert_equal(pn.save_torch(None, model, params, state, STEPS, names), tensors)


def test_grouped_queries_take_parts_of_unequal_sizes_from_a_fused_linear():
    model = pn.Remat(pn.MultiHeadAttention(2, num_kv_heads=1, use_bias=False))
    names = {("query", "key", "value"): "qkv", "out": "o"}
    tensors = tensors_of(qkv__weight=(8, 4), o__weight=(4, 4))
    params, state = pn.load_torch(tensors, model, STEPS, names)
    assert_equal(params["value"]["kernel"][:, 0], tensors["qkv.weight"][6:].T)
    assert_equal(pn.save_torch(None, model, params, state, STEPS, names), tensors)


@pytest.mark.parametrize("names", [{"r": "h"}, {"r/*/*/dense_0": "h.#.#.dense_0"}])
def test_the_copies_of_a_repeat_are_numbered_modules_and_follow_the_order_of_features(names):
    block = pn.Remat(pn.Sequential([pn.Dense(8, use_bias=False), jnp.tanh]))
    repeats = pn.Repeat(pn.Repeat(block, 2), 3, name="r")
    model = pn.Sequential([pn.MaxPool((1, 1)), pn.Flatten(), repeats, pn.Dense(1, name="fc")])
    shapes = {f"h__{a}__{b}__dense_0__weight": (8, 8) for a in range(3) for b in range(2)}
    tensors = tensors_of(**shapes, fc__weight=(1, 8), fc__bias=1)
    x = np.linspace(-0.1, 0.2, 8, dtype="f").reshape(1, 2, 2, 2)
    expected = np.moveaxis(x, -1, 1).ravel().astype(float)
    for name in list(tensors)[:6]:
        tensors[name] /= 2
        expected = np.tanh(tensors[name] @ expected)
    params, state = pn.load_torch(tensors, model, x, names)
    with jax.default_matmul_precision("highest"):
        y = quickly(model)(params, x)
    np.testing.assert_allclose(y[0], tensors["fc.weight"] @ expected + tensors["fc.bias"], 1e-4)
    assert_equal(pn.save_torch(None, model, params, state, x, names), tensors)


@pytest.mark.slow
def test_fresh_layers_get_what_init_draws_whatever_the_file_holds_for_them():
    body = tensors_of(body__weight=(2, 2), body__bias=2)
    drawn = PAIR.init(jax.random.key(5), VECTORS)[0]["head"]
    for head in ({}, tensors_of(head__weight=(9, 2), head__bias=9)):
        params, _ = pn.load_torch(body | head, PAIR, VECTORS, fresh="he*", seed=5, dtype="bfloat16")
        assert_equal(params["head"], drawn)
        assert_equal(params["body"]["kernel"], body["body.weight"].T.astype(jnp.bfloat16))
        assert [params[name]["bias"].dtype for name in ("body", "head")] == ["bfloat16", "float32"]


def test_loaded_weights_share_no_memory_with_the_callers_dict():
    tensors = {"weight": np.ones((256, 2), "f"), "bias": np.ones(256, "f")}
    params, _ = pn.load_torch(tensors, pn.Dense(256), VECTORS)
    tensors["bias"][:] = 0
    assert params["bias"].sum() == 256


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fresh": "haed"}, ValueError, "fresh names 'haed', but .*nearest: head"),
        ({"dtype": "int8"}, TypeError, "dtype must be a float type"),
        ({"dtype": "float16"}, ValueError, "head/bias has values that are too large for float16"),
        ({"names": {"block_*": "h.*"}}, ValueError, r"'block_\*', which is no path"),
        ({"names": {"head": "h.*"}}, ValueError, "more stars than the path fills"),
        ({"names": {"*/bias": len}}, TypeError, "for one leaf a function"),
        ({"names": {("body", "head/bias"): "a"}}, ValueError, "must be dense layers"),
        ({"names": {"head": "head (in, out)"}}, ValueError, r'needs \(2, 3\); .*" \(in, out\)"'),
    ],
)
def test_a_mistaken_option_is_refused(options, error, message):
    tensors = tensors_of(body__weight=(2, 2), body__bias=2, head__weight=(3, 2))
    with pytest.raises(error, match=message):
        pn.load_torch(tensors | {"head.bias": np.full(3, 1e5)}, PAIR, VECTORS, **options)


def test_a_checkpoint_around_the_state_dict_is_refused():
    with pytest.raises(TypeError, match=r"state_dict\(\) does; 'model' is a dict"):
        pn.load_torch({"model": {}}, PAIR, VECTORS)


def test_layers_that_share_a_tensor_are_saved_only_while_they_are_equal():
    model = pn.Sequential([pn.Embed(3, 2, name="in"), pn.Dense(3, use_bias=False, name="head")])
    x, names, tensors = np.zeros(1, int), {"head": "in"}, tensors_of(in__weight=(3, 2))
    params, _ = pn.load_torch(tensors, model, x, names)
    assert_equal(pn.save_torch(None, model, params, {}, x, names), tensors)
    params["head"]["kernel"] = np.zeros((2, 3), "f")
    with pytest.raises(ValueError, match=r"differ, but names has both as 'in\.weight'"):
        pn.save_torch(None, model, params, {}, x, names)


def test_one_error_lists_what_cannot_be_saved_and_the_earlier_file_stays(tmp_path):
    (path := tmp_path / "net.safetensors").write_text("earlier")
    model = pn.Sequential([pn.Dense(2, name="a"), pn.RMSNorm(name="b")])
    params = {"a": {"kernel": np.ones((2, 3)), "bias": np.ones(2), "extra": np.ones(2)}}
    with pytest.raises(ValueError, match="cannot be saved") as raised:
        pn.save_torch(path, model, params, {}, VECTORS, {"a/bias": len})
    for problem in ["no inverse", "shape (2, 3)", "has 'a/extra'", "no 'b/scale'", "epsilon"]:
        assert problem in str(raised.value)
    assert path.read_text() == "earlier"


@pytest.mark.slow
def test_pytorch_takes_saved_weights_strictly_and_its_state_dict_loads_as_it_is():
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)) for _ in range(2)]
    net = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.Sequential(*blocks),
        nn.LayerNorm((4, 5, 6)),
        nn.Upsample(scale_factor=2),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.Flatten(),
        nn.Linear(24, 5),
    ).eval()
    block = pn.Sequential([pn.Conv(4, (3, 3), name="0"), pn.BatchNorm(name="1")])
    model = pn.Sequential(
        [
            pn.Conv(4, (1, 1), name="0"),
            pn.Repeat(pn.Remat(block), 2, name="1"),
            pn.LayerNorm(axes=3, epsilon=1e-5, name="2"),
            pn.Resize(scale=2),
            pn.AdaptiveAvgPool((3, 2)),
            pn.Flatten(),
            pn.Dense(5, name="6"),
        ]
    )
    random = np.random.default_rng(0)
    x = random.normal(size=(2, 5, 6, 3)).astype("f")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params, state = jax.tree.map(lambda a: random.normal(size=a.shape).astype("f"), shapes)
    state = jax.tree.map(np.abs, state)
    tensors = pn.save_torch(None, model, params, state, x)
    assert set(tensors) == set(net.state_dict())
    net.load_state_dict({name: torch.from_numpy(a) for name, a in tensors.items()}, strict=True)
    expected = net(torch.from_numpy(x).permute(0, 3, 1, 2)).detach()
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(quickly(model)(params, x, state=state), expected, 1e-4, 1e-4)
    assert_equal(pn.load_torch(net.state_dict(), model, x), (params, state))
    rounded, _ = pn.load_torch(net.bfloat16().state_dict(), model, x, dtype="bfloat16")
    assert_equal(rounded, jax.tree.map(lambda a: a.astype(jnp.bfloat16), params))
