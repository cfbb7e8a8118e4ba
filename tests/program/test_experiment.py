"""A user's own script, under `pn.experiment` and `pn.study`."""

import dataclasses
import functools
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import purenet as pn
from tests.experiments import running
from tests.experiments.running import files_in, raising, result_in, skip_drawing
from tests.program import script

command = functools.partial(running.command, script.__file__)
succeed = functools.partial(running.succeed, script.__file__)
GRID = ["--slope", 1, 3, "--optimizer.rate", 0.1, 0.2, "--seeds", 0, 1]


@pytest.fixture(scope="module", autouse=True)
def _undrawn():
    with pytest.MonkeyPatch.context() as patch:
        skip_drawing(patch)
        yield


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def whole_grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    return folder, succeed(*GRID, "--out", folder)


@pytest.fixture
def grid(whole_grid):
    return shutil.copytree(whole_grid[0], Path("grid"))


def digest(folder):
    return result_in(Path(folder))["weights_sha256"]


def test_each_setting_has_a_flag_with_its_help():
    output = succeed("--help")
    assert all(part in output for part in ("Fits a line.", "Of the line.", "--optimizer.rate"))


@pytest.mark.slow
def test_settings_of_every_kind_resume_and_replay_from_another_folder(monkeypatch):
    np.savetxt("x.txt", [1, 0.2, 0.3])
    flags = shlex.split(
        "--widths 2 1 --loss ABSOLUTE --points x.txt --optimizer.nesterov --slope -1.5 "
        "--clip inf --scales x 0.5"
    )
    succeed(*flags, "--steps", 3)
    succeed(*flags, "--steps", 6, "--out", "whole")
    monkeypatch.chdir("runs")
    assert "(resuming)" in succeed("--resume", "--out", "script-seed0-1", "--steps", 6)
    assert digest("script-seed0-1") == digest("../whole")
    assert "identical: the same weights and scores after every record (3)" in succeed(
        "--replay", "../whole"
    )
    result = result_in(Path("../whole"))
    assert (result["settings"]["points"], result["settings"]["widths"]) == (".../x.txt", [2, 1])
    assert (
        "had --optimizer.nesterov; leave"
        in command("--replay", "../whole", "--optimizer.no-nesterov")[2]
    )


def test_ctrl_c_prints_the_command_that_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pn, "fit", functools.partial(pn.fit, on_epoch=raising(KeyboardInterrupt())))
        status, _, errors = command("--out", "my run")
    python, file, *flags = shlex.split(errors.partition("To go on: ")[2])
    assert (status, python, file) == (130, "python", script.__file__)
    assert flags == ["--resume", "--out", "my run"]


def test_a_grid_has_a_run_for_each_combination_and_a_row_of_means_for_each_setting(whole_grid):
    folder, output = whole_grid
    succeed("--slope", 3, "--seed", 1, "--out", "alone")
    assert digest(folder / "slope-3.0_optimizer.rate-0.1_seed-1") == digest("alone")
    assert result_in(Path("alone"))["test_matrix"] == [[1, 0], [0, 1]]
    result = result_in(folder)
    biases = np.reshape([member["test_bias"] for member in result["members"]], (4, 2))
    reach = 12.706205 * biases.std(1, ddof=1) / np.sqrt(2)  # Student's t, from a table.
    for row, mean, half in zip(result["table"], biases.mean(1), reach, strict=True):
        assert row["scores"]["test_bias"]["interval"] == pytest.approx([mean - half, mean + half])
        assert re.search(" +".join([*row["settings"].values(), "2", ".*", f"{mean:#.4g}"]), output)
    links = re.findall(r'href="(.*?)"', (folder / "report.html").read_text())
    assert [(folder / link).is_file() for link in links] == [True] * 8


@pytest.mark.slow
def test_a_grid_grows_in_any_order_of_flags_and_one_of_its_runs_replays_alone(grid):
    before = (grid / "slope-1.0_optimizer.rate-0.2_seed-0" / "result.json").read_bytes()
    succeed("--resume", "--out", grid, "--optimizer.rate", 0.2, 0.1, "--slope", 3, 1, 5)
    assert len(list(grid.glob("*/result.json"))) == len(result_in(grid)["members"]) == 12
    assert (grid / "slope-1.0_optimizer.rate-0.2_seed-0" / "result.json").read_bytes() == before
    assert ": identical" in succeed("--replay", grid / "slope-5.0_optimizer.rate-0.2_seed-1")


@pytest.mark.slow
def test_a_grid_takes_more_steps_and_replays(grid):
    succeed("--resume", "--out", grid, "--steps", 7)
    assert succeed("--replay", grid).count("after every record (4)") == 8


