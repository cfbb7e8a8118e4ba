import errno
import os
import shutil
import signal
import threading

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.line import X, fit_line
from tests.train.problems import (
    ADAM,
    IDENTITY,
    METRICS,
    SGD,
    Interruption,
    after_each_dispatch,
    bits,
    fit_stripes,
    interrupt_after,
    output_as_loss,
    stripes,
)

MODEL = pn.Sequential([pn.Flatten(), pn.Dropout(0.25), pn.Dense(2)])


def fit(**options):
    """Seven full batches and a last one of a single row."""
    options = {"batch_size": 8, "epochs": 3, "metrics": METRICS} | options
    return pn.fit(MODEL, pn.losses.cross_entropy, ADAM, stripes(57), **options)


@pytest.fixture(scope="module")
def unbroken():
    return bits(fit())


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with pytest.raises(Interruption):
        fit(run_dir=folder, on_epoch=interrupt_after(2))
    return folder


@pytest.fixture
def run(two_epochs, tmp_path):
    return shutil.copytree(two_epochs, tmp_path / "run")


def resume(folder, **options):
    epochs = []
    note = {"on_epoch": lambda end: epochs.append(end.record["epoch"])}
    return bits(fit(run_dir=folder, resume=True, **note | options)), epochs


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("purenet-*.safetensors"))


def at_step(monkeypatch, step, action):
    after_each_dispatch(monkeypatch, lambda steps: steps == step and action())


def test_a_resumed_run_ends_on_the_same_bits_and_then_has_nothing_to_do(run, unbroken):
    assert resume(run) == (unbroken, [3])
    before = contents(run)
    assert resume(run) == (unbroken, [])
    assert contents(run) == before
    assert len(checkpoints(run)) == 2


def test_a_convolution_and_running_statistics_resume_to_the_same_bits(tmp_path):
    fit_stripes(run_dir=tmp_path, epochs=1)
    assert bits(fit_stripes(run_dir=tmp_path, resume=True)) == bits(fit_stripes())


def test_it_starts_where_there_is_no_checkpoint_and_takes_more_epochs(tmp_path, unbroken):
    assert resume(tmp_path / "new", epochs=1)[1] == [1]
    assert resume(tmp_path / "new") == (unbroken, [2, 3])


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_epoch_is_saved_as_it_goes(tmp_path, unbroken, monkeypatch, stream):
    def crash():
        raise Interruption

    # Each dispatch seems to take 25 s, so a save after the third would be too late.
    clock = [0.0]
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: clock[0])
        for step in range(1, 6):
            at_step(patch, step, crash if step == 5 else lambda: clock.append(clock.pop() + 25))
        with pytest.raises(Interruption):
            fit(run_dir=tmp_path, steps_per_dispatch=1, cuda_graph=False)
    assert [pn.load(path)["train_state"]["step"] for path in checkpoints(tmp_path)] == [2, 4]
    assert resume(tmp_path, stream=stream) == (unbroken, [1, 2, 3])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_a_checkpoint_and_then_takes_its_course(
    number, tmp_path, unbroken, monkeypatch, capsys
):
    def handler(*_):
        raise Interruption

    usual = signal.signal(number, handler)
    try:
        with monkeypatch.context() as patch:
            at_step(patch, 11, lambda: os.kill(os.getpid(), number))
            with pytest.raises(Interruption):
                fit(run_dir=tmp_path, steps_per_dispatch=1, cuda_graph=False)
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, usual)
    assert f"{number.name} at step 11" in capsys.readouterr().err
    assert pn.load(checkpoints(tmp_path)[-1])["train_state"]["step"] == 11
    assert resume(tmp_path) == (unbroken, [2, 3])


@pytest.mark.parametrize("damage", [lambda b: b[:-100], lambda b: b[:-1] + b"?", lambda b: b""])
def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(run, unbroken, damage):
    newest = checkpoints(run)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged"):
        assert resume(run) == (unbroken, [2, 3])
    assert newest.with_suffix(".damaged").exists()
    assert len(pn.read_run(run).history) == 3


