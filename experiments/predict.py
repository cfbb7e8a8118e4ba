"""Give the class and the confidence of a finished run for your pictures, or for a CSV of pixels."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import tyro

from experiments import _command, _earlier, _folder, _trained, _verdicts
from experiments._command import UsageError
from experiments._digit_form import to_digit_form
from experiments._pictures import fitted
from experiments._questions import Question, ReadingOptions, questions_in
from experiments._verdicts import Verdict
from purenet.text import printable

_PICTURES_AT_ONCE, _MOST_IN_A_SHEET = 1024, 1000
_Flag = tyro.conf.FlagCreatePairsOff[bool]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    run: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """The folder of a finished run."""
    files: Annotated[tyro.conf.Positional[tuple[str, ...]], _command.optional("FILE...")]
    """Pictures, folders of them, or tables with a picture a row."""
    format: Literal["table", "csv"] = "table"
    """How the answers are printed."""
    top: _command.Number = 1
    """How many of the likeliest classes to give."""
    digit_form: Literal["auto", "always", "never"] = "auto"
    """Whether to bring each picture to MNIST's form: light on black, fitted and centred.
    auto: only if the run was trained on pictures of that form."""
    show: _Flag = False
    """Draw what the model saw under each row of the table."""
    seen: Annotated[Path | None, _command.optional("FILE.png")] = None
    """Save what the model saw, ten pictures a row, to a new file."""
    reading: tyro.conf.OmitArgPrefixes[ReadingOptions] = dataclasses.field(
        default_factory=ReadingOptions
    )

    def __post_init__(self) -> None:
        if not self.files:
            raise UsageError("name at least one picture or table after the run's folder")
        if self.top < 1:
            raise UsageError(f"--top must be at least 1, got {self.top}")
        if self.show and self.format == "csv":
            raise UsageError("--show draws into the table; with --format csv, use --seen FILE.png")
        if self.seen is not None and self.seen.suffix.lower() != ".png":
            raise UsageError(f"--seen must name a .png file, got {printable(str(self.seen))}")


def run(options: Options) -> None:
    """Prints an answer for each picture. One bad file does not cost the others theirs."""
    sheet = None if options.seen is None else _free(options.seen.expanduser())
    trained = _trained.load(options.run)
    top, faults = min(options.top, len(trained.classes)), list[str]()
    earlier = _earlier.read_finished(options.run.expanduser())
    questions = questions_in(options.files, trained.picture_shape, options.reading, earlier, faults)
    verdicts = list(_judged(questions, trained, options, top, faults))

    if verdicts and options.format == "csv":
        _print(_verdicts.as_csv(verdicts, top))
    elif verdicts:
        _print(_verdicts.as_table(verdicts, top, drawings=options.show))
    if sheet is not None and verdicts:
        shown = verdicts[:_MOST_IN_A_SHEET]
        first = [verdict.seen for verdict in shown if verdict.seen is not None]
        _folder.write(sheet, _verdicts.as_png(first))
        if len(first) < len(verdicts):
            _command.warn(f"{printable(str(sheet))} shows only the first {len(first):,} pictures")
    if faults:
        raise UsageError("\nerror: ".join(map(printable, faults)))


def _judged(
    questions: Iterator[Question],
    trained: _trained.Trained,
    options: Options,
    top: int,
    faults: list[str],
) -> Iterator[Verdict]:
    """A verdict for each question. A picture with no digit gets no guess, and a fault."""
    as_digits = {"auto": trained.mnist_form, "always": True, "never": False}[options.digit_form]

    def prepared(question: Question) -> tuple[Verdict, np.ndarray, bool]:
        picture = to_digit_form(question.picture) if as_digits else question.picture
        if blank := picture is None:
            faults.append(f"{question}: found no digit; --digit-form never takes it as it is")
        picture = fitted(np.zeros((1, 1, 1)) if picture is None else picture, trained.picture_shape)
        seen = picture if options.show or options.seen else None
        return Verdict(question.file, question.row, (), seen), picture, blank

    pending = map(prepared, questions)  # Lazily: only one photograph is held at its full size.
    while batch := list(itertools.islice(pending, _PICTURES_AT_ONCE)):
        shares = trained.probabilities(np.array([picture for _, picture, _ in batch], np.float32))
        for (verdict, _, blank), row in zip(batch, shares, strict=True):
            likeliest = np.argsort(-row, kind="stable")[: 0 if blank else top]
            guesses = [(trained.classes[index], float(row[index])) for index in likeliest]
            yield dataclasses.replace(verdict, guesses=guesses)


def _free(path: Path) -> Path:
    """Refuses a path that exists: `--seen *.png` would overwrite the first picture."""
    if path.exists():
        raise UsageError(
            f"--seen never overwrites, and {printable(str(path))} exists; name a new file"
        )
    if not path.parent.is_dir():
        raise UsageError(
            f"--seen needs a folder that exists, and {printable(str(path.parent))} is none"
        )
    return path


def _print(text: str) -> None:
    if text:
        _command.say(text.removesuffix("\n"))


if __name__ == "__main__":
    _command.main(run, Options, name="experiments.predict", description=__doc__)
