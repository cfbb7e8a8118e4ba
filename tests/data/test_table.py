import gzip

import numpy as np
import pytest

from purenet.data import load
from purenet.data.readers import _csv, _pixel_table
from tests.data.loading import assert_examples, refusal, write, zipped

pytestmark = pytest.mark.filterwarnings("error")
HEADER, ROWS = "label,p0,p1,p2,p3\n", "7,0,255,0,109\n3,0,1,2,0\n"
CLEAN = HEADER + ROWS
PIXELS, LABELS = [[[0, 255], [0, 109]], [[0, 1], [2, 0]]], [7, 3]
UNLABELLED = "0,255,0,109\n0,1,2,0\n"
FRACTIONS = f"7,0,1.0,0,{109 / 255}\n3,0,{1 / 255},{2 / 255},0\n"


def each_line(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


ORDINARY = {
    "header": CLEAN,
    "no header": ROWS,
    "BOM": "\ufeff" + CLEAN,
    "BOM and no header": "\ufeff" + ROWS,
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no BOM": ROWS.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "tabs": ROWS.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "aligned with spaces": each_line(lambda line: "".join(f"{c:>7}" for c in line.split(","))),
    "numpy.savetxt": "# "
    + HEADER
    + each_line(lambda line: ",".join(f"{int(c):.18e}" for c in line.split(",")), ROWS),
    "title": 'My digits\n"Saved in May, 2024"\n\n' + CLEAN,
    "padded title and no header": "My digits,,,,\n,,,,\n" + ROWS,
    "title in Windows's encoding": "Données\n".encode("cp1252") + CLEAN.encode(),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "spaces": each_line(lambda line: f" {line.replace(',', ' , ')} "),
    "spaces around quotes": each_line(lambda line: '"' + line.replace(",", '" , "') + '" '),
    "capitals": CLEAN.upper(),
    "empty rows": "\n" + each_line(lambda line: line + "\n\n,,,,\n  "),
    "separator at the end": each_line(lambda line: line + ","),
    "margin": each_line(lambda line: ",," + line),
    "pandas's index": ",label,p0,p1,p2,p3\n41,7,0,255,0,109\n5,3,0,1,2,0\n",
    "R's index": HEADER + '"1",7,0,255,0,109\n"2",3,0,1,2,0\n',
    "index with no header": "1,7,0,255,0,109\n2,3,0,1,2,0\n",
    "notes over two lines": 'Id,label,p0,p1,p2,p3,Notes\na,7,0,255,0,109,"x\n\ny"\nb,3,0,1,2,0,\n',
    "label last": "p0,p1,p2,p3,Class\n0,255,0,109,7\n0,1,2,0,3\n",
    "label in German": "p0,p1,p2,p3,Ziffer\n0,255,0,109,7\n0,1,2,0,3\n",
    "numbered columns": "0,1,2,3,target\n0,255,0,109,7\n0,1,2,0,3\n",
    "columns numbered in steps": "target,10,20,30,40\n" + ROWS,
    "columns sorted as text": "label,p10,p11,p8,p9\n7,0,109,0,255\n3,2,0,0,1\n",
    "rows and columns sorted as text": "label,10x10,10x9,9x10,9x9\n7,109,0,255,0\n3,0,2,1,0\n",
    "0 to 1": HEADER + FRACTIONS,
    "decimal commas": FRACTIONS.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_line(lambda line: '"' + line.replace(",", ',0","') + ',0"', ROWS),
    "gzip": gzip.compress(CLEAN.encode()),
    "zip": zipped({"folder/digits.csv": CLEAN, "__MACOSX/folder/._digits.csv": "x"}),
}
# The file, what the message says, and the option that it names.
DAMAGED = {
    "256": (HEADER + ROWS.replace("255", "256"), "line 2, column 3 ('p1') holds 256", "scale"),
    "negative": (ROWS.replace(",2,", ",-2,"), "line 2, column 4 holds -2", None),
    "empty cell": (
        "T\n\n" + CLEAN + "1,0,,0,0\n",
        "line 6, column 3 ('p1'): the cell is empty",
        None,
    ),
    "empty cell on top": ("1,0,,0,0\n" + ROWS, "line 1, column 3: the cell is empty", None),
    "word": (ROWS + "1,0,0,x,0\n", "line 3, column 4: 'x' is not a number", "ignore"),
    "word on top": ("1,0,0,x,0\n" + ROWS, "line 1, column 4: 'x' is not a number", "ignore"),
    "hexadecimal": (ROWS + "1,0,0,0x10,0\n", "'0x10' is not a number", "ignore"),
    "NaN": (CLEAN + "1,0,0,nan,0\n", "line 4, column 4 ('p2') holds nan", None),
    "row of NaN on top": ("a,nan,nan,nan,nan\n" + ROWS, "a header or an example", "header"),
    "both scales": (FRACTIONS + "1,0,200,0,0\n", "line 3, column 3 holds 200", "scale"),
    "cut short": (CLEAN + "1,0,0", "line 4: the other rows have 5 cells, but it has 3", None),
    "short row on top": ("1,0\n" + ROWS, "line 1: the other rows have 5 cells", "skip_lines"),
    "long row": (
        CLEAN + "1,0,0,0,0,0\n",
        "line 4: the other rows have 5 cells, but it has 6",
        None,
    ),
    "open quote": (CLEAN + '1,0,0,0,"5', "line 4 has a stray quote", None),
    "header again": (CLEAN + CLEAN, "line 4, column 2 ('p0'): 'p0' is not a number", "ignore"),
    "short header": ("label,p0,p1\n" + ROWS, "line 1 has 3 cells", None),
    "only a header": (HEADER, "has no rows of pixels", "skip_lines"),
    "no label": (CLEAN + ",0,0,0,0\n", "line 4, column 1 ('label'): the label is missing", None),
    "label 1.7": (CLEAN + "1.7,0,0,0,0\n", "'1.7' is no whole number", "label"),
    "totals": (
        CLEAN + "Total,0,0,2,9\n",
        "line 4, column 1 ('label'): the label 'Total'",
        "classes",
    ),
    "many unknown": (CLEAN + "NA,0,0,0,0\n" * 5, "line 4, column 1 ('label')", "classes"),
    "-1 for unknown": (CLEAN + "-1,0,0,0,0\n" * 5, "line 4, column 1 ('label')", "classes"),
    "two spellings": (HEADER + "cat,0,0,0,0\nCat,0,0,0,0\n", "only in letter case", "classes"),
    "last column blank": ("7,0,255,0,\n3,0,1,2,\n", "column 5 is empty", "label"),
    "empty": ("", "it is empty", None),
    "web page": ("<!DOCTYPE html>", "HTML", None),
    "zeros": (CLEAN + "\0" * 9, "line 4 has a zero byte", None),
    "half a UTF-16 letter": (CLEAN.encode("utf-16")[:-1], "not utf-16 text", "encoding"),
    "gzip cut short": (gzip.compress(CLEAN.encode())[:-9], "cut short", None),
    "Excel": (zipped({"xl/workbook.xml": "<a/>"}), "Save it as CSV", None),
}
# The file, and the option that makes it read as the clean one.
AMBIGUOUS = {
    "label last": ("0,255,0,109,7\n0,1,2,0,3\n", "label", "last"),
    "two labels": ("class,label,p0,p1,p2,p3\n1,7,0,255,0,109\n2,3,0,1,2,0\n", "label", "LABEL"),
    "two odd names": ("a,b,p0,p1,p2,p3\n1,7,0,255,0,109\n2,3,0,1,2,0\n", "label", 2),
    "numbered columns": ("0,1,2,3,4\n" + ROWS, "header", True),
    "counts on top": ("2,4\n" + ROWS, "skip_lines", 1),
    "16 bits": ("7,0,65535,0,28013\n3,0,257,514,0\n", "scale", 65535),
}


@pytest.fixture(params=["pyarrow", "csv"])
def parser(request, monkeypatch):
    """The two must agree, since the one takes over from the other in the middle of a file."""
    if request.param == "csv":
        monkeypatch.setattr(_pixel_table, "_WIDEST_FOR_ARROW", 0)


def table_of(*columns):
    return "".join(",".join(map(str, row)) + "\n" for row in np.column_stack(columns))


@pytest.mark.parametrize("form", ORDINARY)
def test_an_ordinary_table_gives_the_arrays_of_a_clean_one(root, parser, form):
    data = load(write(root / "digits.csv", ORDINARY[form]))
    assert_examples(data.train, PIXELS, LABELS)
    assert (data.test, data.classes) == (None, tuple("01234567"))


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_table_is_refused_with_the_place_and_the_cause(root, damage):
    contents, cause, option = DAMAGED[damage]
    assert cause in refusal(write(root / "digits.csv", contents), option)


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_an_ambiguous_table_names_the_option_that_settles_it(root, form):
    contents, option, value = AMBIGUOUS[form]
    refusal(path := write(root / "digits.csv", contents), option)
    assert_examples(load(path, **{option: value}).train, PIXELS, LABELS)


@pytest.mark.parametrize("text", [UNLABELLED, "p0,p1,p2,p3\n" + UNLABELLED])
def test_a_table_with_no_labels_gives_inputs_only(root, text):
    data = load(write(root / "digits.csv", text))
    assert_examples(data.train, PIXELS, None)
    assert data.classes == ()


@pytest.mark.parametrize("header", [HEADER, "label,0,1,2,3\n", ",label,p0,p1,p2,p3\n"])
@pytest.mark.parametrize(
    "title",
    [
        *("2024", "Export,2024,12", "2024,,,", "Export,2024,12,,", "2024\n12\n31\n1,2"),
        *("Handwriting study, Class, 4b", "Study, Class, 4b, Room 2, May", "1,2,3"),
        *("<draft> digits", "<html> export", "P1", "PAR1 study", "GIF89a", "a;b;c;d;e;f"),
    ],
)
def test_a_title_above_the_header_changes_nothing(root, title, header):
    rows = each_line(lambda line: "5," + line, ROWS) if header[0] == "," else ROWS
    data = load(write(root / "digits.csv", f"{title}\n{header}{rows}"))
    assert_examples(data.train, PIXELS, LABELS)


def test_a_title_is_not_taken_for_a_header_of_plain_names(root):
    path = write(
        root / "a.csv", "Study, Class, 4b,,\nlabel,a,b,c,d\ncat,0,255,0,109\ndog,0,1,2,0\n"
    )
    assert_examples(load(path, shape=2).train, PIXELS, [0, 1])


def test_an_example_above_a_header_is_no_title(root):
    assert "line 3" in refusal(write(root / "a.csv", ROWS + CLEAN), "ignore")


@pytest.mark.parametrize(
    "header", ["age,weight,height,pulse,target", "x1,x2,x3,x4,y", "age,bmi,s1,s2,outcome"]
)
def test_columns_that_are_not_named_as_pixels_are_pictures_only_with_a_shape(root, header):
    path = write(root / "a.csv", f"{header}\n0,255,0,109,7\n0,1,2,0,3\n")
    assert "arrays or pandas frames" in refusal(path, "shape")
    assert "arrays or pandas frames" in refusal(path, "shape", label="last")
    assert_examples(load(path, shape=2, label="last").train, PIXELS, LABELS)


@pytest.mark.parametrize("name", ["V{}", "pixel_0_{}", "feature {}"])
def test_a_long_numbered_series_is_pixels_whatever_its_name(root, name):
    pixels = np.arange(128).reshape(2, 64)
    text = table_of(["label"], [list(map(name.format, range(64)))]) + table_of(LABELS, pixels)
    assert_examples(load(write(root / "a.csv", text)).train, pixels.reshape(2, 8, 8), LABELS)


@pytest.mark.parametrize(
    ("labels", "stray"),
    [
        *(
            (["cat", "dog"], stray)
            for stray in ("NA", "na", "Total", "None", "?", "-1", "Cat", "cat.")
        ),
        *((list("0123456789"), stray) for stray in ("9999", "99", "255", "99999", "-999")),
        *((["cat", "dog"], stray) for stray in ("Total:", "Mean value", "N.A", "\\N")),
        (["a", "b"], "NA"),
        (["sea lion", "dog"], "sea_lion"),
    ],
)
def test_a_label_unlike_the_rest_is_a_class_only_if_it_is_listed(root, labels, stray):
    classes = [*labels, stray]
    path = write(root / "a.csv", HEADER + "".join(f"{c},0,0,0,255\n" for c in labels * 3 + [stray]))
    assert repr(stray) in refusal(path, "classes")
    data = load(path, classes=classes)
    assert [data.classes[label] for label in data.train[1]] == labels * 3 + [stray]


@pytest.mark.parametrize(
    "labels", ["ki na o su", "+ - 0 1 2 ? x", "A B a b", "0 255", "3 8", "65 66 67", "3 500 900"]
)
def test_syllables_symbols_and_sparse_numbers_are_classes(root, labels):
    rows = "".join(f"{label},0,0,0,255\n" for label in labels.split())
    data = load(write(root / "a.csv", HEADER + rows))
    assert [data.classes[label] for label in data.train[1]] == labels.split()


@pytest.mark.parametrize("labels", ["good average bad", "none mild severe", "target background"])
@pytest.mark.parametrize("header", [HEADER, ""])
def test_a_word_that_labels_its_share_of_the_rows_is_a_class(root, labels, header):
    rows = "".join(f"{label},0,0,0,255\n" for label in labels.split() * 4)
    data = load(write(root / "a.csv", header + rows))
    assert [data.classes[label] for label in data.train[1]] == labels.split() * 4
    assert "'NA'" in refusal(write(root / "a.csv", header + rows + "NA,0,0,0,0\n" * 4), "classes")


def test_a_name_that_only_the_test_table_has_is_refused(root):
    write(root / "train.csv", HEADER + "cat,0,0,0,255\ndog,0,0,0,255\n")
    write(root / "test.csv", HEADER + "dog,0,0,0,255\ncats,0,0,0,255\n")
    assert "test.csv, line 3" in refusal(root, "classes")
    assert load(root, classes="cat,dog,cats").test[1].tolist() == [1, 2]


def test_labels_can_be_left_out(root):
    assert_examples(load(write(root / "c.csv", ROWS), label="none").train, PIXELS, None)
    assert_examples(load(write(root / "a.csv", CLEAN), label="none").train, PIXELS, None)
    assert_examples(load(write(root / "b.csv", ROWS), label="none", ignore=1).train, PIXELS, None)


def test_the_source_tells_of_every_guess_and_everything_left_out(root):
    source = load(write(root / "a.csv", "Title\n1,7,0,255,0,109\n2,3,0,1,2,0\n")).source
    assert "rows from line 2, below a title; labels from column 2; without column 1" in source


def test_a_few_rows_whose_two_ends_look_alike_ask_for_the_label(root):
    path = write(root / "a.csv", "2,0,255,9,1\n1,7,200,0,0\n")
    refusal(path, "label")
    assert load(path, label="last").train[1].tolist() == [1, 0]


@pytest.mark.parametrize("corners", ["black", "nearly black", "any"])
def test_with_no_header_labels_are_found_first_and_asked_for_last(root, corners):
    random = np.random.default_rng(0)
    pixels, labels = random.integers(0, 256, (60, 9)), np.sort(random.integers(0, 10, 60))
    if corners != "any":
        pixels[:, [0, -1]] = 0
        pixels[::30, [0, -1]] = 3 * (corners == "nearly black")
    first = write(root / "a.csv", table_of(labels, pixels))
    assert_examples(load(first).train, pixels.reshape(-1, 3, 3), labels)
    refusal(write(root / "b.csv", table_of(pixels, labels)), "label")
    assert "index" in refusal(write(root / "c.csv", table_of(np.arange(60), pixels)), "label")


def test_a_row_that_counts_past_255_is_a_header(root):
    pixels = np.arange(2 * 784).reshape(2, 784) % 256
    text = table_of([range(785)]) + table_of([7, 3], pixels * (np.arange(784) < 783))
    assert load(write(root / "a.csv", text)).train[1].tolist() == [7, 3]


def test_text_labels_become_classes_in_natural_order(root, parser):
    text = '0,0,0,9,"size 10"\n0,0,0,9, size 2\n0,0,0,9,"a, b"\n'
    data = load(write(root / "a.csv", text))
    assert (data.classes, data.train[1].tolist()) == (("a, b", "size 2", "size 10"), [2, 1, 0])


@pytest.mark.parametrize("codes", [("-1", "1"), ("5", "4000000000")])
def test_numbers_that_are_no_indices_become_names(root, codes):
    data = load(write(root / "a.csv", HEADER + f"{codes[1]},0,0,0,0\n{codes[0]},0,0,0,0\n"))
    assert (data.classes, data.train[1].tolist()) == (codes, [1, 0])


def test_classes_orders_names_and_limits_the_labels(root):
    path = write(root / "a.csv", CLEAN)
    assert load(path, classes="7,5,3").train[1].tolist() == [0, 2]
    assert load(path, classes=list("abcdefgh")).train[1].tolist() == LABELS
    assert "line 3" in refusal(path, "classes", classes=["7"])
    assert load(write(path, CLEAN + "x,0,0,0,0\n"), classes="3,7,x").train[1].tolist() == [1, 0, 2]


def test_a_label_in_another_encoding_asks_for_it(root):
    path = write(root / "a.csv", (HEADER + "café,0,0,0,0\n").encode("cp1252"))
    assert "line 2" in refusal(path, "encoding")
    assert load(path, encoding="cp1252").classes == ("café",)


def test_a_thousands_separator_is_not_taken_for_a_decimal_mark(root):
    assert "thousands" in refusal(write(root / "a.csv", "7;0;65.535;0;9\n"), scale=65535)


def test_a_colour_row_is_read_in_the_order_that_shape_gives(root):
    values = np.arange(0, 240, 10).reshape(2, 12)
    path = write(
        root / "a.csv",
        "label," + table_of([[f"p{i}" for i in range(12)]]) + table_of(LABELS, values),
    )
    assert "`shape=(3, 2, 2)`" in refusal(path, "shape")
    assert_examples(load(path, shape=(2, 2, 3)).train, values.reshape(2, 2, 2, 3), LABELS)
    planes = values.reshape(2, 3, 2, 2).transpose(0, 2, 3, 1)
    assert_examples(load(path, shape="3x2x2").train, planes, LABELS)


def test_blocks_join_up_and_a_late_fault_has_its_own_line(root, monkeypatch):
    monkeypatch.setattr(_csv, "_BLOCK_LINES", 7)
    pixels = np.random.default_rng(0).integers(0, 256, (100, 4))
    lines = (HEADER + table_of(np.arange(100) % 10, pixels)).splitlines()
    lines[50] += ","  # Only the csv module takes this block.
    path = write(root / "a.csv", "\n\n".join(lines))
    assert_examples(load(path).train, pixels.reshape(-1, 2, 2), np.arange(100) % 10)
    lines[90] = "1,0,300,0,0"
    assert "line 181, column 3" in refusal(write(path, "\n\n".join(lines)), "scale")


def test_a_margin_that_fills_further_down_is_refused(root):
    path = write(root / "a.csv", HEADER + "7,0,0,0,0,\n" * 50 + "7,0,0,0,0,5\n")
    assert "line 52, column 6" in refusal(path)


@pytest.mark.parametrize("options", [{}, {"label": "label"}, {"label": "first"}])
@pytest.mark.parametrize("as_zip", [False, True])
def test_a_kaggle_test_table_with_no_labels_is_kept_apart(root, as_zip, options):
    files = {
        "train.csv": CLEAN,
        "test.csv": "p0,p1,p2,p3\n" + UNLABELLED,
        "sample_submission.csv": "ImageId,Label\n1,0\n",
    }
    for name, contents in ({"contest.zip": zipped(files)} if as_zip else files).items():
        write(root / name, contents)
    data = load(root, **options)
    assert_examples(data.train, PIXELS, LABELS)
    assert_examples((data.unlabelled, data.test), PIXELS, None)
    assert "2 more pictures have no labels" in data.source


def test_another_column_of_a_test_table_is_not_taken_for_its_labels(root):
    write(root / "train.csv", CLEAN)
    write(root / "test.csv", CLEAN.replace("label", "Class"))
    assert load(root).test[1].tolist() == LABELS
    write(root / "test.csv", CLEAN.replace("label", "writer"))
    assert '`label="label"`' in refusal(root, "label")
    data = load(root, label="label")
    assert_examples((data.unlabelled, data.test), PIXELS, None)


def test_the_test_rows_of_a_table_are_not_trained_on_unasked(root):
    text = "Split," + HEADER + each_line(lambda line: "train," + line, ROWS * 30)
    assert len(load(write(root / "a.csv", text)).train[1]) == 60
    path = write(root / "a.csv", text + "test,7,0,0,0,0\n")
    assert "into test, train" in refusal(path, "ignore")
    assert len(load(path, ignore="Split").train[1]) == 61


def test_two_tables_share_their_classes(root):
    write(root / "mnist_train.csv", CLEAN)
    write(root / "mnist_test.tsv", HEADER.replace(",", "\t") + "9\t0\t2\t0\t0\n")
    write(root / "other.csv", CLEAN)
    with pytest.warns(UserWarning, match="other.csv"):
        data = load(root)
    assert_examples(data.test, [[[0, 2], [0, 0]]], [9])
    assert len(data.classes) == 10


def test_kaggles_previews_copies_and_zips_do_no_harm(root):
    for name in ("train.csv", "train/train.csv"):
        write(root / "signs" / name, CLEAN + ROWS * 9)
    for name in "abc":
        write(root / "signs" / f"{name}.png", "preview")
    assert load(root / "signs").train[1].tolist() == LABELS * 10
    write(root / "contest" / "train.csv.zip", zipped({"train.csv": CLEAN}))
    write(root / "contest" / "sample_submission.csv", "ImageId,Label\n1,0\n")
    assert_examples(load(root / "contest").train, PIXELS, LABELS)


def test_emnist_as_a_table_is_upright_and_its_letters_start_at_a(root):
    data = load(write(root / "emnist-letters-train.csv", ROWS))
    assert_examples(data.train, np.swapaxes(PIXELS, 1, 2), [6, 2])
    assert [data.classes[label] for label in data.train[1]] == ["g", "c"]


def test_a_comma_in_a_label_is_a_decimal_mark_only_if_another_label_shows_it(root):
    path = write(root / "a.csv", HEADER + '"1,000",0,0,0,9\n5,0,0,0,9\n')
    assert "line 2" in refusal(path, "classes")
    assert load(path, classes=["5", "1,000"]).train[1].tolist() == [1, 0]
    write(path, HEADER + '"1,000",0,0,0,9\n"0,000",0,0,0,9\n')
    assert load(path).train[1].tolist() == [1, 0]
