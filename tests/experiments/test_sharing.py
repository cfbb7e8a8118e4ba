"""What an experiment prints, and the files that it leaves to be passed on."""

import contextlib
import dataclasses
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import purenet as pn
from experiments import mnist_mlp
from purenet.report import _plots
from tests.experiments.running import raising, result_in, start, succeed, trained_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sealed")]


@pytest.fixture(autouse=True)
def titles(monkeypatch):
    """Those of the curves. Nothing is drawn, and the report is otherwise whole."""
    found = []
    monkeypatch.setattr(_plots, "curve", lambda *_: b"")
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig",
        lambda figure, *_, **__: found.append(figure.get_suptitle()),
    )
    return found


def write_scans(folder, classes=("cat", "dog")):
    for shade, name in enumerate(classes, 1):
        (folder / name).mkdir(parents=True)
        for number in range(5):
            picture = np.full((2, 2), 100 * shade + number, np.uint8)
            Image.fromarray(picture).save(folder / name / f"{number}.png")


def shared(folder):
    return "".join((folder / name).read_text("utf-8") for name in ("report.html", "result.json"))


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("data/scans", "data/scans"),
        ("~/data/scans", "~/data/scans"),
        ("{}/data/scans", ".../scans"),
    ],
)
def test_the_path_is_shown_as_typed_and_serves_from_any_working_folder(
    typed, shown, tmp_path, titles, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_scans(tmp_path / "data" / "scans")
    succeed(mnist_mlp, "--data", typed.format(tmp_path), "--epochs", 1, "--out", "run")
    pages = [shared(tmp_path / "run")]
    monkeypatch.chdir("data")
    succeed(mnist_mlp, "--resume", "--out", tmp_path / "run", "--epochs", 2)
    assert ": identical" in succeed(mnist_mlp, "--replay", tmp_path / "run", "--out", "again")
    pages += [shared(tmp_path / "run"), shared(Path("again"))]
    assert [f"<dd>{shown}</dd>" in page for page in pages] == [True] * 3
    assert tmp_path.name not in "".join(pages + titles)


def test_the_place_of_mnist_and_why_it_was_missing_name_no_folder(tmp_path, titles, monkeypatch):
    missing = pn.data.DataUnavailableError(f"PURENET_DATA is set, but {tmp_path}/mnist is missing")
    sample = dataclasses.replace(pn.data.mnist_sample(), source=f"IDX files in {tmp_path}/sample")
    monkeypatch.setattr(pn.data, "mnist", raising(missing))
    monkeypatch.setattr(pn.data, "mnist_sample", lambda: sample)
    succeed(mnist_mlp, "--train-examples", 20, "--test-examples", 5, "--epochs", 1, "--out", "run")
    assert result_in(Path("run"))["data_fallback"].endswith("but .../mnist is missing")
    assert tmp_path.name not in shared(Path("run")) + titles[0]


def test_the_report_of_a_run_of_format_1_holds_no_absolute_path():
    folder = shutil.copytree(Path(__file__).with_name("run_format_1"), Path("stored"))
    pn.save(folder / "step_losses.safetensors", {"step_losses": np.ones(10)})
    page = pn.write_report(folder, trained_in(folder).model, None).read_text("utf-8")
    assert "<dd>.../colors.npz</dd>" in page
    assert "/data/" not in page


def test_classes_paths_and_errors_stay_text_on_a_terminal_that_lacks_their_letters(monkeypatch):
    write_scans(Path("犬\x1b[1m"), classes=("猫", "\x1b[2J"))
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    flags = ["--data", "犬\x1b[1m", "--epochs", "1", "--out", "鳥\x1b[3m"]
    with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
        start(mnist_mlp, *flags)
        with pytest.raises(SystemExit):
            start(mnist_mlp, *flags)
    text = terminal.buffer.getvalue().decode("cp1252")
    assert "\x1b" not in text
    assert all(name in text for name in (r"\u732b", r"\x1b[2J", r"\u72ac", r"error: \u9ce5\x1b[3m"))
    assert "猫" in result_in(Path("鳥\x1b[3m"))["classes"]
