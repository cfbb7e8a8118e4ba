import csv
import functools
import io
import types

import numpy as np
import optax
import pytest
from PIL import Image

import purenet as pn
from experiments import mnist_mlp, predict
from experiments._digits import fitted, to_digit_form
from experiments._trained import Trained
from experiments.recipes import RECIPES
from tests.experiments import running, scans
from tests.experiments.running import trained_in


@pytest.fixture(scope="module")
def sample():
    return pn.data.mnist_sample()


@pytest.fixture(scope="module")
def nearest(sample):
    """The label of the likest training digit: a classifier that forgives no shift or scale."""
    known = sample.train[0].reshape(-1, 784)
    known = known / np.linalg.norm(known, axis=1, keepdims=True)
    return lambda pictures: sample.train[1][(np.reshape(pictures, (-1, 784)) @ known.T).argmax(1)]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in a fresh folder, and gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return functools.partial(running.command, predict)


@pytest.fixture
def trained(monkeypatch):
    """Stands for any run. The first class's probability is the picture's mean."""

    def probabilities(pictures):
        run.seen += list(pictures)
        means = pictures.mean((1, 2, 3))
        return np.stack([means, 1 - means], 1)

    run = types.SimpleNamespace(classes=("light", "dark"), shape=(2, 3, 1), seen=[])
    run.mnist_form, run.probabilities, run.flags = False, probabilities, {}
    run.notes = {"scale": 255}
    run.profile = run.run = run
    monkeypatch.setattr(Trained, "load", lambda *_: run)
    return run


def save(name, picture):
    Image.fromarray(np.round(np.squeeze(picture) * 255).astype(np.uint8)).save(name, "png")
    return name


def table(text):
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.slow
@pytest.mark.parametrize("change", scans.CHANGES, ids=lambda change: change.__name__)
def test_accuracy_holds_for_digits_as_people_bring_them(sample, nearest, change):
    digits, labels = (part[:30] for part in sample.test)
    random = np.random.default_rng(0)
    formed = [to_digit_form(scans.scan(change, digit, random)) for digit in digits]
    assert (nearest(formed) == labels).sum() >= (nearest(digits) == labels).sum() - 2
    assert np.mean(formed) == pytest.approx(digits.mean(), rel=0.15)


@pytest.mark.slow
def test_a_trained_network_keeps_its_accuracy_only_with_the_digit_form(sample):
    """With -s, it prints the table of docs/predicting.md."""
    model, loss = RECIPES["pooled"].model, pn.losses.cross_entropy
    params = pn.fit(model, loss, optax.adam(1e-3), sample.train, batch_size=128, epochs=5).params
    digits, labels = (part[:500] for part in sample.test)

    def accuracy(pictures):
        return (pn.predict(model, params, np.float32(pictures)).argmax(1) == labels).mean()

    print(f"\nunchanged {(unchanged := accuracy(digits)):.1%}")
    for change in scans.CHANGES:
        random = np.random.default_rng(0)
        pictures = [scans.scan(change, digit, random) for digit in digits]
        formed = accuracy([to_digit_form(picture) for picture in pictures])
        plain = accuracy([fitted(picture, (28, 28, 1)) for picture in pictures])
        print(f"{change.__name__} {formed:.1%} {plain:.1%}")
        assert formed > unchanged - 0.03 > plain


def test_a_bar_is_fitted_in_twenty_pixels_and_centred():
    sheet = np.full((300, 900, 3), 0.8, np.float32)
    sheet[40:140, 700:720] = 0.2
    formed = to_digit_form(sheet)[..., 0]
    rows, columns = np.nonzero(formed > 0.5)
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1, formed.max(), formed[0, 0]) == (20, 4, 1, 0)
    np.testing.assert_allclose([rows.mean(), columns.mean()], 14, atol=0.5)


def test_a_one_cropped_to_its_stroke_is_found():
    stroke = np.tile(np.float32([0.9, 0.4, 0, 0, 0, 0.4, 0.9]), (40, 1))[..., None]
    assert (to_digit_form(stroke)[:, 14] > 0.5).sum() == 20


