"""The real tfds against a loopback server. Each start of tfds costs seconds, so tests are few."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from purenet.data import DataError, DataUnavailableError, mnist
from tests.data.idx_files import (
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    assert_holds,
    made_up_arrays,
    packed,
)


def assert_unavailable(cause):
    with pytest.raises(DataUnavailableError, match=cause) as caught:
        mnist()
    assert "PURENET_DATA=DIR" in str(caught.value)
    assert TRAIN_IMAGES in str(caught.value)


def kept_files(cache_folder):
    return [entry.name for entry in cache_folder.iterdir() if entry.suffix != ".lock"]


@pytest.mark.slow
def test_a_slow_download_gives_every_row_in_order_from_that_server_alone(serve, site_folder):
    # The download outlasts the patience.
    arrays = made_up_arrays(train_count=3500)
    server = serve(arrays, patience_seconds=3)
    server.faults[TRAIN_IMAGES] = "slow"
    assert_holds(mnist(), arrays)
    assert set((site_folder / "contacts").read_text().split()) == {server.url[len("http://") : -1]}

    server.requested.clear()
    assert_holds(mnist(), arrays)
    assert server.requested == []


@pytest.mark.filterwarnings("ignore:Ignoring a damaged cache")
@pytest.mark.slow
def test_two_loads_at_once_over_a_killed_runs_remains_download_once(serve, arrays, cache_folder):
    server = serve(arrays)
    remains = cache_folder / "mnist-v1.partial-killed"
    (remains / "downloads" / "manual").mkdir(parents=True)
    (remains / "downloads" / "manual" / TRAIN_IMAGES).write_bytes(b"damaged")
    (cache_folder / "mnist-v1.npz").write_bytes(b"damaged")
    with ThreadPoolExecutor() as pool:
        for load in [pool.submit(mnist), pool.submit(mnist)]:
            assert_holds(load.result(), arrays)
    assert server.requested.count(TRAIN_IMAGES) == 1
    assert kept_files(cache_folder) == ["mnist-v1.npz"]


@pytest.mark.slow
def test_a_passing_fault_of_the_server_is_tried_again(serve, arrays):
    server = serve(arrays)
    server.mishaps = {name: [503] for name in arrays}
    server.mishaps[TEST_LABELS] += ["drops", 429]  # The smallest file is the first to be asked for.
    server.mishaps[TRAIN_IMAGES] += ["breaks"]
    assert_holds(mnist(), arrays)
    assert not any(server.mishaps.values())


def test_a_server_that_stays_busy_makes_mnist_unavailable(serve, arrays):
    serve(arrays).faults = dict.fromkeys(arrays, 503)
    assert_unavailable("cannot be reached.*503")


@pytest.mark.slow
def test_a_download_with_the_wrong_checksum_is_refused_and_not_kept(serve, arrays, cache_folder):
    serve(arrays).files[TEST_IMAGES] = packed(255 - arrays[TEST_IMAGES])
    with pytest.raises(DataError, match=rf"not the published one.*{TEST_IMAGES}") as caught:
        mnist()
    assert caught.type is DataError
    assert kept_files(cache_folder) == []


@pytest.mark.slow
def test_a_download_that_stalls_halfway_is_given_up(serve, arrays, cache_folder):
    serve(arrays, patience_seconds=1.5).faults[TRAIN_IMAGES] = "stalls"
    assert_unavailable("stalled")
    assert kept_files(cache_folder) == []


@pytest.mark.slow
def test_a_server_that_lacks_one_file_makes_mnist_unavailable(serve, arrays):
    del serve(arrays).files[TEST_IMAGES]
    assert_unavailable(f"{TEST_IMAGES}. HTTP code: 404")


@pytest.mark.slow
def test_without_tfds_mnist_is_unavailable(serve, arrays, site_folder):
    serve(arrays)
    (site_folder / "tensorflow_datasets.py").write_text("raise ImportError('not installed')")
    assert_unavailable("tfds cannot run here")


def test_a_server_that_never_answers_is_given_up(serve, arrays):
    serve(arrays, patience_seconds=0.3).faults = dict.fromkeys(arrays, "silent")
    assert_unavailable(r"no answer in 0\.3 s")


def test_a_refused_connection_is_reported_without_starting_tfds(serve, arrays, site_folder):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        serve(arrays, url=f"http://127.0.0.1:{not_listening.getsockname()[1]}/")
        assert_unavailable("cannot be reached.*refused")
    assert not (site_folder / "contacts").exists()


def test_offline_forbids_any_request(serve, arrays, monkeypatch):
    server = serve(arrays)
    monkeypatch.setenv("PURENET_OFFLINE", "1")
    assert_unavailable("PURENET_OFFLINE")
    assert server.requested == []
