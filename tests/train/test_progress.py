import dataclasses
import io
import itertools
import re
import sys
from types import SimpleNamespace

import pytest

import purenet as pn
from tests.train.problems import fit_losses, output_as_loss

LOSSES = [1, 1, 3, 3]
OPTIONS = {"batch_size": 2, "epochs": 2, "shuffle": False, "steps_per_dispatch": 1}
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def open_terminal(monkeypatch, kind="xterm"):
    monkeypatch.setenv("TERM", kind)
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    return terminal


def test_off_a_terminal_it_is_silent_unless_asked(capsys):
    fit_losses(LOSSES, **OPTIONS)
    assert capsys.readouterr() == ("", "")


def test_plain_lines_give_loss_speed_and_time_left(capsys, monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count(step=10.0).__next__)
    fit_losses(LOSSES, **OPTIONS, progress=True)
    lines = capsys.readouterr().out.splitlines()
    pace = r"[\d.]+ examples/s  \d+:\d\d left"
    assert re.fullmatch(rf"epoch 1/2  step 1/2  loss 1\.0000  {pace}", lines[1])
    assert re.fullmatch(rf"epoch 1/2  [\d.]+ s  loss 2\.0000  {pace}", lines[2])
    assert lines[-1].endswith(" 0:00 left")


def test_a_terminal_gets_a_bar_and_the_users_text_is_never_markup(monkeypatch):
    terminal = open_terminal(monkeypatch)
    metrics = {"[/bold] :smile:": output_as_loss}
    fit_losses(LOSSES, **OPTIONS, metrics=metrics, on_epoch=lambda _: print("[red]mine"))
    text = terminal.getvalue()
    assert re.search(r"epoch 1/2.*1/2  loss 1\.0000  .* examples/s  \d+:\d\d left", text)
    assert HIDE_CURSOR in text
    assert text.count("[/bold] :smile: 2.0000\n[red]mine\n") == 2


def test_false_silences_a_terminal(monkeypatch):
    terminal = open_terminal(monkeypatch)
    fit_losses(LOSSES, **OPTIONS, progress=False)
    assert terminal.getvalue() == ""


def test_a_study_names_each_member_above_its_progress_and_nowhere_else(capsys):
    def train(settings, **run):
        return fit_losses(LOSSES, **OPTIONS, progress=settings.shown, **run)

    kind = dataclasses.make_dataclass("Settings", [("shown", bool)])
    pn.study(train, [kind(False), kind(True)], seeds=[0])
    train(kind(True))
    output = capsys.readouterr().out
    assert output.startswith("member 2/2: shown True, seed 0\n")
    assert output.count("member") == 1


def test_a_dumb_terminal_gets_plain_lines(monkeypatch):
    terminal = open_terminal(monkeypatch, "dumb")
    fit_losses(LOSSES, **OPTIONS, progress=True)
    assert "\x1b" not in terminal.getvalue()
    assert "examples/s" in terminal.getvalue()


def test_an_error_gives_the_cursor_back(monkeypatch):
    terminal = open_terminal(monkeypatch)
    with pytest.raises(pn.NonFiniteLossError):
        fit_losses([1, 1, 1, float("nan")], **OPTIONS)
    assert terminal.getvalue().rindex(SHOW_CURSOR) > terminal.getvalue().rindex(HIDE_CURSOR)


def test_a_notebook_gets_one_bar_and_a_result_with_curves(monkeypatch, capsys):
    outputs, updates = [], []

    def display(content, *, raw, display_id):
        outputs.append(content)
        return SimpleNamespace(update=lambda content, raw: updates.append(content["text/html"]))

    shell = SimpleNamespace(kernel=object())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
        patch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
        patch.setattr("time.perf_counter", itertools.count(step=10.0).__next__)
        result = fit_losses(LOSSES, **OPTIONS, metrics={"<i>": output_as_loss})
    assert len(outputs) == 1
    assert any(re.search(r'epoch 1/2.*value="0.500".*loss 1\.0000', html) for html in updates)
    assert re.search(r'epoch 2/2.*value="1.000"', updates[-1])
    assert "epoch 2/2" in capsys.readouterr().out
    page = result._repr_html_()
    assert (page.count("<img"), "&lt;i&gt;" in page, "<i>" in page) == (2, True, False)
