import errno
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import purenet as pn

STORED = Path(__file__).with_name("tree-v1.safetensors")
TREE = {
    "block": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3), "empty": {}},
    "half": np.array([1.5, -0.0, np.nan, 3e38], jnp.bfloat16),
    "list": [np.arange(12).reshape(3, 4).T[::-1], None, (np.zeros((0, 2), bool),)],
    "numbers": {1: 0.1, 2: True, 3: 2**40},
    "wide": np.float64(0.1),
}


def assert_same_bits(tree, expected):
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (tree, expected)), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.fixture
def path(tmp_path):
    pn.save(tmp_path / "new" / "tree.safetensors", TREE)
    return tmp_path / "new" / "tree.safetensors"


@pytest.mark.parametrize("like", [None, TREE])
def test_a_tree_comes_back_bit_for_bit(path, like):
    assert_same_bits(pn.load(path, like=like), TREE)


def test_a_file_of_version_1_opens():
    tree = pn.load(STORED)
    assert tree.pop("key") == jax.random.key(7)
    assert_same_bits(tree, TREE)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_keep_their_kind(path, impl):
    key = jax.random.key(3, impl=impl)
    pn.save(path, key)
    assert pn.load(path).dtype == key.dtype
    assert pn.load(path, like=key) == key


def test_like_restores_a_train_state_and_without_it_fields_are_keys(path):
    def start(seed):
        return pn.init_train_state(pn.Dense(2), optax.adam(0.1), np.ones((1, 3)), seed=seed)

    pn.save(path, train_state := start(1))
    loaded = pn.load(path, like=jax.eval_shape(lambda: start(0)))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, loaded, train_state))
    assert isinstance(loaded.params["kernel"], jax.Array)
    assert pn.load(path)["opt_state"][0]["mu"]["kernel"].shape == (3, 2)


def test_like_gives_its_sharding(path):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    like = jax.device_put(np.zeros(4, np.float32), jax.NamedSharding(mesh, jax.P("x")))
    pn.save(path, np.float32([1, 2, 3, 4]))
    assert pn.load(path, like=like).sharding == like.sharding


def test_other_programs_read_our_files_and_we_read_theirs(path):
    pn.save(path, {"block": TREE["block"]})
    assert_same_bits(safetensors.numpy.load_file(path), {"block/kernel": TREE["block"]["kernel"]})
    safetensors.numpy.save_file({"fc.weight": np.ones(2)}, path)
    assert_same_bits(pn.load(path), {"fc.weight": np.ones(2)})


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (
            {"kernel": np.ones((2, 4), "f")},
            r"'block/kernel' as float32 of shape \(2, 3\).*\(2, 4\)",
        ),
        ({"kernel": np.ones((2, 3), "e")}, r"'block/kernel' as float32.*`like` has float16"),
        ({"kernal": np.ones((2, 3), "f")}, r"no leaf 'block/kernal' \(nearest: block/kernel\)"),
        ({}, "leaves that `like` lacks: block/kernel"),
    ],
)
def test_a_mismatch_is_refused_by_name(path, block, message):
    with pytest.raises(ValueError, match=message):
        pn.load(path, like=TREE | {"block": block})


def test_a_cut_file_is_refused_wherever_it_ends(path):
    content = path.read_bytes()
    for size in [*range(0, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"tree\.safetensors is cut short"):
            pn.load(path)


def test_a_flipped_bit_in_an_array_is_refused(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="does not match its checksum"):
        pn.load(path)


def test_control_characters_of_a_path_or_a_leaf_are_spelled_out(tmp_path):
    path, spelled = tmp_path / "a\x1b[2J", r"a\\x1b\[2J"
    pn.save(path, {"b\x1b": 1})
    for like in ({}, {"b": 1}, {"b\x1b": 1.0}):
        with pytest.raises(ValueError, match=rf"{spelled} .*b\\x1b") as caught:
            pn.load(path, like=like)
        assert str(caught.value).isprintable()
    path.write_bytes(b"")
    with pytest.raises(ValueError, match=f"{spelled} is cut short"):
        pn.load(path)


def test_a_newer_version_is_refused(path):
    safetensors.numpy.save_file({}, path, metadata={"purenet": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match=r"format version 2.*upgrade purenet"):
        pn.load(path)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": {"b": "text"}}, "cannot save 'a/b', which is a str"),
        ({"a": np.array([None])}, "cannot save 'a', which is object"),
        ({"a/b": 1, "a": {"b": 2}}, "'a/b' is taken twice"),
    ],
)
def test_what_cannot_be_saved_is_refused(path, tree, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pn.save(path, tree)


def test_a_save_that_fails_halfway_leaves_the_good_file_alone(path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*tree\.safetensors"):
        pn.save(path, {"other": 1})
    assert_same_bits(pn.load(path), TREE)
    assert list(path.parent.iterdir()) == [path]


def test_numpy_integers_as_keys_come_back_as_integers(tmp_path):
    pn.save(tmp_path / "counts", dict.fromkeys(np.unique([3, 1, 3]), 7))
    assert pn.load(tmp_path / "counts") == {1: 7, 3: 7}


def test_a_pipe_gets_the_bytes_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        pn.save(pipe, {"a": 1})
        (tmp_path / "copy").write_bytes(reader.read())
    assert (pipe.is_fifo(), pn.load(tmp_path / "copy")) == (True, {"a": 1})
