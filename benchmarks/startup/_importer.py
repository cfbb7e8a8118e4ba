"""Times one import statement. Nothing that this file imports may import purenet."""

import sys

from benchmarks._machine import cpu_facts
from benchmarks._worker import Turns


def run(turns: Turns, *, statement: str) -> None:
    if "purenet" in sys.modules:
        raise RuntimeError("purenet was imported before its turn")
    turns.start()
    exec("import jax, optax", {})
    before = turns.stop()
    exec(statement, {})
    turns.report(turns.stop() - before, cpu_facts(), before_seconds=before)
