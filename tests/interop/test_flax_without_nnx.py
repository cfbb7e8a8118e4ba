"""Some releases of Flax cannot import `flax.nnx` with some of jax."""

import sys

import flax
import jax
import numpy as np
import pytest
from flax import linen as nn

import purenet as pn


@pytest.fixture(autouse=True)
def _nnx_does_not_import(monkeypatch):
    monkeypatch.delattr(flax, "nnx", raising=False)
    for name in ("flax.nnx", "purenet.interop._nnx"):
        monkeypatch.setitem(sys.modules, name, None)


def test_a_linen_module_is_still_a_layer():
    params = {"kernel": np.float32([[2], [3]]), "bias": np.float32([1])}
    assert jax.jit(pn.from_flax(nn.Dense(1)))(params, np.ones((1, 2), "f")).tolist() == [[6]]


def test_what_needs_nnx_names_both_versions():
    versions = f"Flax {flax.__version__} cannot import with jax {jax.__version__}"
    with pytest.raises(ImportError, match=versions):
        pn.to_nnx(pn.Dense(1), {})
    with pytest.raises(ImportError, match=versions):
        pn.from_flax(lambda rngs: None)
