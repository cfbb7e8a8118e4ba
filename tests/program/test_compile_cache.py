"""The experiments' cache of compiled programs. These tests also pin how JAX lays it out."""

import os
import warnings as python_warnings

import jax
import numpy as np
import pytest

from purenet.program import _command


@pytest.fixture(autouse=True)
def _no_folder_is_chosen():
    shared = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    yield
    jax.config.update("jax_compilation_cache_dir", shared)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PURENET_CACHE", str(tmp_path))
    return tmp_path / "programs"


def start(warn=pytest.fail, added=14):
    """Runs a program that this process has not seen. Returns whether it came from the cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        with python_warnings.catch_warnings(action="always"):
            python_warnings.showwarning = lambda message, *_: warn(str(message))
            with _command.compile_cache():
                assert jax.jit(lambda x: x * 3 + added)(np.float32(2)).item() == 6 + added
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


def test_a_program_is_compiled_once_and_again_if_its_file_is_damaged(cache):
    assert [start(), start()] == [False, True]
    [file] = cache.glob("*/*-cache")
    start(added=1)
    file.write_bytes(file.read_bytes()[:-9])
    assert [start(), start(), start(added=1)] == [False, True, True]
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


def test_the_programs_that_were_used_longest_ago_go_first(cache, monkeypatch):
    start(added=1)
    [file] = cache.glob("*/*-cache")
    monkeypatch.setattr(_command, "_MOST_CACHE_BYTES", file.stat().st_size * 5 // 2)
    assert [start(added=n) for n in (2, 1, 3, 1, 2)] == [False, True, False, True, False]


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o702])
@pytest.mark.parametrize("up", [0, 1, 2], ids=["the machine's", "programs", "the cache"])
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(cache, up, mode):
    start()
    [file] = cache.glob("*/*-cache")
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


def test_others_cannot_reach_a_program_under_any_umask(cache, request):
    usual = os.umask(0)
    request.addfinalizer(lambda: os.umask(usual))
    start()
    [file] = cache.glob("*/*-cache")
    assert file.parent.stat().st_mode & 0o077 == 0


def test_jaxs_own_folder_is_held_to_the_same_rule(tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    assert [start(), start()] == [False, True]
    tmp_path.chmod(0o777)
    warnings = []
    assert not start(warnings.append)
    assert ["JAX_COMPILATION_CACHE_DIR" in warning for warning in warnings] == [True]
