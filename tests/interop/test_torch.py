"""The oracle is PyTorch's own output, which make_torch_files.py stored beside the weights."""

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
        x = scope.run("rms", pn.RMSNorm(), x)
        return scope.run("fc", pn.Dense(2), x.reshape(len(x), -1))


def example(name):
    """The file, and PyTorch's input and output with the channels last."""
    path = FILES / f"{name}.safetensors"
    arrays = [a for key, a in sorted(load_file(path).items()) if key.startswith("example")]
    *inputs, y = (np.moveaxis(a, 1, -1) if a.ndim == 4 else a for a in arrays)
    return path, inputs[0] if len(inputs) == 1 else tuple(inputs), y


@pytest.mark.parametrize(
    ("name", "model", "names"),
    [
        ("resnet", resnet(), NAMES),
        ("decoder", Decoder(), None),
        ("reader", Reader(), {"second": "lstm.l1", "cross/out": "cross.out_proj"}),
    ],
)
def test_a_model_saved_by_pytorch_gives_pytorchs_output(name, model, names):
    path, x, expected = example(name)
    params, state = pn.load_torch(path, model, x, names, ignore="example")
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
        pn.load_torch(path, model, VECTORS, {"dense0": "fc"})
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
