"""The oracle is PyTorch's own output, which make_torch_files.py stored beside the weights."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import purenet as pn

FILES = Path(__file__).parent / "files"
VECTORS = jax.ShapeDtypeStruct((1, 2), "float32")
NAMES = {
    "conv_0": "stem",
    "batch_norm_0": "bn",
    "residual_0/body": "block",
    "residual_0/shortcut/conv_0": "block.downsample.0",
    "residual_0/shortcut/batch_norm_0": "block.downsample.1",
    "batch_norm_1": "flat_bn",
}


def resnet(padding=1, classes=5):
    body = [
        pn.Conv(6, (3, 3), strides=2, padding=1, use_bias=False, name="conv1"),
        pn.BatchNorm(name="bn1"),
        jax.nn.relu,
        pn.Conv(6, (3, 3), groups=2, name="conv2"),
        pn.BatchNorm(name="bn2"),
    ]
    shortcut = [pn.Conv(6, (1, 1), strides=2, use_bias=False), pn.BatchNorm()]
    block = pn.Residual(
        pn.Sequential(body, name="body"), shortcut=pn.Sequential(shortcut, name="shortcut")
    )
    stem = [pn.Conv(4, (3, 3), strides=2, padding=padding), pn.BatchNorm(), jax.nn.relu]
    pool = pn.MaxPool((3, 3), strides=2, padding=padding)
    head = [pn.Flatten(), pn.Dropout(0.5), pn.BatchNorm(), pn.Dense(classes, name="fc")]
    return pn.Sequential([*stem, pool, block, jax.nn.relu, *head])


class Decoder(pn.Layer):
    padding: str | tuple = ((1, 2), (1, 2))

    def forward(self, scope, x):
        image, vector = x
        x = jnp.concatenate([vector, image.reshape(len(image), -1)], 1)
        x = jnp.tanh(scope.run("fc", pn.Dense(24), x)).reshape(-1, 2, 3, 4)
        x = scope.run("norm", pn.GroupNorm(2, epsilon=1e-5), x)
        up = pn.ConvTranspose(6, (3, 3), strides=2, padding=self.padding, groups=2)
        return scope.run("out", pn.ConvTranspose(2, (4, 4), strides=2), scope.run("up", up, x))


class Reader(pn.Layer):
    def forward(self, scope, tokens):
        x = embedded = scope.run("embed", pn.Embed(7, 3), tokens)
        for name in ("lstm", "second"):
            x = scope.run(name, pn.LSTM(2, bidirectional=True), x)
        x = scope.run("norm", pn.LayerNorm(epsilon=1e-5), scope.run("gru", pn.GRU(4), x))
        x += scope.run("attention", pn.MultiHeadAttention(2), x)
        x += scope.run("cross", pn.MultiHeadAttention(2), {"x": x, "context": embedded})
        x = scope.run("rms", pn.RMSNorm(epsilon=1e-6), x)
        return scope.run("fc", pn.Dense(2), x.reshape(len(x), -1))


def example(name):
    """The file, and PyTorch's input and output with the channels last."""
    path = FILES / f"{name}.safetensors"
    arrays = [a for key, a in sorted(load_file(path).items()) if key.startswith("example")]
    *inputs, y = (np.moveaxis(a, 1, -1) if a.ndim == 4 else a for a in arrays)
    return path, inputs[0] if len(inputs) == 1 else tuple(inputs), y


