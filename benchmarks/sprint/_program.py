"""Starts a whole program in each turn, as a user would at a terminal."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._worker import Turns


def run(turns: Turns, *, arguments: list[str], is_cold: bool, device: str) -> None:
    """An argument "OUT" stands for a new folder. A cold program finds its cache empty."""
    with tempfile.TemporaryDirectory() as scratch:
        cache, out = Path(scratch, "cache"), Path(scratch, "run")
        command = [sys.executable, *(str(out) if word == "OUT" else word for word in arguments)]
        usual = {
            name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name
        }
        environment = usual | {"PURENET_CACHE": str(cache)}
        turns.start()
        if is_cold:  # The untimed first turn is there to fill caches.
            turns.report(turns.stop(), {"device": device})
        while True:
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            seconds = turns.stop()
            if done.returncode:
                print(done.stderr, file=sys.stderr)
                raise RuntimeError(f"the program ended with status {done.returncode}")
            for folder in (out, cache) if is_cold else (out,):
                shutil.rmtree(folder, ignore_errors=True)
            turns.report(seconds, {"device": device})
