"""The run in continued-0.2.0.zip, which release 0.2.0 took to the second of its four epochs.

Its state has a thawed weight and another rate than its optimizer, which is a schedule-free LAMB
on a stack. It was given no seed.
"""

import jax
import numpy as np
import optax

import purenet as pn

MODEL = pn.Repeat(pn.Dense(2, name="layer"), 2)
X = np.arange(8, dtype=np.float32).reshape(4, 2) / 8


def optimizer(rate):
    lamb = optax.inject_hyperparams(optax.lamb)(rate, b1=0.0)
    return optax.contrib.schedule_free(lamb, 0.1)


def used(path, leaf):
    """As after some steps with the biases frozen."""
    if "bias" in jax.tree_util.keystr(path):
        return None
    return leaf + 3 if leaf.ndim or leaf.dtype == "int32" else leaf


def fit(**options):
    params = {"layer": {"kernel": X.reshape(2, 2, 2), "bias": X[:2]}}
    opt_state = jax.tree.map_with_path(used, optimizer(0.1).init(params))
    options |= {"params": params, "opt_state": opt_state, "batch_size": 2, "epochs": 4}
    return pn.fit(MODEL, pn.losses.squared_error, optimizer(0.2), (X, -X), **options)