@pytest.mark.parametrize(
    ("name", "model", "options"),
    [
        ("resnet", resnet(), {"names": NAMES}),
        ("decoder", Decoder(), {"channels": {"": "first"}}),
        pytest.param(
            "reader",
            Reader(),
            {"names": {"second": "lstm.l1", "cross/out": "cross.out_proj"}},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_model_saved_by_pytorch_gives_pytorchs_output(name, model, options):
    path, x, expected = example(name)
    params, state = pn.load_torch(path, model, x, ignore="example", **options)
    with jax.default_matmul_precision("highest"):
        y = jax.jit(model)(params, x, state=state)
    assert np.abs(y - expected).max() < 1e-4 < expected.std() / 1000


def test_one_error_lists_padding_and_what_is_missing_misshapen_and_unused():
    path, x, _ = example("resnet")
    with pytest.raises(ValueError, match="does not fit the model") as raised:
        pn.load_torch(path, resnet("SAME", 9), x, NAMES | {"conv_0": "stem0"})
    for problem in [
        'conv_0 pads ((0, 1), (0, 1)) with "SAME" at this stride, where PyTorch pads ((1, 1), (1',
        "max_pool_0 pads ((0, 1), (0, 1))",
        "'stem0.weight' is missing, for conv_0/kernel (nearest: stem.weight",
        "'fc.weight' has shape (5, 36), but fc/kernel needs (9, 36)",
        "'stem.bias' is unused",
        "'example.y' is unused",
    ]:
        assert problem in str(raised.value)


def test_a_transposed_convolution_is_told_the_padding_that_matches():
    path, x, _ = example("decoder")
    with pytest.raises(ValueError, match=r"up pads .* write padding=\(\(1, 2\), \(1, 2\)\)"):
        pn.load_torch(path, Decoder("SAME"), x, ignore="example.*")


def test_a_leaf_can_be_named_or_computed_and_16_bit_weights_become_float32(tmp_path):
    tensors = {"a": np.array([[1, 2], [3, 4]], jnp.bfloat16), "b": np.array([5, 6], "float16")}
    save_file(tensors, path := tmp_path / "weights.safetensors")
    names = {"kernel": "a", "bias": lambda tensors: -tensors["b"]}
    params, state = pn.load_torch(path, pn.Dense(2), VECTORS, names)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get((params, state))) == (
        {"kernel": [[1, 2], [3, 4]], "bias": [-5, -6]},
        {},
    )
    assert params["kernel"].dtype == params["bias"].dtype == "float32"


def test_a_mistyped_path_and_a_pickle_are_refused(tmp_path):
    path, model = tmp_path / "net.pt", pn.Sequential([pn.Dense(2)])
    path.write_bytes(b"PK\x03\x04" + bytes(60))
    with pytest.raises(ValueError, match=r"'dense0', which is no path .*nearest: dense_0"):
        pn.load_torch({}, model, VECTORS, {"dense0": "fc"})
    with pytest.raises(ValueError, match=r"net\.pt is not a whole safetensors file.*save_file"):
        pn.load_torch(path, model, VECTORS)


@pytest.mark.parametrize(
    ("last", "order"),
    [([], [0, 1, 2, 3]), ([pn.MaxPool((1,))], [0, 2, 1, 3])],
    ids=["steps", "maps"],
)
def test_patches_that_attention_reads_are_flattened_as_a_sequence(last, order, tmp_path):
    """PyTorch holds them as (batch, steps, features), until a pool needs the channels first."""
    patches = [pn.AvgPool((2, 2)), pn.Reshape((-1, 2))]
    attention = pn.Residual(pn.MultiHeadAttention(1, use_bias=False, name="a"), name="r")
    head = pn.Dense(1, use_bias=False, name="fc")
    model = pn.Sequential([*patches, attention, *last, pn.Flatten(), head])
    tensors = {"r.a.in_proj_weight": np.eye(6, 2), "r.a.out_proj.weight": np.eye(2)}
    save_file(tensors | {"fc.weight": np.arange(4.0)[None]}, path := tmp_path / "net.safetensors")
    params, _ = pn.load_torch(path, model, jax.ShapeDtypeStruct((1, 2, 4, 2), "float32"))
    assert np.ravel(params["fc"]["kernel"]).tolist() == order


def single(layer, shape, tmp_path, **tensors):
    """The output of one loaded layer, as a function of its input."""
    save_file(tensors, path := tmp_path / "net.safetensors")
    params, state = pn.load_torch(path, layer, jax.ShapeDtypeStruct(shape, "float32"))
    return functools.partial(jax.jit(layer), params, state=state)


@pytest.mark.parametrize("size", [4, 5, 6])
@pytest.mark.parametrize("window", [(2, 2), (3, 3), (4, 4), (1, 3)])
def test_same_padding_with_a_stride_is_refused_whatever_the_examples_size(size, window, tmp_path):
    weights = {"weight": np.ones((1, 1, *window), "f"), "bias": np.zeros(1, "f")}
    with pytest.raises(ValueError, match=r'"SAME" at this stride.*write padding='):
        single(pn.Conv(1, window, strides=2), (1, size, size, 1), tmp_path, **weights)
    with pytest.raises(ValueError, match='"SAME" at this stride'):
        single(pn.MaxPool(window, strides=2, padding="SAME"), (1, size, size, 1), tmp_path)


def test_a_stated_padding_gives_pytorchs_values_at_another_size(tmp_path):
    layer = pn.Conv(1, (3, 3), strides=2, padding=1, use_bias=False)
    conv = single(layer, (1, 5, 5, 1), tmp_path, weight=np.ones((1, 1, 3, 3), "f"))
    assert conv(np.arange(16.0).reshape(1, 4, 4, 1)).squeeze().tolist() == [[10, 24], [51, 90]]


@pytest.mark.parametrize(
    ("layer", "way_on"),
    [
        (pn.LayerNorm(use_scale=False, use_bias=False), "write epsilon=1e-5"),
        (pn.GroupNorm(1, use_scale=False, use_bias=False), "write epsilon=1e-5"),
        (pn.RMSNorm(use_scale=False), "write epsilon=1.1920929e-7"),
        (pn.AvgPool((3,), strides=1, padding=1), "write count_padding=True"),
    ],
)
def test_a_default_that_is_not_pytorchs_is_refused(layer, way_on, tmp_path):
    with pytest.raises(ValueError, match=way_on):
        single(layer, (1, 3, 2), tmp_path)


class Activation(pn.Layer):
    def forward(self, scope, x):
        return jax.nn.gelu(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "layer",
    [
        jax.nn.gelu,
        lambda x: jax.nn.gelu(2 * x),
        functools.partial(jax.nn.gelu),
        jax.jit(jax.vmap(jax.nn.gelu)),
        Activation(),
    ],
)
def test_the_tanh_form_of_gelu_is_refused_wherever_it_runs_until_it_is_stated(
    layer, dtype, tmp_path
):
    save_file({}, path := tmp_path / "net.safetensors")
    model = pn.Sequential([functools.partial(jax.nn.gelu, approximate=True), layer])
    x = jax.ShapeDtypeStruct((1, 2), dtype)
    with pytest.raises(
        ValueError, match=r"model:\n.* approximates gelu .*False.*tanh_gelu=True.*$"
    ):
        pn.load_torch(path, model, x)
    assert pn.load_torch(path, model, x, tanh_gelu=True) == ({}, {})


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (functools.partial(jax.nn.gelu, approximate=True), 0.841192),
        (lambda x: jax.nn.gelu(x, approximate=False), 0.841345),
        (lambda x: jnp.tanh(x * 500**-0.5), 0.044692),
    ],
)
def test_a_stated_gelu_and_another_use_of_tanh_need_no_option(layer, expected, tmp_path):
    y = single(pn.Sequential([layer]), (1, 1), tmp_path)(np.ones((1, 1), "f"))
    np.testing.assert_allclose(y, [[expected]], atol=1e-5)


