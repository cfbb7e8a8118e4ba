"""What a run shows of its flags and notes: no secret, no path, and no raw control character."""

import functools
import itertools
import json
from pathlib import Path

import optax
import pytest

import purenet as pn
from purenet.report import _plots
from tests.experiments import running
from tests.experiments.running import result_in, skip_drawing
from tests.program import sharing_script as script

command = functools.partial(running.command, script.__file__)
succeed = functools.partial(running.succeed, script.__file__)
URLS = ["s3://ada:hush1@bucket/x", "s3://ada:hush2@bucket/x", "s3://ada:hush3@bucket/x"]


@pytest.fixture(autouse=True)
def _undrawn_and_elsewhere(tmp_path, monkeypatch):
    skip_drawing(monkeypatch)
    monkeypatch.chdir(tmp_path)


def shown(folder="."):
    """The names of all files, and the text of those that are passed on."""
    paths = list(Path(folder).rglob("*"))
    texts = [p.read_text("utf-8") for p in paths if p.name in ("report.html", "result.json")]
    return "\n".join([*map(str, paths), *texts])


def flags_by_folder(folder, name):
    runs = (path.parent for path in Path(folder).glob("*/manifest.json"))
    return {run.name: pn.read_run(run).notes["flags"][name] for run in runs}


def test_secrets_are_shown_nowhere_and_a_resume_and_a_replay_still_get_them():
    flags = ["--source", URLS[0], "--mirror", URLS[1], "--hub.api-key", "hush", "--token", "hush"]
    output = succeed(*flags, "--out", "run")
    output += succeed("--resume", "--out", "run", "--epochs", 2)
    output += succeed("--replay", "run", "--out", "again")
    status, _, errors = command("--resume", "--out", "run", "--token", "other")
    assert (status, ": identical" in output, "had --token '***'" in errors) == (2, True, True)
    assert "hush" not in output + errors + shown()
    result = result_in(Path("again"))
    assert result["lengths"] == [len(URLS[0]), 4, 4]
    settings = [result["settings"][name] for name in ("source", "max_tokens", "tokenizer")]
    assert settings == ["s3://***@bucket/x", 7, "gpt2"]


@pytest.mark.parametrize(
    "flags", [["--sorce", URLS[0]], ["--epochs", URLS[0]], ["--tokn=hush"], ["--tokn", "hush"]]
)
def test_the_error_for_a_bad_flag_holds_no_secret(flags):
    status, output, errors = command(*flags)
    assert (status, flags[0][:6] in errors, "hush" in output + errors) == (2, True, False)


@pytest.mark.slow
def test_members_that_differ_only_in_a_secret_keep_their_own_runs_as_the_grid_grows():
    output = succeed("--source", *URLS[:2], "--out", "grid")
    before = flags_by_folder("grid", "source")
    output += succeed("--resume", "--out", "grid", "--source", *URLS[::-1])
    after = flags_by_folder("grid", "source")
    assert (before.items() < after.items(), sorted(after.values())) == (True, URLS)
    output += succeed("--replay", "grid", "--out", "again")
    assert output.count(": identical") == 3
    assert "hush" not in output + shown()


def test_a_study_of_secrets_reads_back_with_a_row_for_each_and_shows_none():
    settings = [script.Settings(token=f"hush{n}", source=URLS[n]) for n in range(2)]
    study = pn.study(script.train, settings, seeds=[0], run_dir="study")
    found = [pn.read_study("study")]
    record = result_in(Path("study"))
    for row, one in zip(record["table"], settings, strict=True):  # As purenet 0.2 wrote it.
        row["settings"] = {"source": one.source, "token": one.token}
    Path("study/result.json").write_text(json.dumps(record))
    found.append(pn.read_study(Path("study").rename("moved")))
    for each in found:
        assert (repr(each), each.to_frame().equals(study.to_frame())) == (repr(study), True)
        assert "hush" not in f"{each.members} {each.table} {each._repr_html_()} {each.to_frame()}"


def test_a_study_with_other_secrets_takes_no_run_of_the_earlier_ones():
    for tokens in (["hush1", "hush2"], ["hush3", "hush2"]):
        settings = [script.Settings(token=token) for token in tokens]
        table = repr(pn.study(script.train, settings, seeds=[0], run_dir="study"))
    assert sorted(flags_by_folder("study", "token").values()) == ["hush1", "hush2", "hush3"]
    assert "hush" not in table + shown()
    with pytest.raises(ValueError, match=r"a value twice(?!.*hush)"):
        pn.study(script.train, settings * 2, seeds=[0])


