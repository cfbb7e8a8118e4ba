"""The history is appended, so a record writes as much at the end of a long run as at its start."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.line import fit_line
from tests.train.problems import Interruption, bits, interrupt_after


def test_a_late_record_rewrites_no_more_than_an_early_one(tmp_path):
    seen, sizes = set(), []

    def on_epoch(_):
        files = {(p, p.stat().st_ino): p.stat().st_size for p in tmp_path.rglob("*.*")}
        sizes.append(sum(size for file, size in files.items() if file not in seen))
        seen.update(files)
        assert len(pn.read_run(tmp_path).history) == len(sizes)

    fit_line(epochs=60, run_dir=tmp_path, on_epoch=on_epoch)
    assert 0 < sizes[-1] < sizes[1] + 50


@pytest.mark.parametrize("has_folder", [False, True])
def test_the_steps_of_one_record_cost_linear_work(has_folder, tmp_path, monkeypatch):
    def counted(function):
        def call(*arguments, **options):
            sizes.append((result := function(*arguments, **options)).size)
            return result

        return call

    def values_made(steps):
        sizes.clear()
        folder = tmp_path / str(steps) if has_folder else None
        options = {"validate_every": steps, "steps_per_dispatch": 1, "progress": True}
        fit_line(epochs=None, steps=steps, run_dir=folder, **options)
        return sum(sizes)

    sizes = []
    monkeypatch.setattr(np, "concatenate", counted(np.concatenate))
    monkeypatch.setattr(np, "arange", counted(np.arange))
    assert 0 < values_made(300) <= 11 * values_made(30)


def test_a_dispatch_gets_only_a_part_of_a_long_epoch(monkeypatch):
    def placed(value, *arguments, put=jax.device_put):
        if getattr(value, "dtype", None) == np.int32 and value.ndim == 2:
            lengths.append(len(value))
        return put(value, *arguments)

    x, lengths = np.float32(np.arange(1, 9001)[:, None] / 9000), []
    monkeypatch.setattr(jax, "device_put", placed)
    options = {"batch_size": 1, "validate_every": 8500, "shuffle": False}
    result = fit_line(optax.sgd(0.0), data=(x, 0 * x), **options)
    np.testing.assert_allclose(result.step_losses, x[:, 0] ** 2, rtol=1e-5)
    assert lengths == [8192, 8192, 8192]


@pytest.fixture(scope="module")
def three_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with pytest.raises(Interruption):
        fit_line(epochs=5, run_dir=folder, on_epoch=interrupt_after(3))
    assert len(json.loads((folder / "manifest.json").read_text())["epochs"]) == 3
    return folder


@pytest.fixture
def run(three_epochs, tmp_path):
    return shutil.copytree(three_epochs, tmp_path / "run")


@pytest.mark.filterwarnings("error", "ignore:.*history.jsonl has lost its end")
@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b + b'{"record": {"ep',
        lambda b: b[:-9],
        lambda b: b.replace(b"\n", b"\r\n"),
        lambda b: b"\xef\xbb\xbf" + b.rstrip(),
    ],
)
def test_a_journal_that_a_crash_has_cut_or_an_editor_has_saved_resumes(run, damage):
    journal = run / "checkpoints" / "history.jsonl"
    journal.write_bytes(damage(journal.read_bytes()))
    assert bits(fit_line(epochs=5, run_dir=run, resume=True)) == bits(fit_line(epochs=5))
    assert len(journal.read_text().splitlines()) == 5


@pytest.mark.filterwarnings("error")  # The checkpoints are whole.
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_damaged_or_lost_journal_alone_is_named_and_the_checkpoints_stay(run, is_lost):
    journal = run / "checkpoints" / "history.jsonl"
    journal.write_text(journal.read_text().replace('"loss": 1.0', '"loss": 2.0'))
    if is_lost:
        journal.unlink()
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    with pytest.raises(pn.RunError, match=r"history\.jsonl is missing or damaged"):
        fit_line(epochs=5, run_dir=run, resume=True)
    assert {path: path.read_bytes() for path in before} == before
    assert pn.read_run(run).weights()[0]["kernel"].item() == pytest.approx(0.8**3)