def test_digits_of_mnist_itself_are_not_touched(sample):
    digits = sample.test[0][:200]
    np.testing.assert_array_equal([to_digit_form(digit) for digit in digits], digits)


def test_blank_paper_has_no_digit():
    noise = np.random.default_rng(0).normal(0, 0.05, (90, 90, 1))
    ramp = np.linspace(0.6, 0.9, 90)[:, None]
    for paper in (np.zeros((28, 28, 1)), np.ones((1, 1, 3)), 0.7 + noise, ramp + noise / 5):
        assert to_digit_form(paper.astype(np.float32)) is None


@pytest.mark.slow
def test_a_real_run_reads_scans_and_tables_as_it_reads_its_test_set(command, sample):
    flags = (
        "--data sample --train-examples 300 --test-examples 4 --epochs 3 --batch-size 30 --out run"
    )
    running.succeed(mnist_mlp, *flags.split())
    digits = sample.test[0][:4]
    expected = trained_in("run").probabilities(digits)
    np.savetxt("rows.csv", np.round(digits.reshape(4, -1) * 255), "%d", ",")
    save("scan.png", scans.scan(scans.large_and_off_centre, digits[0], np.random.default_rng(0)))

    status, out, _ = command("run", "rows.csv", "scan.png", "--format", "csv")
    header, *rows, scan = table(out)
    assert (status, header) == (0, ["file", "row", "class", "confidence"])
    assert [row[:3] for row in rows] == [
        ["rows.csv", str(n + 1), str(p.argmax())] for n, p in enumerate(expected)
    ]
    np.testing.assert_allclose([float(row[3]) for row in rows], expected.max(1), atol=1e-5)
    assert scan[:3] == ["scan.png", "", rows[0][2]]


def test_other_runs_get_plain_resizing_and_channel_conversion(command, trained):
    save("red.png", np.ones((40, 90, 3)) * [1, 0, 0])
    assert command("run", "red.png", "--top", "5")[:2] == (
        0,
        "file     class  confidence  class_2  confidence_2\n"
        "red.png  dark       70.10%  light          29.90%\n",
    )
    trained.shape = (4, 4, 3)
    command("run", save("~grey.png", np.full((2, 2), 0.2)))
    np.testing.assert_allclose(trained.seen[1], np.full((4, 4, 3), 0.2), atol=1e-6)


@pytest.mark.parametrize(
    ("mnist_form", "choice", "corner"),
    [(True, "auto", 0), (False, "auto", 1), (False, "always", 0), (True, "never", 1)],
)
def test_the_run_or_the_flag_decides_on_the_digit_form(
    command, trained, sample, mnist_form, choice, corner
):
    trained.mnist_form, trained.shape = mnist_form, (28, 28, 1)
    command("run", save("dark.png", 1 - sample.test[0][0]), "--digit-form", choice)
    assert trained.seen[0][0, 0, 0] == corner


def test_a_table_takes_the_runs_shape_and_its_labels_are_passed_over(command, trained, tmp_path):
    (tmp_path / "a.csv").write_text("label,a,b,c,d,e,f\n1,0,51,102,153,204,255\n")
    assert command("run", "a.csv")[0] == 0
    np.testing.assert_allclose(trained.seen[0][..., 0], [[0, 0.2, 0.4], [0.6, 0.8, 1]], atol=1e-6)


def test_arrays_with_channels_first_or_of_one_picture_reach_the_model_whole(command, trained):
    picture = np.random.default_rng(0).random((5, 6, 3), np.float32)
    np.save("first.npy", np.moveaxis(picture, 2, 0)[None])
    np.save("one.npy", picture[..., 0])
    for file, expected in [("first.npy", picture), ("one.npy", picture[..., :1])]:
        trained.shape = expected.shape
        assert command("run", file)[0] == 0
        np.testing.assert_array_equal(trained.seen.pop(), expected)


