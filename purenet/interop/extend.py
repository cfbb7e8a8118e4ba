"""What the other parts of purenet use of `interop`, beyond the manual's names."""

from purenet.interop._torch import METADATA
from purenet.interop._torch_files import (
    ADAPTER,
    NO_PICKLES,
    Tensors,
    adapter_error,
    printable_errors,
    shard_names,
)
