"""What files' names say: their kind, their split, pictures or labels, and their set."""

import hashlib
import re
import warnings
from collections import defaultdict
from typing import NamedTuple

from purenet.data._errors import DataError, listed
from purenet.data._options import Options
from purenet.data.readers._files import ARCHIVES, File
from purenet.data.readers._idx import read_idx
from purenet.data.readers._picture import SUFFIXES
from purenet.data.readers._stream import opened
from purenet.data.readers._table._layout import find_layout, numbered_series
from purenet.data.readers._table._lines import blocks_of_lines

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset", "trainingset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "t10k"], "test"),
}
_LABELS = {"y", "label", "labels", "target", "targets", "idx1", "idx2"}
_IMAGES = {"x", "image", "images", "img", "imgs", "pictures", "inputs", "features", "data", "idx3"}
_FILLERS = {"ubyte", "int", "idx", "gz", "zip", "npy", "npz", "csv", "tsv", "raw", "set"}
_KNOWN = {*_SPLITS, *_LABELS, *_IMAGES, *_FILLERS, "txt"}
_PAIRED = re.compile(  # Words for what a picture is paired with.
    r"(mask|label|annotation|gt|(?:ground)?truth|seg|segmentation|depth|noisy|lr|hr|input|output)s?"
)
CIFAR_10, CIFAR_PIXELS = r"data_batch_[0-9]+\.|test_batch\.", 3 * 32 * 32
_PACKED = {*ARCHIVES, ".7z", ".rar", ".parquet", ".h5", ".mat", ".pkl", ".xls", ".xlsx"}
_DOCUMENTS = re.compile(
    r"(?i)(readme|licen[cs]e|notice|citation)(\.txt|\.cff)?|.*\.(md|py|ipynb|r|sh|log|ya?ml)"
    r"|(?=.*sample).*submission.*\.csv(\..*)?"
)
_SUBMISSION = re.compile(r"(?i).*submission.*\.csv(\..*)?")
_OF_A_RUN = {"manifest.json", "metrics.jsonl", "result.json", "curves.png", "report.html"}
_OF_ANY_EXPORT = {"manifest.json", "result.json"}  # Tools for labelling write these too.


class Name(NamedTuple):
    """What a path says. `emnist-letters-test-labels` has the set ("emnist", "letters")."""

    set: tuple[str, ...]  # The words that name no split, contents or format.
    split: str | None
    contents: str | None  # "images" or "labels"


def without_documents(files: list[File]) -> list[File]:
    """Leaves out READMEs, licences, code, a contest's submissions, and the folders of runs."""
    files = [file for file in files if not _DOCUMENTS.fullmatch(file.parts[-1])]
    submissions = set(filter(_is_submission, files))
    if not any(split_of(file.parts[-1]) == "train" for file in submissions):  # Else a set's name.
        files = [file for file in files if file not in submissions]
    signs = defaultdict(set)
    for file in (file for file in files if file.parts[1:] and file.parts[-1] in _OF_A_RUN):
        signs[file.parts[:-1]].add(file.parts[-1])
    own = {(*folder, name) for folder in signs if len(signs[folder]) > 1 for name in signs[folder]}
    runs = {path[:-1] for path in own if path[-1] not in _OF_ANY_EXPORT}
    return [file for file in files if file.parts not in own and file.parts[:-1] not in runs]


def check_no_data_is_left_out(
    files: list[File], wanted: list[File], options: Options, *, has_labels: bool
) -> None:
    """A name only suggests that a file holds predictions, or that a folder is just a run's."""
    kept = set(wanted)
    has_folders = any(file.parts[1:] and kind_by_name(file) == "pictures" for file in wanted)

    def is_data(file: File) -> bool:
        if (kind := kind_by_name(file)) == "pictures":
            return has_folders
        return bool(kind and name_of(file).split and could_be_data(file, options))

    for file in files:
        name = file.parts[-1]
        if file in kept or name in _OF_A_RUN or _DOCUMENTS.fullmatch(name):
            continue
        if _is_submission(file):
            said = name_of(name)
            is_usual = "submission" in said.set and not said.split and not said.contents
            if not (is_usual and has_labels) and not options.without_labels:
                raise DataError(
                    f"{file}: is named like a submission to a contest, so it may hold predictions "
                    "and no true labels. If it is data, take that word out of its name; else "
                    f'leave it out, as in `ignore="{"/".join(file.parts)}"`.'
                )
        elif is_data(file):
            raise DataError(
                f"{file}: could be data, but lies among the files of a training run. Move it or "
                f'them, or leave the folder out, as in `ignore="{"/".join(file.parts[:-1])}"`.'
            )


def _is_submission(file: File) -> bool:
    return bool(_SUBMISSION.fullmatch(file.parts[-1]))


def kind_by_name(file: File) -> str | None:
    if file.suffix in SUFFIXES:
        return "pictures"
    if file.suffix in (".npy", ".npz"):
        return "arrays"
    if file.suffix in (".csv", ".tsv"):
        return "table"
    if file.suffix == ".bin":  # Weights and tokens have that suffix too.
        is_whole = file.size and not all(file.size % (CIFAR_PIXELS + count) for count in (1, 2))
        return (
            "CIFAR"
            if is_whole or re.match(rf"{CIFAR_10}|(train|test)\.bin", file.parts[-1])
            else None
        )
    is_idx = re.search(r"(ubyte|[-._]idx\d?(-int)?)(\.gz)?$", file.parts[-1].lower())
    return "IDX" if is_idx else None