def test_a_full_disk_loses_no_checkpoint(run, unbroken, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path: path.read_bytes() for path in checkpoints(run)}
    with monkeypatch.context() as patch:
        at_step(patch, 24, lambda: patch.setattr(os, "fsync", full_disk))
        with pytest.raises(OSError, match=r"No space left.*checkpoints"):
            resume(run)
    assert {path: path.read_bytes() for path in checkpoints(run)} == before
    assert resume(run) == (unbroken, [3])


def test_an_earlier_run_is_never_overwritten(run):
    before = contents(run)
    with pytest.raises(pn.RunError, match="holds an earlier run"):
        fit(run_dir=run)
    assert contents(run) == before


def test_a_finished_run_whose_checkpoints_are_gone_is_not_overwritten(run):
    resume(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(pn.RunError, match="holds 3 epochs of a run but no whole checkpoint"):
        resume(run)
    assert pn.read_run(run).finished


def test_users_own_files_are_left_alone(run, tmp_path):
    own = [run / "checkpoints" / "000001.safetensors", run / ".thesis.partial"]
    for path in [*own, tmp_path / "metrics.jsonl"]:
        path.write_text("mine")
    resume(run)
    assert [path.read_text() for path in own] == ["mine", "mine"]
    with pytest.raises(pn.RunError, match=r"would overwrite .*metrics\.jsonl"):
        resume(tmp_path)


def test_a_signal_waits_for_neither_validation_nor_on_epoch(tmp_path, request):
    # A job in the background starts with SIGINT ignored.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    class Source(list):
        def __getitem__(self, number):
            if number == 9 and (tmp_path / "first" / "manifest.json").exists():
                os.kill(os.getpid(), signal.SIGINT)
            return super().__getitem__(number)

    def on_epoch(_):
        os.kill(os.getpid(), signal.SIGINT)
        pytest.fail("the signal was held")

    validation = Source(zip(*stripes(24), strict=True))
    for name, options in ("first", {"validation": validation}), ("second", {"on_epoch": on_epoch}):
        with pytest.raises(KeyboardInterrupt):
            fit(run_dir=tmp_path / name, **options)
        assert pn.load(checkpoints(tmp_path / name)[-1])["train_state"]["step"] == 8
    validation = stripes(24)
    assert resume(tmp_path / "first", validation=validation)[0] == bits(fit(validation=validation))


def test_a_folder_has_one_writer(run):
    with pytest.raises(pn.RunError, match="another run is writing"):
        resume(run, on_epoch=lambda _: resume(run))


def with_layer(index, layer):
    return pn.Sequential([*MODEL.layers[:index], layer, *MODEL.layers[index + 1 :]])


IMAGES, LABELS = stripes(57)
ONE_PIXEL = IMAGES.copy()
ONE_PIXEL[30, 2, 2] += 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "as seed was 0 and is 1"),
        ({"batch_size": 4}, "as batch_size was 8 and is 4"),
        ({"shuffle": False}, "as shuffle was True and is False"),
        ({"frozen": "dense_0"}, r"as frozen was \[\] and is \['dense_0'\]"),
        ({"data": (ONE_PIXEL, LABELS)}, "as the data's content changed"),
        ({"validation": (IMAGES, LABELS)}, "as the validation is new"),
        ({"model": with_layer(1, pn.Dropout(0.3))}, "as the model changed"),
        ({"loss": lambda *a: 2 * pn.losses.cross_entropy(*a)}, "as the loss changed"),
        ({"optimizer": optax.adam(1.1e-2)}, "as the optimizer changed"),
        ({"metrics": None}, "as the metric accuracy is gone"),
        ({"augment": lambda key, x: x}, "as the augment is new"),
        ({"epochs": 1}, "has reached epoch 2"),
    ],
)
def test_another_run_is_refused_naming_just_the_part_that_changed(run, change, message):
    arguments = {
        "model": MODEL,
        "loss": lambda *a: pn.losses.cross_entropy(*a),  # Equal programs are the same.
        "optimizer": optax.adam(1e-2),
        "data": (IMAGES, LABELS),
        "metrics": METRICS,
    }
    before = contents(run)
    with pytest.raises(pn.RunError, match=rf"{message}[.;] (Go back|ask for)"):
        pn.fit(**arguments | {"batch_size": 8, "epochs": 3} | change, run_dir=run, resume=True)
    assert contents(run) == before


