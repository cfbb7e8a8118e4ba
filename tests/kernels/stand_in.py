"""A program whose kernels are stand-ins:  python -m tests.kernels.stand_in right abort ...

Each word is how one more pool's kernel behaves: "right", "hang", "abort", or "beside" for one whose
check is still under way when another aborts.
"""

import os
import resource
import signal
import sys
import threading

import jax
import numpy as np

from purenet import kernels
from purenet.kernels import _primitive, _verdicts


def pools(count):
    """Their numbers are in their batch sizes."""
    arrays = [np.zeros((16 + n, 2, 2, 8), "float32") for n in range(count)]
    return kernels.explain(lambda *xs: [kernels.max_pool(x, (2, 2)) for x in xs], *arrays)


def main(*behaviours):
    never, all_there = threading.Event(), threading.Barrier(1 + behaviours.count("beside"))
    check = _verdicts.check

    def check_together(op, arrays, *rest):
        all_there.wait()
        if behaviours[arrays[0].shape[0] - 16] == "beside":
            never.wait()
        return check(op, arrays, *rest)

    def hang(x):
        print("hanging", flush=True)
        never.wait()

    def kernel(op, x):
        behaviour = behaviours[len(x) - 16]
        if behaviour == "right":
            return op.reference(x)
        act = hang if behaviour == "hang" else lambda x: os.abort()
        return jax.pure_callback(act, jax.eval_shape(op.reference, x), x)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    _primitive.runnable = lambda op, *_: lambda x: kernel(op, x)
    _verdicts.check = check_together
    with kernels.emulate("sm_90"):
        print(pools(len(behaviours)))


if __name__ == "__main__":
    main(*sys.argv[1:])
