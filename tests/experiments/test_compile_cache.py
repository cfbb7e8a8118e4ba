"""The experiments' store of compiled programs. These tests also pin its use of JAX's internals."""

import os

import jax
import numpy as np
import pytest

from experiments import _compile_cache


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PURENET_CACHE", str(tmp_path))
    return tmp_path / "programs"


def start(warn=pytest.fail):
    """Runs a program that this process has not seen. Returns whether it came from the cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        with _compile_cache.in_use(warn):
            assert jax.jit(lambda x: x * 3 + 14)(np.float32(2)).item() == 20
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


def test_a_program_is_compiled_once_and_again_if_its_file_is_damaged(cache):
    assert [start(), start()] == [False, True]
    [file] = cache.glob("*/*")
    file.write_bytes(file.read_bytes()[:-9])
    assert [start(), start()] == [False, True]
    assert jax.config.values["jax_compilation_cache_dir"] is None


def test_another_number_of_threads_has_programs_of_its_own(cache, monkeypatch):
    start()
    monkeypatch.setenv("PJRT_NPROC", "77")
    assert not start()


def test_a_folder_that_cannot_be_written_costs_one_warning(cache):
    cache.write_text("in the way")
    warnings = []
    assert not start(warnings.append)
    assert ["PURENET_CACHE" in warning for warning in warnings] == [True]


def test_the_programs_that_were_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(_compile_cache, "MOST_BYTES", 2500)
    store = _compile_cache.Store(tmp_path / "machine", pytest.fail)
    for age, key in enumerate("ab"):
        store.put(key, bytes(1000))
        os.utime(store.folder / f"{key}.program", (age, age))
    store.get("a")
    store.put("c", bytes(1000))
    assert [store.get(key) is not None for key in "abc"] == [True, False, True]
