"""A contender that computes nothing, and writes down when it runs."""

import os
import threading

from benchmarks._machine import cpu_facts


def run(turns, *, name, diary, fault=None, megabytes=0):
    ballast = b"x" * (megabytes * 1_000_000)
    turns.start()
    for turn in range(100):
        print("a library's chatter", flush=True)
        if turn == 2 and fault == "raises":
            raise RuntimeError("out of memory")
        if turn == 2 and fault == "dies":
            os._exit(3)
        if fault == "hangs":
            threading.Event().wait()
        with open(diary, "a") as file:
            print(name, os.getpid(), file=file)
        turns.report(float(turn or 10), cpu_facts(), square=turn**2)
    del ballast
