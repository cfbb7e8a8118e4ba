"""Who takes part in the contest for one case."""

import argparse
import dataclasses
from collections.abc import Sequence

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.ops._case import Case

_SETTLE_SECONDS = 0.03  # Less than for the step: there are thousands of turns.


@dataclasses.dataclass(frozen=True)
class Field:
    options: argparse.Namespace
    schedule: Schedule
    processes: Processes

    def time(self, case: Case, title: str, names: Sequence[str]) -> _report.Table:
        """`names` are of purenet, pallas (left out on a CPU), lax or reduce, and torch."""
        name = f"{case.name}, {'forward+backward' if case.backward else 'forward'}, {case.mode}"
        _report.announce(name)
        chosen = [self._contender(n, case) for n in names if n != "pallas" or self.options.on_gpu]
        settle = 0 if self.options.on_gpu else _SETTLE_SECONDS
        schedule = dataclasses.replace(self.schedule, settle_seconds=settle)
        return _report.summarize(name, title, run_contest(chosen, schedule, self.processes))

    def _contender(self, name: str, case: Case) -> Contender:
        settings = dataclasses.asdict(case) | {"on_gpu": self.options.on_gpu}
        if name == "torch":
            library, module = "torch", "benchmarks.ops._torch"
        else:
            settings["kernels"] = {"purenet": self.options.kernels, "pallas": "pallas"}.get(name)
            library, module = "purenet" if settings["kernels"] else "jax", "benchmarks.ops._jax"
        return Contender(name=name, library=library, module=module, settings=settings)