@pytest.mark.parametrize(("epsilon", "expected"), [(1e-5, 0.5345), (1e-6, 0.8944)])
def test_a_stated_epsilon_is_taken_even_if_it_equals_the_default(epsilon, expected, tmp_path):
    layer = pn.LayerNorm(epsilon=epsilon, use_bias=False)
    norm = single(layer, (1, 2), tmp_path, weight=np.ones(2, "f"))
    np.testing.assert_allclose(norm(np.float32([[2e-3, -2e-3]])), [[expected, -expected]], 1e-4)


@pytest.mark.parametrize(("counted", "expected"), [(True, [3, 6, 5]), (False, [4.5, 6, 7.5])])
def test_an_average_pool_counts_its_padding_as_stated(counted, expected, tmp_path):
    layer = pn.AvgPool((3,), strides=1, padding=1, count_padding=counted)
    pool = single(layer, (1, 3, 1), tmp_path)
    np.testing.assert_allclose(pool(np.float32([[[3], [6], [9]]])).ravel(), expected, 1e-6)


PAIR = pn.Sequential([pn.Dense(2, use_bias=False, name=name) for name in "ab"])
A, B = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])


def kernels_in(path, **options):
    params, _ = pn.load_torch(path, PAIR, VECTORS, **options)
    return [params[name]["kernel"].T.tolist() for name in "ab"]