@pytest.mark.parametrize(
    ("flags", "notes", "white"),
    [({}, {"scale": 255}, 255), ({"scale": 16}, {}, 16), ({"data": "mnist"}, {}, 255)],
)
def test_a_dark_row_has_the_runs_scale_alone_and_beside_a_bright_one(
    command, trained, tmp_path, flags, notes, white
):
    trained.flags, trained.notes = flags, notes
    (tmp_path / "alone.csv").write_text("0,1,0,1,1,0\n")
    (tmp_path / "beside.csv").write_text(f"0,1,0,1,1,0\n0,{white},0,0,0,0\n")
    assert command("run", "alone.csv", "beside.csv")[::2] == (0, "")
    np.testing.assert_allclose([row.max() for row in trained.seen], [1 / white, 1 / white, 1])


def test_rows_that_may_not_have_the_runs_scale_ask_for_theirs(command, trained, tmp_path):
    (tmp_path / "ones.csv").write_text("0,1,0,1,1,0\n")
    (tmp_path / "bytes.csv").write_text("0,1,0,1,1,255\n")
    for trained.notes, file in [({}, "ones.csv"), ({"scale": 1}, "bytes.csv")]:
        status, out, err = command("run", file)
        assert (status, out, "--scale" in err) == (2, "", True)
        assert command("run", file, "--scale", "255")[0] == 0
        assert trained.seen.pop()[0, 1, 0] == pytest.approx(1 / 255)


def test_a_flat_colour_row_is_read_as_the_runs_were_or_asks(command, trained, tmp_path):
    trained.shape, values = (2, 2, 3), np.arange(0, 240, 20)
    np.savetxt("a.csv", values[None], "%d", ",")
    assert "--shape 3x2x2" in command("run", "a.csv")[2]
    trained.flags = {"shape": "3x2x2", "transpose": True}
    assert command("run", "a.csv")[0] == 0
    np.testing.assert_allclose(trained.seen[0], values.reshape(3, 2, 2).T / 255, atol=1e-6)
    trained.flags = {}
    np.save("one.npy", values.reshape(2, 2, 3))
    assert command("run", "one.npy")[0] == 0
    np.testing.assert_allclose(trained.seen[1], values.reshape(2, 2, 3) / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ({}, "1,0,51,0,0,0,0\n0,0,255,0,0,0,0\n"),
        ({"label": "last"}, "0,51,0,0,0,0,1\n0,255,0,0,0,0,\n"),
        ({"label": "last"}, "0,51,0,0,0,0\n0,255,0,0,0,0\n"),
        ({"skip_lines": 1, "data": "a.csv"}, "2,6\n1,0,51,0,0,0,0\n0,0,255,0,0,0,0\n"),
        ({"skip_lines": 1, "data": "b.csv"}, "0,51,0,0,0,0\n0,255,0,0,0,0\n"),
    ],
)
def test_every_row_of_a_headerless_table_is_answered(command, trained, tmp_path, flags, text):
    trained.flags = flags
    (tmp_path / "a.csv").write_text(text)
    assert command("run", "a.csv")[0] == 0
    expected = [[0, 0.2, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0]]
    np.testing.assert_allclose(np.reshape(trained.seen, (-1, 6)), expected, atol=1e-6)


@pytest.mark.slow
def test_a_real_run_keeps_its_scale_and_answers_its_own_table(command, undrawn):
    pixels = np.random.default_rng(0).integers(0, 2, (20, 16))
    pixels[:, -1] = 0
    np.savetxt("own.csv", np.column_stack([np.arange(20) % 2, pixels]), "%d", ",")
    flags = ["--data", "own.csv", "--epochs", "1", "--batch-size", "14", "--out", "run"]
    running.succeed(mnist_mlp, *flags)
    expected = trained_in("run").probabilities(np.float32(pixels).reshape(20, 4, 4, 1))
    rows = table(command("run", "own.csv", "--format", "csv")[1])[1:]
    np.testing.assert_allclose([float(row[3]) for row in rows], expected.max(1), atol=1e-5)