def test_constants_inside_a_layer_count_as_its_program(tmp_path):
    def fit(table):
        model = pn.Sequential([jax.jit(lambda x: x * table)])
        data = np.ones((1, 500), np.float32), None
        options = {"batch_size": 1, "epochs": 1, "run_dir": tmp_path, "resume": True}
        pn.fit(model, lambda y, _: y, optax.sgd(1), data, **options)

    fit(np.ones(500, np.float32))
    with pytest.raises(pn.RunError, match="the model changed"):
        fit(np.float32([1] * 250 + [2] + [1] * 249))


def fit_scaled(folder, scale, backward=1.0):
    @jax.custom_vjp
    def scaled(x):
        return scale(x)

    scaled.defvjp(lambda x: (scale(x), None), lambda _, gradient: (backward * gradient,))
    data, options = (np.ones((1, 1), np.float32), None), {"run_dir": folder, "resume": True}
    model = pn.Sequential([pn.Bias(), scaled])
    return pn.fit(model, output_as_loss, SGD, data, batch_size=1, epochs=1, **options)


def test_a_derivative_rule_counts_as_the_program(tmp_path):
    fit_scaled(tmp_path, abs)
    with pytest.raises(pn.RunError, match="the model changed"):
        fit_scaled(tmp_path, abs, backward=-1.0)


def test_a_run_computes_what_its_manifest_says_though_a_closure_has_changed(tmp_path):
    def loss(outputs, _):
        return weight * outputs

    data = np.ones(1, np.float32), None
    for weight in (3, 5):
        options = {"validation": data, "run_dir": tmp_path / str(weight)}
        [record] = pn.fit(IDENTITY, loss, SGD, data, batch_size=1, epochs=1, **options).history
        assert record["loss"] == record["validation_loss"] == weight


def test_a_source_that_does_not_repeat_gets_no_folder(tmp_path):
    class Noisy:
        def __len__(self):
            return 4

        def __getitem__(self, number):
            return X[number] + random.random(1, np.float32), X[number]

    random = np.random.default_rng(0)
    with pytest.raises(ValueError, match="differs each"):
        fit_line(data=Noisy(), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_control_characters_in_a_folders_name_are_spelled_out(tmp_path):
    folder, spelled = tmp_path / "a\x1b[2J\nb", r"a\\x1b\[2J\\nb"
    with pytest.raises(pn.RunError, match=spelled):
        pn.read_run(folder)
    fit_line(run_dir=folder)
    with pytest.raises(pn.RunError, match=spelled):
        fit_line(run_dir=folder, resume=True, seed=1)
    for path in (folder / "weights.safetensors", *checkpoints(folder)):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match=spelled):
        pn.read_run(folder).weights()
    with pytest.warns(UserWarning, match=spelled), pytest.raises(pn.RunError, match=spelled):
        fit_line(run_dir=folder, resume=True)


def test_frozen_weights_that_cannot_be_written_end_the_run_before_its_first_step(
    tmp_path, monkeypatch
):
    def full_disk(descriptor, fsync=os.fsync):
        if threading.current_thread() is not threading.main_thread():  # A thread writes them.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_disk)
    at_step(monkeypatch, 1, pytest.fail)
    with pytest.raises(OSError, match=r"No space left.*frozen\.safetensors"):
        fit_line(model=pn.Dense(1), params=None, frozen="bias", run_dir=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "resume needs run_dir"),
        ({"run_dir": ""}, "run_dir must be the path"),
        ({"run_dir": __file__}, "it is a file"),
        ({"run_dir": __file__, "notes": {"f": print}}, "notes must be numbers"),
        ({"checkpoint_seconds": -1}, "checkpoint_seconds must be 0 or more"),
    ],
)
def test_a_bad_argument_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)
