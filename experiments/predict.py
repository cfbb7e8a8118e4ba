"""Give the class and the confidence of a finished run for your pictures, or for a CSV of pixels.

A table is read as the run read its own data: with its scale and --transpose, and with its --shape,
--label and --ignore where they fit. A flag given here comes first. Whole numbers are divided by the
run's scale, and fractions from 0 to 1 are taken as they are. A flat row in colour needs --shape.

A file that cannot be read, or a picture with no digit, is named on stderr and makes the exit status
2. The others still get their answers.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import tyro

from experiments._digits import fitted, to_digit_form
from experiments._inputs import Input, ReadingOptions, inputs_in
from experiments._predictions import Prediction, predictions_csv, predictions_table
from experiments._trained import Trained
from purenet.core import write_atomically
from purenet.program import UsageError, as_command, say, warn
from purenet.program.flags import Number, Switch, optional, parse_argv
from purenet.report import contact_sheet
from purenet.text import printable

_IMAGES_AT_ONCE, _MOST_IN_A_SHEET = 1024, 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags:
    run: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """The folder of a finished run."""
    files: Annotated[tyro.conf.Positional[tuple[str, ...]], optional("FILE...")]
    """Pictures, folders of them, or tables with a picture a row."""
    format: Literal["table", "csv"] = "table"
    """How the answers are printed."""
    top: Number = 1
    """How many of the likeliest classes to give."""
    digit_form: Literal["auto", "always", "never"] = "auto"
    """Whether to bring each picture to MNIST's form: light on black, fitted and centred.
    auto: only if the run was trained on pictures of that form."""
    show: Switch = False
    """Draw what the model saw under each row of the table."""
    seen: Annotated[Path | None, optional("FILE.png")] = None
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
        if (sheet := self.seen and self.seen.expanduser()) is None:
            return
        if sheet.suffix.lower() != ".png":
            raise UsageError(f"--seen must name a .png file, got {printable(str(sheet))}")
        if sheet.exists():  # `--seen *.png` would overwrite the first image.
            raise UsageError(f"--seen never overwrites, and {printable(str(sheet))} exists")
        if not sheet.parent.is_dir():
            raise UsageError(
                f"--seen needs a folder that exists, not {printable(str(sheet.parent))}"
            )


def main() -> None:
    """Prints an answer for each image. One bad file does not cost the others theirs."""
    with as_command():
        flags: _Flags = parse_argv(tyro.conf.DisallowNone[_Flags])
        trained, faults = Trained.load(flags.run), list[str]()
        top = min(flags.top, len(trained.profile.classes))
        asked = inputs_in(flags.files, trained.profile.shape, flags.reading, trained.run, faults)
        answers = list(_answered(asked, trained, flags, top, faults))
        if answers and flags.format == "csv":
            say(predictions_csv(answers, top))
        elif answers:
            say(predictions_table(answers, top, drawings=flags.show))
        if answers and flags.seen is not None:
            shown = [answer.seen for answer in answers[:_MOST_IN_A_SHEET]]
            write_atomically(flags.seen, contact_sheet(shown))
            if len(shown) < len(answers):
                warn(f"{printable(str(flags.seen))} shows only the first {len(shown):,} pictures")
        if faults:
            raise UsageError("\nerror: ".join(map(printable, faults)))


def _answered(
    inputs: Iterator[Input], trained: Trained, flags: _Flags, top: int, faults: list[str]
) -> Iterator[Prediction]:
    """An image with no digit gets no guess, and a fault."""
    profile = trained.profile
    as_digits = {"auto": profile.mnist_form, "always": True, "never": False}[flags.digit_form]

    def prepared(given: Input) -> tuple[Prediction, np.ndarray, bool]:
        image = to_digit_form(given.image) if as_digits else given.image
        if blank := image is None:
            faults.append(f"{given}: found no digit; --digit-form never takes it as it is")
        image = fitted(np.zeros((1, 1, 1)) if image is None else image, profile.shape)
        seen = image if flags.show or flags.seen else None
        return Prediction(given.file, given.row, (), seen), image, blank

    pending = map(prepared, inputs)  # Lazily: only one photograph is held at its full size.
    while batch := list(itertools.islice(pending, _IMAGES_AT_ONCE)):
        shares = trained.probabilities(np.array([image for _, image, _ in batch], np.float32))
        for (prediction, _, blank), row in zip(batch, shares, strict=True):
            likeliest = np.argsort(-row, kind="stable")[: 0 if blank else top]
            guesses = [(profile.classes[index], float(row[index])) for index in likeliest]
            yield dataclasses.replace(prediction, guesses=guesses)


if __name__ == "__main__":
    main()
