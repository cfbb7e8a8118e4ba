"""Times purenet beside its peers, interleaved, on whatever device is there.

On a CPU the default is the training step. On a GPU it is a check of every kernel and then the
sections step, ops, fold and batches, within 8 minutes. The defaults below are those for this
machine. Some sections write up to 2 GB to the temporary folder, which TMPDIR chooses.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.files import loading
from benchmarks.models import sections as models
from benchmarks.networks import catalogue, section
from benchmarks.ops import cases
from benchmarks.runs import folder, memory, sweep
from benchmarks.step import contenders, lstm

_GPU_SECTIONS = ["check", "step", "ops", "fold", "batches"]
# A round of sprint is a seed, and the others' turns are long.
_OWN_ROUNDS = {"sprint": 10, "checkpoints": 3, "folder": 5, "memory": 2, "sweep": 2, "loading": 2}


def parse(
    arguments: Sequence[str] | None, sections: Sequence[str], *, on_gpu: bool
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.set_defaults(on_gpu=on_gpu)
    _add_general(parser, sections, on_gpu)
    _add_step(parser.add_argument_group("step, batches, examples and parts").add_argument, on_gpu)
    _add_networks(parser.add_argument_group("networks").add_argument, on_gpu)
    _add_ops(parser.add_argument_group("check, ops, fold and attention").add_argument, on_gpu)
    _add_runs(parser.add_argument_group("sprint, lstm, checkpoints and sweep").add_argument)
    models.add_options(parser.add_argument_group("lora and generation").add_argument)
    folder.add_options(parser.add_argument_group("folder").add_argument)
    memory.add_options(parser.add_argument_group("memory").add_argument)
    _add_files(parser.add_argument_group("streaming, loading and lazy").add_argument)
    options = parser.parse_args(arguments)
    options.own_rounds = {} if "rounds" in options else _OWN_ROUNDS
    options.rounds = getattr(options, "rounds", _usual_rounds(on_gpu))
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} is not a file in an existing folder")
    if not on_gpu and (refused := set(options.contenders or ()) & contenders.GPU_ONLY):
        parser.error(f"--contenders: JAX sees no GPU for {', '.join(sorted(refused))}")
    if not cases.select(options):
        parser.error(f"--match: no case of {', '.join(options.ops)} has {options.match!r}")
    if options.all:  # A CPU would interpret the kernels for hours.
        options.sections = [name for name in sections if on_gpu or name != "check"]
    options.sections = [name for name in sections if name in options.sections]
    return options


def _add_general(parser: argparse.ArgumentParser, sections: Sequence[str], on_gpu: bool) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    default = _GPU_SECTIONS if on_gpu else ["step"]
    either("--sections", nargs="+", choices=sections, default=default, help="what to run")
    either("--all", action="store_true", help="every section; on a CPU, all but the check")
    others = "".join(f", {rounds} for {name}" for name, rounds in _OWN_ROUNDS.items())
    add(
        "--rounds",
        type=_positive,
        default=argparse.SUPPRESS,
        help=f"timed turns of a contender (default: {_usual_rounds(on_gpu)}{others})",
    )
    add("--kernels", choices=["auto", "pallas", "xla"], default="auto", help="purenet's kernels")
    add("--timeout", type=_positive, default=900, help="seconds after which a turn has failed")
    add(
        "--time-limit",
        type=_whole_number(0),
        default=480 if on_gpu else 0,
        metavar="SECONDS",
        help="for the whole run, 0 for none; what does not fit is listed as skipped",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results, with every turn's time")


def _add_step(add: Callable[..., object], on_gpu: bool) -> None:
    recipes = contenders.RECIPE_NAMES
    add("--recipes", nargs="+", choices=recipes, default=recipes, help="networks to train")
    add(
        "--contenders",
        nargs="+",
        choices=[*contenders.NAMES, "torch"],
        metavar="NAME",
        help=f"who takes part, of {', '.join(contenders.NAMES)}; torch stands for all its forms; "
        "without it, those that suit the section and the device",
    )
    add(
        "--steps",
        type=_positive,
        default=200 if on_gpu else 100,
        help="training steps in a turn, for lstm and streaming too",
    )
    add(
        "--batch-sizes",
        nargs="+",
        type=_positive,
        # The extremes come first where time may run out.
        default=[32, 4096, 256, 1024] if on_gpu else [32 << doubling for doubling in range(8)],
        metavar="N",
        help="for the sections batches and examples",
    )


def _add_networks(add: Callable[..., object], on_gpu: bool) -> None:
    names = list(catalogue.NETWORKS)
    add("--networks", nargs="+", choices=names, default=names, help="which networks")
    add(
        "--network-contenders",
        nargs="+",
        choices=section.NAMES,
        default=section.NAMES,
        help="who takes part beside purenet, where the device and the network suit them",
    )
    dtypes = ["bfloat16", "float32"]
    add(
        "--network-dtypes",
        nargs="+",
        choices=dtypes,
        default=dtypes if on_gpu else ["float32"],
        help="of the arithmetic; PyTorch gets bfloat16 by autocast",
    )
    add("--network-width", type=_positive, metavar="N", help="in place of each network's own")
    add("--network-batch", type=_positive, metavar="N", help="in place of each network's own")


def _add_ops(add: Callable[..., object], on_gpu: bool) -> None:
    add("--ops", nargs="+", choices=cases.OPS, default=cases.OPS, help="which ops")
    add("--match", default="", metavar="TEXT", help="only the cases with this in their name")
    add(
        "--modes",
        nargs="+",
        choices=cases.MODES,
        default=["alone"] if on_gpu else ["alone", "scan", "vmap"],
        help="vmap maps every operand; vmap-shared shares a convolution's weights",
    )
    add("--passes", nargs="+", choices=cases.PASSES, default=cases.PASSES, help="what is timed")
    add("--dtype", choices=cases.DTYPES, default="float32", help="the operands' type")
    add("--op-batch", type=_positive, metavar="N", help="in place of each case's own batch size")
    add(
        "--fold-inputs",
        nargs="+",
        type=_whole_number(2),
        default=[8, 20, 40, 80],
        metavar="N",
        help="for the section fold",
    )
    _add_sizes(add, "--attention-tokens", [1024, 8192], "the lengths of the section attention")


def _add_runs(add: Callable[..., object]) -> None:
    add("--sprint-data", choices=["mnist", "sample"], default="mnist", help="the digits to learn")
    _add_sizes(add, "--lstm-units", [lstm.EXPERIMENT_UNITS], "a table for each")
    add("--lstm-contenders", nargs="+", choices=lstm.NAMES, default=lstm.NAMES, help="who trains")
    add(
        "--checkpoint-examples",
        nargs=2,
        type=_positive,
        default=[60_000, 10_000],
        metavar=("TRAIN", "VALIDATE"),
        help="the size of the run's data",
    )
    add("--checkpoint-epochs", type=_positive, default=1, metavar="N", help="epochs in a turn")
    add("--sweep-over", nargs="+", choices=sweep.AXES, default=["seeds"], help="a table for each")
    add("--sweep-members", type=_whole_number(2), default=8, metavar="N", help="runs in a turn")
    add("--sweep-steps", type=_positive, default=16, metavar="N", help="training steps of a run")


def _add_files(add: Callable[..., object]) -> None:
    _add_sizes(add, "--stream-examples", [60_000, 600_000], "sizes at which to measure memory")
    _add_sizes(add, "--load-pictures", [70_000, 700_000], "sizes to load", least=100)
    _add_sizes(add, "--lazy-pictures", [1_000, 10_000], "sizes of a lazy folder")
    formats = list(loading.PEERS)
    add("--load-formats", nargs="+", choices=formats, default=formats, help="a table for each")


def _add_sizes(
    add: Callable[..., object], flag: str, default: list[int], text: str, least: int = 1
) -> None:
    add(flag, nargs="+", type=_whole_number(least), default=default, metavar="N", help=text)


def _usual_rounds(on_gpu: bool) -> int:
    return 5 if on_gpu else 7


def _whole_number(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            message = f"expected a whole number from {least} up, got {text!r}"
            raise argparse.ArgumentTypeError(message)
        return int(text)

    return convert


_positive = _whole_number(1)