def sharded(folder, second="two.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file({"a.weight": A}, folder / "one.safetensors")
    save_file({"b.weight": B}, folder / second)
    index = folder / "model.safetensors.index.json"
    shards = {"a.weight": "one.safetensors", "b.weight": str(second)}
    index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return index


def test_a_tied_tensor_loads_under_each_of_its_names_and_needs_only_one(tmp_path):
    ties = {"b.weight": "c.weight", "a.weight": "c.weight", "d.weight": "c.weight", "format": "pt"}
    save_file({"c.weight": A}, tmp_path / "model.safetensors", ties)
    assert kernels_in(tmp_path) == [A.tolist(), A.tolist()]


def test_shards_load_from_their_index_and_their_folder_also_through_links(tmp_path):
    index = sharded(folder := tmp_path / "snapshot")
    (folder / "two.safetensors").rename(tmp_path / "blob")
    (folder / "two.safetensors").symlink_to("../blob")
    (folder / "._one.safetensors").write_bytes(b"left by macOS")
    assert kernels_in(index) == kernels_in(folder) == [A.tolist(), B.tolist()]
    index.unlink()
    assert kernels_in(folder) == [A.tolist(), B.tolist()]


def test_a_shard_outside_the_folder_of_its_index_is_refused(tmp_path):
    for name in ("../two.safetensors", tmp_path / "two.safetensors"):
        with pytest.raises(ValueError, match="outside its folder"):
            kernels_in(sharded(tmp_path / "model", name))


def test_a_folder_with_two_sets_of_weights_or_none_and_a_broken_index_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no \.safetensors file"):
        kernels_in(tmp_path)
    index = sharded(tmp_path)
    save_file({"a.weight": B, "b.weight": A}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"holds both .*json and model\.safetensors"):
        kernels_in(tmp_path)
    (tmp_path / "two.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"'two\.safetensors', which is missing"):
        kernels_in(index)
    index.write_text("[]")
    with pytest.raises(ValueError, match="is no index of shards"):
        kernels_in(index)
    index.unlink()
    with pytest.raises(ValueError, match=r"both hold 'a\.weight'"):
        kernels_in(tmp_path)


def test_8_bit_floats_give_their_values_and_a_type_that_is_not_read_is_named(tmp_path):
    def write(**types):
        header = {
            f"{name}.weight": {"dtype": dtype, "shape": [2, 2], "data_offsets": [4 * n, 4 * n + 4]}
            for n, (name, dtype) in enumerate(types.items())
        }
        text, data = json.dumps(header).encode(), bytes([0x38, 0x40, 0x3C, 0xC4]) * len(types)
        path.write_bytes(len(text).to_bytes(8, "little") + text + data)

    path, expected = tmp_path / "net.safetensors", [[[1, 2], [1.5, -3]], [[0.5, 2], [1, -4]]]
    write(a="F8_E4M3", b="F8_E5M2")
    assert kernels_in(path) == [a.astype("f").tolist() for a in pn.load(path).values()] == expected
    write(a="F8_E4M3", b="F8_E5M2", c="F8_E8M0")
    assert kernels_in(path, ignore="c") == expected
    for read in (pn.load, functools.partial(kernels_in, names={"a": "c"}, ignore="a")):
        with pytest.raises(ValueError, match=r"holds 'c\.weight' as F8_E8M0, a type that"):
            read(path)
