"""Times purenet beside its peers, interleaved, on whatever device is there.

On a CPU the default is the section step. On a GPU it is a check of every kernel and then the
sections step and ops, within 8 minutes. The defaults below are those for this machine. Standard
output gets Markdown tables, and standard error the progress and the details.
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.models.section import ENCODER, MODELS
from benchmarks.networks import catalogue, contenders
from benchmarks.ops import cases


def parse(
    arguments: Sequence[str] | None, sections: Sequence[str], *, on_gpu: bool
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.set_defaults(on_gpu=on_gpu)
    _add_options(parser, sections, on_gpu)
    options = parser.parse_args(arguments)
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} is not a file in an existing folder")
    if not on_gpu and (refused := set(options.contenders or ()) & contenders.GPU_ONLY):
        parser.error(f"--contenders: JAX sees no GPU for {', '.join(sorted(refused))}")
    if not cases.select(options):
        parser.error(f"--match: no case of {', '.join(options.ops)} has {options.match!r}")
    options.sections = [name for name in sections if options.all or name in options.sections]
    if options.check is None:
        options.check = on_gpu and "ops" in options.sections
    return options


def _add_options(parser: argparse.ArgumentParser, sections: Sequence[str], on_gpu: bool) -> None:
    def number(flags: str, default: Any, text: str, least: int = 1, **how: Any) -> None:
        kind = functools.partial(_whole_number, least)
        add(*flags.split(), type=kind, default=default, metavar="N", help=text, **how)

    def some(flags: str, choices: Sequence[str], default: Sequence[str] | None, text: str) -> None:
        add(*flags.split(), nargs="+", choices=choices, default=default, help=text)

    add, numbers = parser.add_argument, functools.partial(number, nargs="+")
    some("--sections", sections, ["step", "ops"] if on_gpu else ["step"], "what to run")
    add("--all", action="store_true", help="every section")
    add("--check", action=argparse.BooleanOptionalAction, help="check the GPU kernels first")
    number("--rounds", None, "timed turns of a contender; without it, 3 to 10 by section")
    numbers("--batch-sizes --network-batch", None, "for step, networks and generation")
    add("--kernels", choices=["auto", "pallas", "xla"], default="auto", help="purenet's kernels")
    number("--timeout", 900, "seconds after which a turn has failed")
    number("--time-limit", 480 if on_gpu else 0, "seconds for the whole run, 0 for none", least=0)
    add("--json", type=Path, metavar="FILE", help="also write the results, with every turn's time")

    add = parser.add_argument_group("step and networks").add_argument
    names, recipes = list(catalogue.NETWORKS), catalogue.RECIPES
    some("--recipes", names, recipes, "the networks of step")
    some("--networks", names, [name for name in names if name not in recipes], "those of networks")
    peers = "who takes part beside purenet, if not all that suit; torch is both eager layouts"
    some("--contenders --network-contenders", [*contenders.NAMES, "torch"], None, peers)
    number("--steps", None, "training steps in a turn, in place of each network's own")
    dtypes = ["bfloat16", "float32"] if on_gpu else ["float32"]
    some("--network-dtypes", cases.DTYPES, dtypes, "for networks; PyTorch's bfloat16 is autocast")
    number("--network-width", None, "in place of each network's own")

    add = parser.add_argument_group("ops").add_argument
    some("--ops", cases.OPS, cases.OPS, "which ops")
    add("--match", default="", metavar="TEXT", help="only the cases with this in their name")
    some("--modes", cases.MODES, ["alone"], "vmap maps every operand, vmap-shared only the input")
    some("--passes", cases.PASSES, cases.PASSES, "what is timed")
    add("--dtype", choices=cases.DTYPES, default="float32", help="of the operands")
    number("--op-batch", None, "in place of each case's own batch size")
    numbers("--fold-inputs", [8, 20, 40, 80] if on_gpu else [20], "combine's long folds", least=2)
    numbers("--attention-tokens", [1024, 4096], "the lengths of attention")

    add = parser.add_argument_group("sprint, models and startup").add_argument
    add("--sprint-data", choices=["mnist", "sample"], default="mnist", help="the digits to learn")
    add("--lora-model", default=MODELS[0], metavar="NAME", help="a name on the hub, or a folder")
    add("--generation-models", nargs="+", default=MODELS, metavar="NAME", help="likewise")
    add("--encoder", default=ENCODER, metavar="NAME", help="likewise")
    add("--startup-network", choices=names, default="resnet18", help="whose first step is timed")


def _whole_number(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, got {text!r}")
    return int(text)