def test_links_to_folders_are_followed_but_not_in_circles(command, trained, tmp_path):
    for name in ("scans", "more"):
        (tmp_path / name).mkdir()
        save(f"{name}/a.png", np.ones((2, 3)))
    (tmp_path / "scans/link").symlink_to(tmp_path / "more")
    (tmp_path / "more/back").symlink_to(tmp_path / "scans")
    status, out, _ = command("run", "scans", "--format", "csv")
    assert (status, [row[0] for row in table(out)[1:]]) == (0, ["scans/a.png", "scans/link/a.png"])


def test_a_sheet_on_a_dark_table_gives_the_digit_and_not_the_sheet(sample):
    for digit in sample.test[0][:3]:
        sheet = 0.8 - 0.7 * np.pad(np.kron(digit[..., 0], np.ones((2, 2))), 30)
        photo = np.pad(sheet, ((10, 30), (25, 15)), constant_values=0.2)[..., None]
        assert np.corrcoef(to_digit_form(photo).ravel(), digit.ravel())[0, 1] > 0.8


def test_what_the_model_saw_is_drawn_and_saved_but_over_no_file(command, trained):
    save("a.png", [[0, 1, 1], [0, 1, 0.2]])
    assert command("run", "a.png", "--show", "--seen", "seen.png")[1].endswith(
        "+---+\n| @+|\n+---+\n"
    )
    sheet = np.asarray(Image.open("seen.png"))
    np.testing.assert_array_equal(sheet[1:-1:28, 1:-1:28], [[0, 255, 255], [0, 255, 51]])
    status, _, err = command("run", "seen.png", "--seen", "a.png")
    assert (status, "never overwrites" in err, Image.open("a.png").size) == (2, True, (3, 2))


def test_bad_files_are_named_and_the_others_still_get_their_answers(
    command, trained, sample, tmp_path
):
    trained.mnist_form, trained.shape = True, (28, 28, 1)
    (tmp_path / "scans/.cache").mkdir(parents=True)
    for name in ("scans/cut.png", "scans/.cache/hidden.png", "scans/notes.txt"):
        (tmp_path / name).write_text("no picture")
    save("scans/blank.png", np.ones((9, 9)))
    save("scans/good.png", sample.test[0][0])
    status, out, err = command("run", "missing.csv", "scans", "--format", "csv")
    assert [row[::2] for row in table(out)[1:]] == [
        ["scans/blank.png", ""],
        ["scans/good.png", "dark"],
    ]
    assert (status, err.count("error: ")) == (2, 3)
    for part in ("missing.csv", "blank.png: found no digit", "cut.png: not a picture", "over 1 of"):
        assert part in err


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(command, trained):
    trained.classes = (" @SUM(A1);+1", "-1")
    files = [save(name, np.ones((2, 3))) for name in ("=1+1.png", '[red]"a,\x1b[2J\n.png')]
    rows = table(command("run", *files, "--format", "csv", "--top", "2")[1])
    assert [row[0] for row in rows[1:]] == ["'=1+1.png", '[red]"a,\\x1b[2J\\n.png']
    assert rows[1][2::2] == ["' @SUM(A1);'+1", "-1"]
    _, out, err = command("run", *files, "gone\x1b.png")
    assert '[red]"a,\\x1b[2J\\n.png' in out
    assert "gone\\x1b.png" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "a.png"], "nowhere"),
        (["run"], "at least one picture"),
        (["run", "a.png", "--top", "0"], "--top must be"),
        (["run", "a.png", "--show", "--format", "csv"], "use --seen"),
        (["run", "a.png", "--seen", "b.jpg"], ".png file"),
        (["run", "a.png", "--seen", "no/b.png"], "a folder that exists"),
    ],
)
def test_bad_arguments_get_a_message_and_no_output(command, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert message in err
