"""The options that `fit` and `train_loop` share, and the run that they lay out.

A step's batch follows from the seed and the step's number alone. That order is API: golden files
pin it.
"""

import dataclasses
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from purenet.core import (
    Arrays,
    Batches,
    Examples,
    Source,
    check_count,
    check_seed,
    is_real,
    permutation,
)
from purenet.runs import Folder, as_json
from purenet.train._devices import Devices, examples_off_mesh
from purenet.train._result import EpochEnd, Stop

_MOST_BATCHES_AHEAD = 256
_MOST_STEPS = 2**31 - 1  # The train state and optax count steps in int32.


class Indexable(Protocol):
    """A source of examples, such as a list or one of PyTorch's datasets."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Data = tuple[Any, Any] | Indexable | Callable[[int], Any]
"""`(inputs, targets)`, a source of such pairs, or a function from a step's number to its batch."""
OnSteps = Callable[[int, dict[str, np.ndarray]], object]
"""`f(first step, each step's values by name)`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments that the loop reads. `fit` and `train_loop` describe them."""

    batch_size: int | None
    epochs: int | None
    steps: int | None
    validate_every: int | None
    seed: int
    shuffle: bool
    drop_remainder: bool
    stop: Stop | None
    mesh: jax.sharding.Mesh | None
    stream: bool | None
    run_dir: str | os.PathLike[str] | None
    resume: bool
    checkpoint_seconds: float
    notes: Mapping[str, Any] | None
    tensorboard: bool
    on_epoch: Callable[[EpochEnd], object] | None
    on_steps: OnSteps | None
    progress: bool | None
    deterministic: bool
    cuda_graph: bool
    steps_per_dispatch: int | None
    shard_params: bool = False
    replicas: int | None = None
    validate: Callable[..., Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        check_seed(self.seed)
        counts = "batch_size", "epochs", "steps", "validate_every", "steps_per_dispatch", "replicas"
        for name in counts:
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("validate", "on_epoch", "on_steps"):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise TypeError(f"{name} must be a function, got {given!r:.80}")
        self._check_end()
        self._check_folder()

    def _check_end(self) -> None:
        stop = self.stop
        if not isinstance(stop, Stop | None):
            raise TypeError(f"stop must be a rule such as pn.Stop(patience=3), got {stop!r}")
        if self.epochs and self.steps:
            raise TypeError("epochs and steps both say how long to train; give only one")
        ends = stop and (stop.patience or stop.target is not None)
        if not (self.epochs or self.steps or ends):
            raise TypeError(
                "epochs must be a whole number, unless stop has a patience or a target to end the "
                "run; or give steps"
            )

    def _check_folder(self) -> None:
        for name in ("resume", "notes", "tensorboard"):
            if getattr(self, name) and self.run_dir is None:
                raise ValueError(f"{name} needs run_dir, the folder that holds the run")
        if not isinstance(self.run_dir, str | os.PathLike | None) or self.run_dir == "":
            raise TypeError(f"run_dir must be the path of a folder, got {self.run_dir!r}")
        if not (is_real(seconds := self.checkpoint_seconds) and seconds >= 0):
            raise ValueError(f"checkpoint_seconds must be 0 or more, got {seconds!r}")
        if self.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise ModuleNotFoundError("tensorboard=True needs it: pip install tensorboard")
        as_json(self.notes)


class Span(NamedTuple):
    """The batches `block[start:stop]`. A block is row numbers, as (steps, batch)."""

    block: np.ndarray
    start: int
    stop: int


@dataclasses.dataclass
class Order:
    """Epoch after epoch. A step's batch follows from its number alone, which counts from 0."""

    count: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        self._newest: tuple[int, list[np.ndarray]] = 0, []  # An epoch, and its blocks.

    @property
    def steps_an_epoch(self) -> int:
        full, rest = divmod(self.count, self.batch_size)
        return full + bool(rest and not self.drop_remainder)

    def rows(self, epoch: int) -> np.ndarray:
        """The row numbers in this epoch's order. Epochs count from 1."""
        if not self.shuffle:
            return np.arange(self.count, dtype=np.int32)
        return permutation(self.count, f"order/{self.seed}/{epoch}").astype(np.int32)

    def blocks(self, epoch: int) -> list[np.ndarray]:
        """The full batches, then the short one if there is any."""
        rows, full = self.rows(epoch), self.count // self.batch_size * self.batch_size
        blocks = [rows[:full].reshape(-1, self.batch_size), rows[full:][None]]
        return [block for block in blocks[: 1 if self.drop_remainder else 2] if block.size]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        while start < stop:
            before, place = divmod(start, self.steps_an_epoch)
            if self._newest[0] != before + 1:  # Many records may fall into one epoch.
                self._newest = before + 1, self.blocks(before + 1)
            full, *short = self._newest[1]
            block, first = (full, place) if place < len(full) else (short[0], 0)
            steps = min(len(block) - first, stop - start)
            yield Span(block, first, first + steps)
            start += steps

    def sizes(self, start: int, stop: int) -> np.ndarray:
        """The examples in the batch of each of these steps."""
        places = np.arange(start, stop) % self.steps_an_epoch
        return np.minimum(self.batch_size, self.count - places * self.batch_size)

    def seen(self, steps: int) -> int:
        """The examples in all batches of the first `steps`."""
        epochs, place = divmod(steps, self.steps_an_epoch)
        an_epoch = min(self.count, self.steps_an_epoch * self.batch_size)
        return epochs * an_epoch + place * self.batch_size


class Endless(Order):
    """The order of `Batches`, which never repeats. An epoch is just `count` more examples."""

    def rows(self, epoch: int) -> np.ndarray:
        return np.arange((epoch - 1) * self.count, epoch * self.count)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which batch each step gets, on which devices, and after which steps there is a record."""

    options: Options
    examples: Examples
    order: Order
    devices: Devices
    steps: int | None
    """The length of the whole run. It is None if the stop rule alone ends the run."""
    every: int | None
    """The steps from one record to the next. With None, only the last step has one."""

    @classmethod
    def of(cls, options: Options, examples: Examples) -> Self:
        examples = examples_off_mesh(examples)
        replicas = options.replicas and int(options.replicas)
        devices = Devices.of(options.mesh, splits=options.shard_params, replicas=replicas)
        order = _order(options, examples)
        steps = _steps(options, order)
        devices.check_divides("batch_size", order.batch_size)
        _check_processes_agree(devices, order, steps)
        check_repeats(examples, options)
        epoch = None if isinstance(examples, Batches) else order.steps_an_epoch
        return cls(options, examples, order, devices, steps, options.validate_every or epoch)

    @functools.cached_property
    def folder(self) -> Folder:
        return Folder(Path(self.options.run_dir or "").expanduser().absolute())

    @property
    def counts_steps(self) -> bool:
        """Whether the history's records go by steps, and not by epochs."""
        return bool(self.options.steps or self.options.validate_every)

    @property
    def batch_rows(self) -> int:
        """The examples in the first batch."""
        return min(self.order.batch_size, self.examples.count)

    def next_record(self, last: int) -> int:
        """The step of the record after that of step `last`."""
        return min(filter(None, [self.every and last + self.every, self.steps]))

    def is_due(self, record: int) -> bool:
        """Whether the stop rule lets this record, from 1, be validated."""
        return self.options.stop is None or record % self.options.stop.every == 0


def check_repeats(examples: Examples | None, options: Options) -> None:
    if examples is not None and not isinstance(examples, Arrays) and not examples.repeats():
        first = examples.what + ("(0)" if isinstance(examples, Batches) else "[0]")
        message = (
            f"{first} differs each time it is read, so the run can be neither repeated nor "
            "resumed; seed its random draws with that number, or move them to fit's augment"
        )
        if options.run_dir is not None:
            raise ValueError(message)
        warnings.warn(message, stacklevel=5)


def _order(options: Options, examples: Examples) -> Order:
    size, count = options.batch_size, examples.count
    if isinstance(examples, Batches):
        if options.epochs:
            raise TypeError("data is a function, which has no epochs; give steps instead")
        if options.stop and not options.validate_every:
            raise TypeError("data is a function, so stop needs validate_every, a number of steps")
        if size not in (None, count):
            raise ValueError(
                f"batch_size is {size}, but data(0) has {count} examples; leave it out"
            )
        ahead = min(options.validate_every or options.steps or 1, _MOST_BATCHES_AHEAD)
        return Endless(ahead * count, batch_size=count)
    if size is None:
        raise TypeError("batch_size must be a whole number, unless data is a function of the step")
    if options.drop_remainder and count < size:
        raise ValueError(
            f"drop_remainder would drop all {count} examples at batch_size {size}; lower batch_size"
        )
    return Order(count, size, options.seed, options.shuffle, options.drop_remainder)


def _steps(options: Options, order: Order) -> int | None:
    if not (length := options.steps or options.epochs):
        return None
    unit, each = ("steps", 1) if options.steps else ("epochs", int(order.steps_an_epoch))
    if int(length) * each > _MOST_STEPS:
        raise ValueError(
            f"{unit}={length} is too long, as a run has at most {_MOST_STEPS:,} steps; give at "
            f"most {unit}={_MOST_STEPS // each}, or leave {unit} out and let stop end the run"
        )
    return int(length) * each


def _check_processes_agree(devices: Devices, order: Order, steps: int | None) -> None:
    told = devices.all_gather(order.count, order.batch_size, steps or 0, order.seed)
    if (told != told[0]).any():
        raise ValueError(
            "every process must pass the same data, batch_size, epochs and seed, and each gets "
            f"its share; they passed these examples, batch sizes, steps and seeds: {told.tolist()}"
        )


def check_not_batches(plan: Plan) -> None:
    """Refuses a source of pairs whose items are whole batches."""
    examples, size = plan.examples, plan.order.batch_size
    # A longer source of such shapes is more likely of sequences or images with dense targets.
    if isinstance(examples, Source) and (
        isinstance(examples.items, list) or examples.count <= size
    ):
        shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(examples.shapes(1))]
        if len(shapes[0]) > 1 and {shape[:1] for shape in shapes} == {(size,)} != {(1,)}:
            raise ValueError(
                f"data's items look like batches of {size}, but fit makes the batches itself; pass "
                "(inputs, targets), joined with np.concatenate, or with np.stack if each item is "
                "one example"
            )
