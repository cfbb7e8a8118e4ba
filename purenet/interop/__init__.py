"""Carrying models to and from other tools: Flax, PyTorch's weights, StableHLO."""

from purenet.interop._export import export, load_exported
from purenet.interop._flax import from_flax, to_linen, to_nnx
from purenet.interop._torch import METADATA, load_torch, save_torch
from purenet.interop._torch_files import (
    ADAPTER,
    NO_PICKLES,
    ProblemsError,
    Tensors,
    adapter_error,
    printable_errors,
    shard_names,
)
