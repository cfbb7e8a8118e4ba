"""Small problems that many tests share, and with them their compiled programs."""

import contextlib

import jax
import numpy as np
import optax

import purenet as pn

MODEL = pn.Sequential(
    [
        pn.Conv(3, (3, 3)),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Dropout(0.25),
        pn.Flatten(),
        pn.Dense(8),
        pn.BatchNorm(),
        pn.Dense(2),
    ]
)
SMALL = pn.Sequential([pn.Flatten(), pn.Dropout(0.25), pn.Dense(2), pn.BatchNorm()])
ADAM, SGD = optax.adam(1e-2), optax.sgd(0.1)
METRICS = {"accuracy": pn.losses.accuracy}
IDENTITY = pn.Sequential([])


def stripes(count, seed=0):
    """Noisy pictures whose label says which half is brighter."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, 2, count)
    images = random.normal(size=(count, 4, 4, 1)) / 4
    images[:, :2] += labels[:, None, None, None]
    images[:, 2:] += 1 - labels[:, None, None, None]
    return images.astype(np.float32), labels.astype(np.int32)


def fit_stripes(**options):
    """Seven full batches and a last one of a single row."""
    options = {"batch_size": 8, "epochs": 3, "metrics": METRICS} | options
    return pn.fit(MODEL, pn.losses.cross_entropy, ADAM, stripes(57), **options)


def fit_small(optimizer=SGD, data=None, **options):
    """Seven full batches, for tests that need no convolution and no short batch."""
    data, options = data or stripes(56), {"batch_size": 8, "epochs": 3} | options
    return pn.fit(SMALL, pn.losses.cross_entropy, optimizer, data, **options)


def output_as_loss(outputs, targets):
    return outputs


def fit_losses(losses, **options):
    """A run in which each example's loss is given."""
    data = np.float32(losses), None
    return pn.fit(IDENTITY, output_as_loss, SGD, data, **{"epochs": 1} | options)


def bits(result):
    weights = jax.tree.leaves((result.params, result.state))
    return [np.asarray(a).tobytes() for a in [*weights, result.step_losses]], result.history


@contextlib.contextmanager
def counting_compilations():
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def after_each_dispatch(monkeypatch, action):
    """Calls `action(steps so far)` whenever the loop has waited for the device."""
    wait = jax.block_until_ready

    def watched(results):
        if hasattr(state := isinstance(results, tuple) and results[0], "step"):
            action(int(state.step))
        return wait(results)

    monkeypatch.setattr(jax, "block_until_ready", watched)


def unroll_as_on_a_gpu(monkeypatch):
    """Small steps then go 16 at a time, in an epoch that has as many."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


class Interruption(Exception):
    pass


def interrupt_after(epoch):
    def on_epoch(end):
        if end.record["epoch"] == epoch:
            raise Interruption

    return on_epoch


class Clock(pn.Layer):
    """Its one weight counts steps under `sgd(1)`. Inference looks it up in `scores`."""

    scores: tuple[float, ...]
    blows_up_at: float = np.inf

    def forward(self, scope, x):
        time = scope.param("time", (), jax.nn.initializers.zeros)
        if scope.train:
            return x - time + jax.numpy.where(time >= self.blows_up_at, np.nan, 0)
        return x + jax.numpy.array((np.nan, *self.scores))[time.astype(int)]


ONE, TEN = optax.sgd(1.0), optax.sgd(10.0)


def fit_clock(scores, stop, optimizer=ONE, blows_up_at=np.inf, **options):
    """One step an epoch, and the given validation loss after each."""
    data = np.zeros(1, np.float32), None
    options = {"batch_size": 1, "epochs": len(scores), "validation": data, "stop": stop} | options
    return pn.fit(Clock(scores, blows_up_at), output_as_loss, optimizer, data, **options)