def test_a_grid_whose_folders_spell_secrets_replays_and_loses_those_names_at_a_resume():
    succeed("--token", "hush1", "hush2", "--out", "grid")
    for name, token in flags_by_folder("grid", "token").items():
        Path("grid", name).rename(f"grid/token-{token}_seed-0")  # As purenet 0.2 named it.
    output = succeed("--replay", "grid", "--out", "again")
    assert output.count(": identical") == 2
    output += succeed("--resume", "--out", "grid", "--epochs", 2)
    assert [len(pn.read_run(run).manifest["resumes"]) for run in Path("grid").glob("*/")] == [1, 1]
    assert "hush" not in output + shown()


def test_a_sweep_resumes_the_runs_whose_folders_spell_a_secret(capsys):
    def sweep(epochs):
        problem = script.MODEL, pn.losses.cross_entropy, lambda source: optax.sgd(1), script.DATA
        options = {"batch_size": 2, "run_dir": "sweep", "resume": True, "progress": True}
        return pn.sweep(
            *problem, seeds=[0], hyperparams={"source": URLS[:2]}, epochs=epochs, **options
        )

    for number, member in enumerate(sweep(1).members, 1):
        member.folder.rename(f"sweep/source-s3-ada-hush{number}-bucket-x_seed-0")
    longer = sweep(2)
    assert [len(pn.read_run(m.folder).manifest["resumes"]) for m in longer.members] == [1, 1]
    assert "hush" not in repr(longer) + shown() + "".join(capsys.readouterr())


def test_a_newline_in_a_grids_value_is_spelled_out():
    output = succeed("--tokenizer", "a\nb", "c\x1b[2J", "--out", "grid")
    errors = command("--resume", "--out", "grid", "--tokenizer", "d")[2]
    for text in (output, errors, shown("grid")):
        assert (r"a\nb" in text, "a\nb" in text, "\x1b" in text) == (True, False, False)
    assert sorted(flags_by_folder("grid", "tokenizer")) == [
        "tokenizer-a-b_seed-0",
        "tokenizer-c-2J_seed-0",
    ]


@pytest.mark.parametrize(
    "classes", [["/c/en/cat", "/c/fr/cat"], ["/Arts & Crafts/Film and TV", "/person"]]
)
def test_classes_that_look_like_paths_stay_whole_beside_paths_that_are_cut(classes, tmp_path):
    notes = {"classes": classes, "data": "/c/ada/scans", "auth": {"user": "hush"}}
    script.train(script.Settings(), run_dir="run", notes=notes)
    pages = [pn.write_report("run").read_text("utf-8")]
    pn.study(
        lambda settings, **run: pn.Outcome(
            script.train(settings, **run).result,
            details={"best": classes[0]},
            model=script.MODEL,
            data=script.DATA,
            classes=classes,
        ),
        [script.Settings(mirror=Path("/c/ada/scans"))],
        seeds=[0],
        run_dir="study",
    )
    pages.append(Path("study/seed-0/report.html").read_text("utf-8"))
    for page in pages:
        assert all(name.replace("&", "&amp;") in page for name in classes)
        assert (".../scans" in page, "/ada" in page, "hush" in page) == (True, False, False)
    assert result_in(Path("study/seed-0"))["best"] == classes[0]

    paths = [str(tmp_path / "cat"), "/home/ada/dog"]
    page = pn.write_report("run", script.MODEL, script.DATA, classes=paths).read_text("utf-8")
    assert (tmp_path.name in page, "/ada" in page, ".../dog" in page) == (False, False, True)


def test_the_title_of_the_curves_holds_no_secret(monkeypatch):
    titles = []
    monkeypatch.setattr("purenet.report.panels", _plots.panels)
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig",
        lambda figure, *_, **__: titles.append(figure.get_suptitle()),
    )
    succeed("--source", URLS[0], "--out", "run")
    assert titles[0].endswith("s3://***@bucket/x")


def test_choices_of_every_kind_are_axes(monkeypatch):
    def train(s: script.Settings, **run):
        found.add((s.act, s.norm, s.bits, s.hub.side, s.hub.cache, s.hub.user))
        raise pn.NonFiniteLossError("at step 1")

    found = set()
    flags = "--norm None layer --bits -1 8 --hub.side LEFT RIGHT --hub.cache off /a --hub.user a b"
    monkeypatch.setattr("sys.argv", ["", "--act", "relu", "gelu", *flags.split()])
    with pytest.raises(SystemExit):
        pn.experiment(train)
    named = {(*first, side.name, cache, user) for *first, side, cache, user in found}
    axes = ["relu", "gelu"], [None, "layer"], [-1, 8], ["LEFT", "RIGHT"], ["off", Path("/a")], "ab"
    assert named == set(itertools.product(*axes))