def split_of(name: str) -> str | None:
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def is_role(name: str) -> bool:
    """Whether a folder's name says what its pictures are for, and not what they show."""
    words = _words(name)
    return bool(words) and all(w in _KNOWN or w == "ground" or _PAIRED.fullmatch(w) for w in words)


def pairing_words(folder: str) -> list[str]:
    """What in a name hints at pairs: "mask" in `Lung masks`, or a bare `images`."""
    words = [found[1] for found in map(_PAIRED.fullmatch, _words(folder)) if found]
    return words or re.findall(r"^(img|image)s?$", folder.lower())


def could_be_data(file: File, options: Options) -> bool:
    """Not notes, logs or code. A table named just for a split counts, since it may be damaged."""
    kind, name = kind_by_name(file), name_of(file)
    if (kind != "table" or (name.split and not name.set)) if kind else file.suffix in _PACKED:
        return True
    try:
        with opened(file, options) as stream:
            table = find_layout(next(blocks_of_lines(stream, file, options), []), file, options)
    except DataError as error:
        return error.option != "skip_lines"  # Which is the advice for text with no rows of numbers.
    is_series = not table.header or 2 * len(numbered_series(table.header)) > table.width
    return table.width >= (4 if is_series or options.shape else 64)


def name_of(path: File | str) -> Name:
    parts = (path,) if isinstance(path, str) else path.parts
    words = [word for part in parts for word in _words(part)]
    contents = None
    for part in map(_words, parts):  # The innermost name that tells has the say.
        if _LABELS.intersection(part):
            contents = "labels"
        elif _IMAGES.intersection(part):
            contents = "images"
    others = tuple(dict.fromkeys(word for word in words if word not in _KNOWN))
    return Name(others, split_of(" ".join(words)), contents)


def choose_set(files: list[File], source: object, options: Options) -> list[File]:
    """The files of the one set that is meant, such as one of EMNIST's six."""
    sets, subset = defaultdict(list), options.subset
    for file in files:
        sets[name_of(file).set].append(file)
    titles = {words: "-".join(words) or group[0].parts[-1] for words, group in sets.items()}
    if subset is not None:
        found = [words for words in sets if set(_words(subset)) <= set(words)]
        found = [words for words in sets if titles[words].lower() == subset.lower()] or found
    else:
        trained = {name.set for name in map(name_of, files) if name.split == "train"}
        found = [words for words in sets if words in trained or not trained]
    if len(found) != 1:
        problem = "holds several sets" if found else f"has no set {subset!r}, only"
        names = [titles[words] for words in found or sets]
        raise DataError(
            f'{source} {problem}: {listed(names)}. Choose one, as in `subset="{names[0]}"`.'
        )
    if subset is None:
        others = [file for words in sets if words != found[0] for file in sets[words]]
        check_no_split_is_lost(others, sets[found[0]], options)
        warn_of_skipped(others, "of another set")
    return sets[found[0]]


def pair_up(files: list[File], options: Options) -> dict[str, dict[str, File]]:
    """{split: {"images": file, "labels": file}}, for the files of one set."""
    splits: dict[str, dict[str, File]] = defaultdict(dict)
    # Of a file and its packed twin, the shorter name is the unpacked one, which reads faster.
    for file in sorted(files, key=lambda file: len(file.parts[-1])):
        name = name_of(file)
        split, contents = name.split or "train", name.contents or "images"
        first = splits[split].setdefault(contents, file)
        if first is not file and _digest(first, options) != _digest(file, options):
            raise two_readings(first, file)
    return dict(splits)


def check_no_split_is_lost(unread: list[File], chosen: list[File], options: Options) -> None:
    names = set(map(name_of, chosen))
    held = {None, *(name.split or "train" for name in names)}
    for file in unread:
        # A text file that is named just like a table may well be its newer form.
        is_lost = (name := name_of(file)).split not in held
        if (is_lost or (file.suffix == ".txt" and name in names)) and could_be_data(file, options):
            raise two_readings(chosen[0], file)


def two_readings(one: File, other: File) -> DataError:
    path = re.sub(r"(?<=\.npz)/.*", "", "/".join(other.parts))
    if kind_by_name(other) == "pictures":  # They come in numbers.
        path = "/".join(other.parts[:-1]) or f"*{other.suffix}"
    return DataError(
        f"{one} and {other} could each be data, but are not the same, nor two splits in one form. "
        f'Make them alike, or leave one out, as in `ignore="{path}"`.'
    )


def warn_of_skipped(files: list[File], which: str) -> None:
    if files:
        count = f"{len(files):,} file{'s' * (len(files) > 1)}"
        warnings.warn(f"Left out {count} {which}: {listed(map(str, files), 3)}", stacklevel=2)


def _digest(file: File, options: Options) -> bytes:
    """Downloads hold a file packed and unpacked, under two spellings, or again in a folder."""
    if kind_by_name(file) == "IDX" and name_of(file).contents == "labels":  # QMNIST has two forms.
        return read_idx(file, "labels", options).tobytes()
    with opened(file, options) as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _words(name: str) -> list[str]:
    """Also of names that run together: xTrain, xtrain, train2017."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(\b[xy](?=train|test|val)|(train|test|val)(?=[0-9]))", r"\1 ", name)
    return re.findall(r"[^\W_]+", name)