def test_a_run_that_blows_up_stands_beside_the_means_on_the_page_too():
    status, output, _ = command("--optimizer.rate", 0.1, 1e30, "--out", "grid")
    for text in (output, Path("grid/report.html").read_text()):
        assert all(part in text for part in ("0 of 1", "rate 1e+30, seed 0 failed: the loss is"))
    assert (status, result_in(Path("grid"))["table"][0]["scores"]["loss"]["interval"]) == (1, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slop", 1], "--slope"),
        (["--slope", 1, "two"], "two"),
        (["--slope", 1, 0], "--slope must not be 0"),
        (["--slope", 1, "1.0"], "--slope has a value twice"),
        (["--seed", 1, 2], "--seeds 1 2"),
        (["--slope"], "needs a value"),
        (["--optimizer.nesterov", "--optimizer.no-nesterov"], "give only one"),
        (["--steps", 0], "steps must be at least 1, got 0\n  " + script.__file__),
        (["--out", "grid"], "add --resume"),
        (["--out", "grid", "--resume", "--slope", 1], "had --slope 1.0 3.0; leave off --slope"),
        (["--out", "grid", "--resume", "--steps", 6, 7], "had --steps 5"),
        (["--out", "grid", "--resume", "--steps", 4], "has reached step 5"),
        (["--replay", "grid", "--seeds", 0, 1, 2], "had --seeds 0 1"),
        (["--out", "notes"], "never overwritten"),
        (["--out", "notes", "--resume"], "never overwritten"),
    ],
)
def test_bad_flags_and_folders_are_named_and_nothing_changes(flags, message, grid, tmp_path):
    Path("notes").mkdir()
    Path("notes/report.html").write_text("mine")
    before = files_in(tmp_path)
    status, _, errors = command(*flags)
    assert (status, message in errors) == (2, True)
    assert files_in(tmp_path) == before


def test_a_switch_makes_a_grid_too_and_a_flag_typed_twice_counts_once():
    succeed("--optimizer.nesterov", "True", "False", "--slope", 1, 2, "--slope", 3, "--out", "grid")
    settings = [member["settings"] for member in result_in(Path("grid"))["members"]]
    assert [(s["optimizer.nesterov"], s["slope"]) for s in settings] == [(True, 3), (False, 3)]


def test_a_setting_with_no_default_need_not_be_typed_again():
    Path("own.py").write_text(Path(script.__file__).read_text().replace("float = 2.0", "float"))
    status, _, errors = running.command("own.py", "--tokn", "hush")
    assert (status, "--slope" in errors, "hush" in errors) == (2, True, False)
    running.succeed("own.py", "--slope", -3, "--out", "run")
    assert "-3" not in running.succeed("own.py", "--replay=run", "--help")  # It may be a secret.
    assert ": identical" in running.succeed("own.py", "--replay=run")
    assert "(resuming)" in running.succeed("own.py", "--resume", "--out", "run")


def test_a_key_of_a_dict_counts_as_given_so_a_resume_refuses_another_value():
    text = Path(script.__file__).read_text().replace("factory=dict", "factory=lambda: {'x': 1.0}")
    Path("own.py").write_text(text)
    running.succeed("own.py", "--scales.x", 0.5, "--out", "run")
    status, _, errors = running.command("own.py", "--scales.x", 2, "--resume", "--out", "run")
    assert (status, "leave off --scales" in errors) == (2, True)


def test_a_run_that_ended_between_records_replays_as_it_did_while_it_trains_on(monkeypatch):
    succeed("--out", "run")
    with monkeypatch.context() as patch:
        patch.setattr(pn, "fit", functools.partial(pn.fit, on_epoch=raising(KeyboardInterrupt())))
        assert command("--resume", "--out", "run", "--steps", 9)[0] == 130
    assert ": identical" in succeed("--replay", "run", "--out", "again")
    assert digest("again") == digest("run")


def test_defaults_that_are_equal_keep_their_own_types(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.0)  # tyro then checks each hit of its cache.
    fields = "zero: int = 0\n    whole: typing.Any = 1\n    real: typing.Any = 1.0\n    clip: "
    text = Path(script.__file__).read_text().replace("clip: ", fields)
    Path("own.py").write_text(text.replace("import enum", "import enum, typing"))
    running.succeed("own.py", "--zero", 3, "--whole", 2, "--real", 0.5, "--out", "run")
    settings = result_in(Path("run"))["settings"]
    assert [repr(settings[name]) for name in ("zero", "whole", "real")] == ["3", "2", "0.5"]


@dataclasses.dataclass
class Seeded:
    seed: int = 0


