"""Neural networks on JAX: pure functions, plain pytrees, repeatable bits, own kernels."""

import ast
import importlib
import inspect
import sys
from typing import TYPE_CHECKING, Any

from purenet import kernels as kernels

__version__ = "0.3.0"  # pyproject.toml reads it from here.

# The one list of the public names. Type checkers read it, and so does `_homes`.
if TYPE_CHECKING:
    # isort: off
    from purenet import data as data, losses as losses, models as models, text as text
    from purenet.core import (
        Variables as Variables,
        load as load,
        save as save,
        weights_sha256 as weights_sha256,
    )
    from purenet.inspection import (
        CompiledStep as CompiledStep,
        Drawing as Drawing,
        NanOrigin as NanOrigin,
        Summary as Summary,
        activations as activations,
        compile_step as compile_step,
        draw as draw,
        first_nan as first_nan,
        summary as summary,
    )
    from purenet.interop import (
        export as export,
        from_flax as from_flax,
        load_exported as load_exported,
        load_torch as load_torch,
        save_torch as save_torch,
        to_linen as to_linen,
        to_nnx as to_nnx,
    )
    from purenet.layers import (
        GRU as GRU,
        LSTM as LSTM,
        AdaptiveAvgPool as AdaptiveAvgPool,
        AdaptiveMaxPool as AdaptiveMaxPool,
        AvgPool as AvgPool,
        BatchNorm as BatchNorm,
        Bias as Bias,
        Branch as Branch,
        Cast as Cast,
        Combine as Combine,
        Concatenate as Concatenate,
        Conv as Conv,
        ConvTranspose as ConvTranspose,
        Dense as Dense,
        Dropout as Dropout,
        Embed as Embed,
        Flatten as Flatten,
        GlobalAvgPool as GlobalAvgPool,
        GroupNorm as GroupNorm,
        Layer as Layer,
        LayerNorm as LayerNorm,
        MaxPool as MaxPool,
        MultiHeadAttention as MultiHeadAttention,
        Parallel as Parallel,
        Remat as Remat,
        Repeat as Repeat,
        Reshape as Reshape,
        Residual as Residual,
        Resize as Resize,
        RMSNorm as RMSNorm,
        Scope as Scope,
        Sequential as Sequential,
        decay_mask as decay_mask,
    )
    from purenet.models import generate as generate, lora as lora, merge_lora as merge_lora
    from purenet.program import (
        Outcome as Outcome,
        experiment as experiment,
        read_study as read_study,
        study as study,
    )
    from purenet.report import Interval as Interval, Member as Member, Row as Row, Sweep as Sweep
    from purenet.runs import (
        Comparison as Comparison,
        Run as Run,
        RunError as RunError,
        compare_runs as compare_runs,
        read_run as read_run,
    )
    from purenet.train import (
        EpochEnd as EpochEnd,
        LoopResult as LoopResult,
        Measure as Measure,
        NonFiniteLossError as NonFiniteLossError,
        Result as Result,
        Stop as Stop,
        TrainState as TrainState,
        evaluate as evaluate,
        fit as fit,
        init_train_state as init_train_state,
        predict as predict,
        sweep as sweep,
        train_loop as train_loop,
        train_step as train_step,
        write_report as write_report,
    )


def _homes() -> dict[str, str]:
    """The package that each name above comes from, which is imported on the name's first use."""
    source = ast.parse(inspect.getsource(sys.modules[__name__]))
    listed = next(node for node in source.body if isinstance(node, ast.If)).body
    imports = (node for node in listed if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


_HOMES = _homes()
_PARTS = {"kernels", *(home.partition(".")[2] or name for name, home in _HOMES.items())}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __all__ = sorted(["kernels", *_HOMES])

    def __getattr__(name: str) -> Any:
        if name in _PARTS:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_HOMES, *_PARTS, "__version__"})
