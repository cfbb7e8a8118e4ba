import functools
import importlib.util

import jax
import numpy as np
import pytest
from jax._src import callback as callbacks

from purenet.kernels.dot_attention import ops as attention

# A machine with a GPU can do without llvmlite.
collect_ignore = [] if importlib.util.find_spec("llvmlite") else ["test_native.py"]


@pytest.fixture
def small_blocks(monkeypatch):
    """Attention goes in blocks of 4 steps, if it has more queries and more keys than that."""
    for name in ("CPU_LONGEST_WHOLE", "CPU_BLOCK", "GPU_LONGEST_WHOLE", "GPU_BLOCK"):
        monkeypatch.setattr(attention, name, 4)


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def _quicker_interpreter(request, monkeypatch):
    """The interpreter makes a callback for each load and store. JAX would spend half of its time
    putting their arguments on a device, only for them to be read back. Quick tests keep to that.
    """
    if request.node.get_closest_marker("slow"):
        monkeypatch.setattr(callbacks, "io_callback_impl", _call_with_copies)


def _call_with_copies(*arrays, callback, **_):
    copies = (np.array(a) if a.ndim else _scalar(a.dtype, a.tobytes()) for a in arrays)
    return jax.tree.map(np.asarray, callback(*copies))


@functools.cache
def _scalar(dtype, content):
    """The interpreter takes a block's coordinates only as JAX arrays."""
    with jax.enable_x64(True):
        return jax.device_put(np.frombuffer(content, dtype)[0], jax.devices("cpu")[0])
