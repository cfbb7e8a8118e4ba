"""After an upgrade, a resume tells a changed program from one that is only traced otherwise."""

import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.line import X, Y, fit_line
from tests.train.problems import Interruption, after_each_dispatch, counting_compilations

pytestmark = pytest.mark.filterwarnings("ignore:.*the run resumes, but its bits")

DATA = np.float32(np.arange(8).reshape(4, 2) / 8), np.float32([[1], [0], [2], [1]])
slow = pytest.mark.slow


def upgrade(monkeypatch, library="purenet"):
    if library == "purenet":  # As a new comment in its source does.
        monkeypatch.setattr("purenet.runs._identity._source_digest", lambda: "another")
    else:
        monkeypatch.setattr(f"{library}.__version__", "99")


def network(activation=jax.nn.relu, epsilon=1e-6, width=8):
    return pn.Sequential([pn.Dense(width), pn.LayerNorm(epsilon=epsilon), activation, pn.Dense(1)])


def sgd(factors=None, **options):
    rate = optax.piecewise_constant_schedule(0.1, factors or {5000: 0.1, 9000: 0.2})
    return optax.sgd(rate, **{"momentum": 0.9} | options)


def relu_otherwise(x):
    return jnp.where(x > 0, x, 0)


def update_otherwise(gradients, opt_state, params):
    return sgd().update(jax.tree.map(lambda g: 2 * g - g, gradients), opt_state, params)


def fit(folder, epochs=2, **changes):
    parts = {
        "model": network(),
        "loss": pn.losses.squared_error,
        "optimizer": sgd(),
        "metrics": {"error": pn.losses.absolute_error},
        "augment": lambda key, x: x + 0.1,
    }
    options = {"batch_size": 4, "epochs": epochs, "run_dir": folder, "resume": bool(folder)}
    return pn.fit(data=DATA, **parts | changes, **options)


@pytest.fixture(scope="module")
def one_step(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("run"), epochs=1)
    return folder


@pytest.fixture
def run(one_step, tmp_path):
    return shutil.copytree(one_step, tmp_path / "run")


def test_a_new_run_compiles_nothing_for_its_folder(tmp_path):
    options = {"loss": lambda y, t: 0.37 * (y - t) ** 2, "metrics": {"size": lambda y, _: abs(y)}}
    fit_line(**options)
    with counting_compilations() as names:
        fit_line(**options, run_dir=tmp_path)
    assert names in ([], ["jit(run_loop)"])  # The step itself, as `explain` can read it.


@pytest.mark.parametrize(
    ("library", "change", "part"),
    [
        ("purenet", {"optimizer": sgd({5100: 0.1, 9000: 0.2})}, "optimizer"),
        ("purenet", {"optimizer": sgd(nesterov=True)}, "optimizer"),
        ("optax", {"optimizer": sgd({5001: 0.1, 9000: 0.2})}, "optimizer"),
        ("optax", {"optimizer": sgd({5000: 0.2, 9000: 0.1})}, "optimizer"),
        ("jax", {"optimizer": sgd({5000: 0.5, 9000: 0.2})}, "optimizer"),
        ("jax", {"optimizer": sgd(momentum=0.8)}, "optimizer"),
        ("purenet", {"model": network(jnp.tanh)}, "model"),
        ("jax", {"model": network(epsilon=1.01e-6)}, "model"),  # No loss would show it.
        ("purenet", {"metrics": {"error": pn.losses.squared_error}}, "metric error"),
        pytest.param("jax", {"optimizer": sgd(nesterov=True)}, "optimizer", marks=slow),
        pytest.param("jax", {"loss": pn.losses.absolute_error}, "loss", marks=slow),
        pytest.param("purenet", {"augment": lambda key, x: x - 0.1}, "augment", marks=slow),
    ],
)
def test_a_changed_program_is_refused_and_the_folder_stays(run, library, change, part, monkeypatch):
    upgrade(monkeypatch, library)
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    with pytest.raises(pn.RunError, match=f"as the {part} changed. Go back"):
        fit(run, **change)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("library", [None, "purenet"])
def test_a_wider_layer_is_named_as_the_model_alone(run, library, monkeypatch):
    if library:
        upgrade(monkeypatch, library)
    with pytest.raises(pn.RunError, match=r"as the model changed\. Go back"):
        fit(run, model=network(width=9))


def test_programs_that_are_only_written_otherwise_resume(run, monkeypatch):
    changes = {
        "loss": lambda y, t: ((y - t) * 0.25 * (y - t) * 4).sum(1),
        "model": network(relu_otherwise),
        "metrics": {"error": lambda y, t: jnp.maximum(y - t, t - y)},
        "optimizer": sgd()._replace(update=update_otherwise),
    }
    with pytest.raises(pn.RunError, match="the model changed; the loss changed; the metric"):
        fit(run, **changes)
    upgrade(monkeypatch, "optax")
    with pytest.warns(UserWarning, match="optax was") as caught:
        resumed = fit(run, **changes)
    assert len(caught) == 1
    assert resumed.history[1] == pytest.approx(fit(None).history[1], rel=1e-5)