def seeded(settings: Seeded, **run):
    raise AssertionError


@pytest.mark.parametrize(
    ("train", "message"), [(seeded, "has the field 'seed'"), (lambda s, **run: 0, "is a dataclass")]
)
def test_a_function_that_cannot_be_an_experiment_is_refused(train, message, capsys):
    with pytest.raises((TypeError, SystemExit)) as raised:
        pn.experiment(train)
    assert message in str(raised.value) + capsys.readouterr().err


def test_a_study_gives_the_grids_runs_and_takes_those_that_it_has(whole_grid):
    settings = [script.Settings(slope=1.0), script.Settings(slope=3.0)]
    plain = pn.study(script.train, settings, seeds=[0, 1])
    assert not list(Path().iterdir())
    rows = result_in(whole_grid[0])["table"][::2]
    assert [row.scores["test_bias"].mean for row in plain.table] == [
        r["scores"]["test_bias"]["mean"] for r in rows
    ]
    assert [row.hyperparams for row in plain.table] == [{"slope": 1}, {"slope": 3}]

    pn.study(script.train, settings, seeds=[0], run_dir="study")
    assert repr(pn.study(script.train, settings, seeds=[0, 1], run_dir="study")) == repr(plain)
    assert pn.read_run("study/slope-1.0_seed-0").manifest["resumes"] == []
    assert len(result_in(Path("study"))["members"]) == 4
    pn.study(script.train, [*settings, script.Settings(steps=2)], seeds=[0], run_dir="study")
    assert len(list(Path("study").glob("*/manifest.json"))) == 5
    with pytest.raises(ValueError, match="holds runs of script"):
        pn.study(script.train, settings, seeds=[0], run_dir=whole_grid[0])
    with pytest.raises(TypeError, match=r"all of \*\*run"):
        pn.study(lambda settings, **_: script.train(settings), settings, seeds=[1])
    with pytest.raises(ValueError, match="holds a single run"):
        pn.study(script.train, settings, seeds=[0], run_dir="study/slope-1.0_seed-0")


def test_a_grid_reads_back_as_a_frame_with_a_row_for_each_run(whole_grid):
    before = files_in(whole_grid[0])
    study = pn.read_study(whole_grid[0])
    frame = study.to_frame()
    runs = [(s, r, seed) for s in (1, 3) for r in (0.1, 0.2) for seed in (0, 1)]
    assert list(zip(frame["slope"], frame["optimizer.rate"], frame["seed"], strict=True)) == runs
    assert set(frame["settings.loss"]) == {"SQUARED"}
    for member, loss, bias in zip(study.members, frame["loss"], frame["test_bias"], strict=True):
        run = pn.read_run(member.folder)
        assert (loss, bias) == (run.history[-1]["loss"], run.weights()[0]["dense_0"]["bias"][0])
    assert repr(study) in whole_grid[1]
    assert files_in(whole_grid[0]) == before


def test_a_study_with_a_failed_run_reads_back_the_same_and_its_text_stays_text():
    settings = [
        script.Settings(scales={"<i>": 1}),
        script.Settings(optimizer=script.Optimizer(1e30)),
    ]
    study = pn.study(script.train, settings, seeds=[0], run_dir="study")
    frame = pn.read_study("study").to_frame()
    assert frame.equals(study.to_frame())
    assert list(frame["loss"].isna()) == list(frame["error"].notna()) == [False, True]
    assert frame["scales"][0] == "{'<i>': 1}"
    page = study._repr_html_()
    assert ("&lt;i&gt;" in page, "<i>" in page, "seed 0 failed" in page) == (True, False, True)


def test_a_score_of_the_history_reads_back_as_no_test_score_whatever_its_name():
    def train(settings, **run):
        data = np.ones((2, 1), "float32"), np.ones((2, 1), "float32")
        options = {"batch_size": 2, "epochs": 1, "log": {"test_rate": lambda _: 0.5}}
        result = pn.fit(pn.Bias(), pn.losses.squared_error, optax.sgd(0.1), data, **options, **run)
        return pn.Outcome(result, test_scores={"accuracy": 0.25})

    pn.study(train, [script.Settings()], seeds=[0], run_dir="study")
    [member] = pn.read_study("study").members
    assert (member.test_scores, member.scores["test_rate"]) == ({"test_accuracy": 0.25}, 0.5)


def test_the_seeds_of_the_first_release_read_back():
    succeed("--seeds", 0, 1, "--out", "seeds")
    expected, record = repr(pn.read_study("seeds")), result_in(Path("seeds"))
    kept = "folder", "seed", "test_bias", "weights_sha256"
    record["members"] = [{key: member[key] for key in kept} for member in record["members"]]
    del record["table"]
    Path("seeds/result.json").write_text(json.dumps(record))
    assert repr(pn.read_study("seeds")) == expected


