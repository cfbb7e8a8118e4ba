"""What a file's path says: its split, its set, and whether it holds images or labels."""

import re
import warnings
from collections import defaultdict
from typing import NamedTuple

from purenet.data._options import DataError, listed
from purenet.data.readers._csv import find_layout, numbered_series
from purenet.data.readers._files import ARCHIVES, File

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset", "trainingset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "t10k"], "test"),
}
_LABELS = {"y", "label", "labels", "target", "targets", "idx1", "idx2"}
_IMAGES = {"x", "image", "images", "img", "imgs", "pictures", "inputs", "features", "data", "idx3"}
_FILLERS = {"ubyte", "int", "idx", "gz", "zip", "npy", "npz", "csv", "tsv", "raw", "set"}
_KNOWN = {*_SPLITS, *_LABELS, *_IMAGES, *_FILLERS, "txt"}
_PAIRED = re.compile(  # Words for what an image is paired with.
    r"(mask|label|annotation|gt|(?:ground)?truth|seg|segmentation|depth|noisy|lr|hr|input|output)s?"
)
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
    submissions = {file for file in files if _SUBMISSION.fullmatch(file.parts[-1])}
    # Beside train_submissions.csv, that word is the name of the set.
    if not any(split_of(file.parts[-1]) == "train" for file in submissions):
        files = [file for file in files if file not in submissions]
    signs = defaultdict(set)
    for file in (file for file in files if file.parts[1:] and file.parts[-1] in _OF_A_RUN):
        signs[file.folder].add(file.parts[-1])
    own = {(*folder, name) for folder in signs if len(signs[folder]) > 1 for name in signs[folder]}
    runs = {path[:-1] for path in own if path[-1] not in _OF_ANY_EXPORT}
    return [file for file in files if file.parts not in own and file.folder not in runs]


def check_no_data_is_left_out(files: list[File], wanted: list[File], *, has_labels: bool) -> None:
    """Refuses a file that was dropped for its name or its folder, but may hold data."""
    kept = set(wanted)
    has_folders = any(file.parts[1:] and file.kind == "images" for file in wanted)
    for file in files:
        if file in kept or (name := file.parts[-1]) in _OF_A_RUN or _DOCUMENTS.fullmatch(name):
            continue
        is_split = file.kind and name_of(file).split
        if _SUBMISSION.fullmatch(name):
            said = name_of(name)
            is_usual = "submission" in said.set and not said.split and not said.contents
            if not (is_usual and has_labels) and not file.options.without_labels:
                raise DataError(
                    f"{file}: is named like a submission to a contest, so it may hold predictions "
                    "and no true labels. If it is data, take that word out of its name; else "
                    f'leave it out, as in `ignore="{file.path}"`.'
                )
        elif has_folders if file.kind == "images" else is_split and could_be_data(file):
            raise DataError(
                f"{file}: could be data, but lies among the files of a training run. Move it or "
                f'them, or leave the folder out, as in `ignore="{"/".join(file.folder)}"`.'
            )


def split_of(name: str) -> str | None:
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def is_role(name: str) -> bool:
    """Whether a folder's name says what its images are for, and not what they show."""
    words = _words(name)
    return bool(words) and all(w in _KNOWN or w == "ground" or _PAIRED.fullmatch(w) for w in words)


def pairing_words(folder: str) -> list[str]:
    """Finds what in a name hints at pairs: "mask" in `Lung masks`, or a bare `images`."""
    words = [found[1] for found in map(_PAIRED.fullmatch, _words(folder)) if found]
    return words or re.findall(r"^(img|image)s?$", folder.lower())


def could_be_data(file: File) -> bool:
    """Tells data from notes, logs and code. A table named just for a split counts unread."""
    kind, name = file.kind, name_of(file)
    if (kind != "table" or (name.split and not name.set)) if kind else file.suffix in _PACKED:
        return True
    try:
        header = find_layout(file).header
    except DataError as error:
        return error.option != "skip_lines"  # Text with no rows of numbers gets that advice.
    is_series = not any(header) or 2 * len(numbered_series(header)) > len(header)
    return len(header) >= (4 if is_series or file.options.shape else 64)


def name_of(path: File | str) -> Name:
    words, contents = [], None
    for part in map(_words, (path,) if isinstance(path, str) else path.parts):
        words += part
        if not _LABELS.isdisjoint(part):  # The innermost name that tells has the say.
            contents = "labels"
        elif not _IMAGES.isdisjoint(part):
            contents = "images"
    others = tuple(dict.fromkeys(word for word in words if word not in _KNOWN))
    return Name(others, split_of(" ".join(words)), contents)


def choose_set(files: list[File], source: str, subset: str | None) -> list[File]:
    """Returns the files of the one set that is meant, such as one of EMNIST's six."""
    sets = defaultdict(list)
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
        check_no_split_is_lost(others, sets[found[0]])
        warn_of_skipped(others, "of another set")
    return sets[found[0]]


def check_no_split_is_lost(unread: list[File], chosen: list[File]) -> None:
    """Refuses an unread file that may hold a split which the chosen files lack."""
    names = set(map(name_of, chosen))
    held = {None, *(name.split or "train" for name in names)}
    for file in unread:
        # A text file that is named just like a table may well be its newer form.
        is_lost = (name := name_of(file)).split not in held
        if (is_lost or (file.suffix == ".txt" and name in names)) and could_be_data(file):
            raise two_readings(chosen[0], file)


def two_readings(one: File, other: File) -> DataError:
    path = re.sub(r"(?<=\.npz)/.*", "", other.path)
    if other.kind == "images":  # The advice must cover the other images too.
        path = "/".join(other.folder) or f"*{other.suffix}"
    return DataError(
        f"{one} and {other} could each be data, but are not the same, nor two splits in one form. "
        f'Make them alike, or leave one out, as in `ignore="{path}"`.'
    )


def warn_of_skipped(files: list[File], which: str) -> None:
    if files:
        count = f"{len(files):,} files" if len(files) > 1 else "1 file"
        warnings.warn(f"Left out {count} {which}: {listed(map(str, files), 3)}", stacklevel=2)


def _words(name: str) -> list[str]:
    """Splits a name into words, also where they run together: xTrain, xtrain, train2017."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(\b[xy](?=train|test|val)|(train|test|val)(?=[0-9]))", r"\1 ", name)
    return re.findall(r"[^\W_]+", name)
