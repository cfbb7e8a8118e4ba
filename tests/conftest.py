import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share a GPU.
os.environ.pop("PURENET_KERNELS", None)

# Compiling is most of the tests' time, so workers, subprocesses and later runs share its results.
PROGRAMS = Path(__file__).parents[1] / ".pytest_cache" / "programs"
jax.config.update(
    "jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(PROGRAMS))
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
gc.set_threshold(50_000)  # Tracing makes many objects, and JAX's caches make each collection long.


@pytest.fixture(scope="session", autouse=True)
def _cache_of_our_own():
    """Keeps the user's tuned tables out of the tests, and the tests' files out of their cache."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PURENET_CACHE", folder)
        yield