def test_test_scores_that_are_no_numbers_by_name_are_refused():
    result = script.train(script.Settings()).result
    for scores in (0.5, {"name": "best"}, {"parts": {"a": 1}}, {1: 1}):
        with pytest.raises(TypeError, match="numbers or arrays by name"):
            pn.Outcome(result, test_scores=scores)


def test_what_is_no_finished_grid_is_not_read_as_one(grid):
    member = grid / "slope-1.0_optimizer.rate-0.1_seed-0"
    for folder, message in {"lost": "holds no runs", member: "pn.read_run"}.items():
        with pytest.raises(pn.RunError, match=message):
            pn.read_study(folder)
    succeed("--resume", "--out", member, "--steps", 6)
    with pytest.raises(pn.RunError, match="has not finished"):
        pn.read_study(grid)


def line(settings, **run):
    """Its test score is the sum of the settings that are whole numbers."""
    fields = vars(settings)
    result = script.train(script.Settings(steps=fields.get("steps", 2)), **run).result
    total = sum(value for value in fields.values() if isinstance(value, int))
    return pn.Outcome(result, test_scores={"total": total})


def settings_of(*points):
    kind = dataclasses.make_dataclass("Settings", [(name, object) for name in points[0]])
    return [kind(**point) for point in points]


def test_a_studys_settings_may_be_named_like_an_experiments_own_flags():
    settings = settings_of(*({"seed": n, "seeds": 10, "kernels": 100} for n in (1, 2)))
    pn.study(line, settings[:1], seeds=[0], run_dir="study")
    study = pn.study(line, settings, seeds=[0], run_dir="study")
    frame = pn.read_study("study").to_frame()
    assert frame.equals(study.to_frame())
    columns = ["settings.seed", "seeds", "kernels", "seed", "test_total"]
    assert frame[columns].to_numpy().tolist() == [[1, 10, 100, 0, 111], [2, 10, 100, 0, 112]]
    assert study.members[1].title == "settings.seed 2, seed 0"


def test_settings_that_are_stored_alike_or_that_the_first_lacks_are_not_averaged_together():
    others = [{"rule": rule} for rule in (None, script.Optimizer(1), script.Optimizer(2))]
    study = pn.study(line, settings_of(*others), seeds=[0])
    assert [row.count for row in study.table] == [1, 1, 1]
    points = {"f": lambda: 1, "clip": 1.0}, {"f": lambda: 2, "clip": np.inf}
    frame = pn.study(line, settings_of(*points), seeds=[0]).to_frame()
    assert (frame["f"].nunique(), list(frame["clip"])) == (2, [1, np.inf])


def test_a_study_of_lengths_lends_no_run_to_another_length_and_tells_of_runs_left_out():
    short, long = settings_of({"steps": 2}, {"steps": 4})
    pn.study(line, [short, long], seeds=[0], run_dir="study")
    [member] = pn.study(line, [long], seeds=[0], run_dir="study").members
    assert member.folder.name == "steps-4_seed-0"
    assert pn.read_run("study/steps-2_seed-0").finished_steps == 2
    with pytest.warns(UserWarning, match=r"an earlier or an unfinished grid \(1\)"):
        assert len(pn.read_study("study").members) == 1


def test_two_fits_that_share_one_run_are_told_so_at_each_try():
    def train(settings, **run):
        script.train(settings, **run)
        return script.train(script.Settings(slope=3.0), **run)

    for _ in range(2):
        with pytest.raises(pn.RunError, match=r"passes \*\*run to two fits"):
            pn.study(train, [script.Settings()], seeds=[0], run_dir="study")


def test_a_frame_without_pandas_says_what_to_install(whole_grid, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        pn.read_study(whole_grid[0]).to_frame()


def test_in_a_notebook_an_experiment_points_to_study(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/lib/ipykernel_launcher.py", "-f", "kernel.json"])
    with pytest.raises(RuntimeError, match=r"notebook.*pn\.study"):
        pn.experiment(script.train)


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (script.train, script.Settings(), "must be a list"),
        (script.train, [{"slope": 1}], "instances of one dataclass"),
        (script.train, [script.Settings()] * 2, "has a value twice"),
        (lambda settings, **run: None, [script.Settings()], "must return what pn.fit"),
        (lambda settings, **run: script.train(settings), [script.Settings()], r"all of \*\*run"),
    ],
)
def test_a_study_that_cannot_work_is_refused(train, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pn.study(train, settings, seeds=[0], run_dir="study")
    assert not Path("study").exists()
