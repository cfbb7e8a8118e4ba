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


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o702])
@pytest.mark.parametrize("up", [0, 1, 2], ids=["the machine's", "programs", "the cache"])
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(cache, up, mode):
    start()
    [file] = cache.glob("*/*")
    file.parents[up].chmod(mode)
    warnings = []
    assert not start(warnings.append)
    file.unlink()
    assert not start(warnings.append)
    assert not file.exists()
    assert [f"{file.parents[up]} can be written by other" in text for text in warnings] == [
        True
    ] * 2


def test_a_sticky_folder_may_hold_the_programs_folder_but_may_not_be_it(cache):
    cache.parent.chmod(0o1777)
    assert [start(), start()] == [False, True]
    cache.chmod(0o1777)
    assert not start(lambda _: None)


def test_another_users_folder_is_not_used(cache, monkeypatch):
    start()
    if os.geteuid() == 0:
        os.chown(cache, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    warnings = []
    assert not start(warnings.append)
    assert ["belongs to another user" in warning for warning in warnings] == [True]


def test_a_link_is_judged_by_where_it_leads(cache, tmp_path):
    (tmp_path / "team" / "mine").mkdir(mode=0o700, parents=True)
    (tmp_path / "team").chmod(0o700)
    cache.symlink_to(tmp_path / "team" / "mine")
    assert [start(), start()] == [False, True]
    (tmp_path / "team").chmod(0o777)
    assert not start(lambda _: None)


def test_a_program_that_others_can_write_to_is_compiled_again_under_any_umask(cache, request):
    usual = os.umask(0)
    request.addfinalizer(lambda: os.umask(usual))
    start()
    [file] = cache.glob("*/*")
    file.chmod(0o666)
    assert [start(), start()] == [False, True]


def test_jaxs_own_folder_is_held_to_the_same_rule(tmp_path, request):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    request.addfinalizer(lambda: jax.config.update("jax_compilation_cache_dir", None))
    assert [start(), start()] == [False, True]
    tmp_path.chmod(0o777)
    warnings = []
    assert not start(warnings.append)
    assert ["JAX_COMPILATION_CACHE_DIR" in warning for warning in warnings] == [True]