def test_a_comparison_names_a_program_only_if_the_losses_differ(tmp_path, monkeypatch):
    fit_line(run_dir=tmp_path / "first")
    upgrade(monkeypatch)
    fit_line(run_dir=tmp_path / "same", loss=lambda y, t: (t - y) * (t - y))
    fit_line(run_dir=tmp_path / "other", loss=lambda y, t: 2 * (t - y) * (t - y))
    same, other = (pn.compare_runs(tmp_path / "first", tmp_path / n) for n in ("same", "other"))
    assert [clause.split()[0] for clause in same.differences] == ["purenet_source"]
    assert other.differences[0].startswith("the loss may have changed")


def test_chaos_that_amplifies_rounding_is_no_change(tmp_path, monkeypatch):
    def loop(formula, steps):
        def step(x, batch, key):
            for _ in range(4):
                x = formula(x)
            return x, {"x": x}

        options = {"batch_size": 4, "steps": steps, "run_dir": folder, "resume": True}
        return pn.train_loop(step, 0.3, X, **options).step_values["x"]

    folder = tmp_path / "first"
    stored = loop(lambda x: 3.99 * x * (1 - x), 8)
    upgrade(monkeypatch)
    with pytest.raises(pn.RunError, match="as the step changed"):
        loop(lambda x: 3.98 * x * (1 - x), 9)
    assert loop(lambda x: 3.99 * x - 3.99 * x * x, 9)[:8].tolist() == stored.tolist()
    folder = tmp_path / "second"
    assert abs(loop(lambda x: 3.99 * x - 3.99 * x * x, 8) - stored).max() > 0.01


def test_the_optimizer_inside_a_step_of_ones_own_is_compared(tmp_path, monkeypatch):
    def loop(boundary, gradient=lambda w: 2 * w, limit=30.0):
        optimizer = optax.chain(optax.clip(limit), sgd({boundary: 0.1}))

        def step(carry, batch, key):
            update, opt_state = optimizer.update(gradient(carry[0]), carry[1])
            return (carry[0] + update, opt_state), {"loss": carry[0] ** 2}

        carry = 1.0, optimizer.init(1.0)
        return pn.train_loop(step, carry, X, batch_size=4, steps=2, run_dir=tmp_path, resume=True)

    loop(5000)
    upgrade(monkeypatch)
    for change in ({"boundary": 5100}, {"boundary": 5000, "limit": 40.0}):
        with pytest.raises(pn.RunError, match="as the step changed"):
            loop(**change)
    assert loop(5000, lambda w: (3 * w + 3 * w) / 3).history[-1]["step"] == 2


@slow
def test_bfloat16_may_round_otherwise_but_not_compute_another_function(tmp_path, monkeypatch):
    def fit_half(folder, activation):
        model = pn.Sequential([pn.Cast("bfloat16"), pn.Dense(8), activation, pn.Dense(1)])
        return fit(folder, epochs=6, model=model).step_losses

    def tanh_otherwise(x):
        return jnp.sinh(x) / jnp.cosh(x)

    stored = fit_half(tmp_path, jnp.tanh)
    assert abs(fit_half(None, tanh_otherwise) / stored - 1).max() > 1e-4
    upgrade(monkeypatch)
    with pytest.raises(pn.RunError, match="as the model changed"):
        fit_half(tmp_path, jax.nn.relu)
    assert fit_half(tmp_path, tanh_otherwise).tolist() == stored.tolist()


def squared_otherwise(y, t):
    return (t - y) * (t - y)


def test_a_run_that_has_no_record_yet_is_held_to_its_open_steps(tmp_path, monkeypatch):
    def crash(steps):
        if steps == 3:
            raise Interruption

    options = {"batch_size": 1, "run_dir": tmp_path, "resume": True}
    with monkeypatch.context() as patch:
        after_each_dispatch(patch, crash)
        with pytest.raises(Interruption):
            fit_line(**options, steps_per_dispatch=1, checkpoint_seconds=0)
    upgrade(monkeypatch)
    with pytest.raises(pn.RunError, match="as the loss changed"):
        fit_line(**options, loss=pn.losses.absolute_error)
    losses = fit_line(**options, loss=squared_otherwise).step_losses
    assert losses == pytest.approx(0.64 ** np.arange(4), rel=1e-5)


