"""Layers, containers, and the two classes that a layer of your own needs."""

from purenet.layers._bias import Bias
from purenet.layers._containers import Branch, Combine, Parallel, Residual, Sequential
from purenet.layers._conv import Conv
from purenet.layers._dense import Dense, Flatten
from purenet.layers._dropout import Dropout
from purenet.layers._layer import Layer
from purenet.layers._norm import BatchNorm
from purenet.layers._pool import AvgPool, MaxPool
from purenet.layers._recurrent import GRU, LSTM
from purenet.layers._scope import Scope

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "Branch",
    "Combine",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "Layer",
    "MaxPool",
    "Parallel",
    "Residual",
    "Scope",
    "Sequential",
]
