"""The smallest problem: w * x, from w = 1, on four examples (1, 0). One step of SGD gives 0.8."""

import numpy as np
import optax

import purenet as pn

LINE = pn.Dense(1, use_bias=False)
PARAMS = {"kernel": np.ones((1, 1), np.float32)}
X, Y = np.ones((4, 1), np.float32), np.zeros((4, 1), np.float32)
SGD = optax.sgd(0.1)


def fit_line(optimizer=SGD, data=(X, Y), loss=pn.losses.squared_error, model=LINE, **options):
    options = {"batch_size": 4, "epochs": 1, "params": PARAMS} | options
    return pn.fit(model, loss, optimizer, data, **options)


def followed_by(*layers):
    """The line with more layers after it, as options of `fit_line`."""
    return {"model": pn.Sequential([LINE, *layers]), "params": {"dense_0": PARAMS}}


def weight(result):
    return result.params.get("dense_0", result.params)["kernel"].item()