def test_a_ladder_is_run_again_with_the_optimizer_of_its_first_record(tmp_path, monkeypatch):
    ladder, stop = [optax.sgd(1e30), optax.sgd(0.1)], pn.Stop(patience=5)
    options = {"batch_size": 1, "validation": (X, Y), "stop": stop, "resume": True}
    assert fit_line(ladder, **options, run_dir=tmp_path).history[0]["stage"] == 1
    upgrade(monkeypatch)
    result = fit_line(ladder, **options, run_dir=tmp_path, epochs=2, loss=squared_otherwise)
    assert result.step_losses == pytest.approx(0.64 ** np.arange(8), rel=1e-5)


class Scaled(pn.Layer):
    at_inference: float

    def forward(self, scope, x):
        kernel = scope.param("kernel", (1, 1), jax.nn.initializers.ones)
        return x * kernel * (1 if scope.train else self.at_inference)


def tally(power, factor=1):
    return lambda y, _: pn.losses.Tally(
        lambda s: (s / factor) ** power, sums={"s": factor * y.sum()}
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metrics": {"size": tally(2)}}, "the score of size"),
        ({"metrics": {"size": tally(2, factor=4)}}, "the metric size or the score of size"),
        ({"model": Scaled(2.0)}, "the model"),
        ({"metrics": {"size": tally(1, factor=4)}}, None),
    ],
)
def test_what_only_validation_shows_must_give_its_scores(change, cause, tmp_path, monkeypatch):
    stop = pn.Stop(patience=5, metric="size", mode="min")
    options = {"model": Scaled(1.0), "metrics": {"size": tally(1)}, "validation": (X, Y)}
    options |= {"stop": stop, "run_dir": tmp_path, "resume": True}
    fit_line(**options)
    upgrade(monkeypatch)
    if cause:
        with pytest.raises(pn.RunError, match=f"as {cause} changed"):
            fit_line(**options | change, epochs=2)
    else:
        history = fit_line(**options | change, epochs=2).history
        assert history[1]["validation_size"] == pytest.approx(4 * 0.64)


@pytest.mark.parametrize("library", [None, "purenet"])
def test_a_report_refuses_another_model_of_the_same_shapes(run, library, monkeypatch):
    monkeypatch.setattr("purenet.train._report.run_page", lambda *_: b"page")
    if library:  # It also traces a layer otherwise.
        upgrade(monkeypatch, library)
        monkeypatch.setattr(jax.lax, "rsqrt", lambda x: x**-0.5)
    assert pn.write_report(run, network(), DATA).read_bytes() == b"page"
    for model in (network(jnp.tanh), network(epsilon=1e-4)):
        with pytest.raises(pn.RunError, match="computes something else than the one that was"):
            pn.write_report(run, model, DATA)


@dataclasses.dataclass(frozen=True, eq=False)
class Limits:
    low: float = -9.0
    high: float = 9.0
    shift: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2, np.float32))


class Clipped(pn.Layer):
    limits: Limits
    source: str = dataclasses.field(default="", compare=False)

    def forward(self, scope, x):
        x = x * scope.param("kernel", (1, 1), jax.nn.initializers.ones)
        return jnp.clip(x + self.limits.shift[0], self.limits.low, self.limits.high)


def test_after_an_upgrade_a_report_goes_by_the_settings_that_decide_outputs(tmp_path, monkeypatch):
    fit_line(model=Clipped(Limits(high=2.0), "first"), run_dir=tmp_path)
    upgrade(monkeypatch)
    monkeypatch.setattr(jnp, "clip", lambda x, low, high: jnp.maximum(jnp.minimum(x, high), low))
    monkeypatch.setattr("purenet.train._report.run_page", lambda *_: b"page")
    assert pn.write_report(tmp_path, Clipped(Limits(high=2.0), "moved"), (X, Y)).exists()
    with pytest.raises(pn.RunError, match="computes something else than the one that was"):
        pn.write_report(tmp_path, Clipped(Limits(low=2.0), "first"), (X, Y))


def test_a_bfloat16_run_of_the_first_release_resumes_whichever_version_it_noted(tmp_path):
    """Purenet 0.1.0 stored two epochs of this call, from a checkout, while pip had 0.2.0.

    It had `jax.nn.relu`. The maximum stands for a layer that has been traced otherwise since.
    """
    folder = shutil.copytree(Path(__file__).with_name("bfloat16-v1"), tmp_path / "run")
    result = pn.fit(
        pn.Sequential([pn.Dense(1, use_bias=False), lambda x: jnp.maximum(x, 0)]),
        pn.losses.squared_error,
        optax.sgd(0.2),
        (np.full((4, 256), 1 / 256, np.float32), Y),
        params={"dense_0": {"kernel": jnp.ones((256, 1), jnp.bfloat16)}},
        batch_size=1,
        epochs=3,
        run_dir=folder,
        resume=True,
    )
    # That release rounded each update away. In float32, a step scales the output by this factor.
    factor = 1 - 0.2 * 2 / 256
    np.testing.assert_allclose(result.step_losses, [1] * 8 + [*factor ** np.arange(0, 8, 2)], 1e-5)
