from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest

import purenet as pn
from tests.inspection.models import (
    CNN,
    IMAGES,
    RESIDUAL,
    TWO_INPUTS,
    VECTORS,
    Scanned,
    Stacked,
    Twice,
)

DENSE_FLOPS = 2 * 2 * 4 * 4  # Of Dense(4) on VECTORS.


def test_every_layer_has_its_shape_parameters_and_flops_even_in_a_fused_run():
    summary = pn.summary(CNN, IMAGES)
    assert {p: (r.output.shape, r.parameters, r.flops) for p, r in summary.rows.items()} == {
        "": ((2, 5), 0, 0),
        "conv_0": ((2, 8, 8, 4), 27 * 4 + 4, 2 * (2 * 8 * 8 * 4) * 27),
        "relu_0": ((2, 8, 8, 4), 0, 0),
        "max_pool_0": ((2, 4, 4, 4), 0, 0),
        "flatten_0": ((2, 64), 0, 0),
        "head": ((2, 5), 64 * 5 + 5, 2 * 2 * 64 * 5),
    }
    assert (summary.parameters, summary.parameter_bytes, summary.flops) == (437, 1748, 28928)
    assert "437 parameters (1.75 kB)\n28.9 kFLOPs" in str(summary)


def test_state_is_counted_apart_from_parameters():
    summary = pn.summary(RESIDUAL, VECTORS)
    assert summary.rows["block/body/batch_norm_0"].parameters == 8
    assert (summary.parameters, summary.state_values) == (48, 8)


def test_shared_weights_count_once_and_their_work_twice():
    row = pn.summary(Twice(pn.Dense(4)), VECTORS).rows["inner"]
    assert (row.parameters, row.flops, row.runs) == (20, 2 * DENSE_FLOPS, 2)


def test_a_layer_under_scan_has_its_full_path_and_counts_every_step():
    model = pn.Sequential([Scanned(Scanned(pn.Sequential([pn.Dense(4)]), 3), 5, name="loop")])
    summary = pn.summary(model, VECTORS)
    row = summary.rows["loop/cell/cell/dense_0"]
    assert (row.parameters, row.flops, row.runs) == (20, 15 * DENSE_FLOPS, 15)
    assert summary.flops_are_exact


def test_equal_children_under_a_transform_keep_their_own_paths():
    class Pair(pn.Layer):
        def forward(self, scope, x):
            cell = pn.Dense(4)
            (a, _), (b, _) = scope.pure("a", cell, x), scope.pure("b", cell, x)
            return jax.vmap(lambda row: cell(a, cell(b, cell(a, row))))(x)

    rows = pn.summary(Pair(), VECTORS).rows
    assert (rows["a"].flops, rows["b"].flops) == (2 * DENSE_FLOPS, DENSE_FLOPS)


def test_equal_blocks_that_a_scan_stacks_count_for_the_layer_around_them():
    model = pn.Sequential([Stacked([pn.Sequential([pn.Dense(4)])] * 3, name="stack")])
    rows = pn.summary(model, VECTORS).rows
    assert list(rows) == ["", "stack"]
    assert (rows["stack"].parameters, rows["stack"].flops) == (60, 3 * DENSE_FLOPS)


def test_equal_blocks_that_are_taken_and_run_in_turn_keep_their_own_paths():
    class Rematerialized(pn.Layer):
        def forward(self, scope, x):
            cell = pn.Dense(4)
            for name in "abc":
                x = jax.checkpoint(cell)(scope.pure(name, cell, x)[0], x)
            return x

    rows = pn.summary(Rematerialized(), VECTORS).rows
    assert [rows[name].flops for name in "abc"] == [DENSE_FLOPS] * 3


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_a_child_whose_trace_jax_has_cached_is_seen_every_time(transform):
    cell = pn.Dense(4)
    cached = transform(cell)

    class Wrapped(pn.Layer):
        def forward(self, scope, x):
            return cached(scope.pure("cell", cell, x)[0], x)

    for _ in range(2):
        assert pn.summary(Wrapped(), VECTORS).rows["cell"].flops == DENSE_FLOPS


@pytest.mark.parametrize(
    "control",
    [
        lambda f, x: jax.lax.while_loop(lambda x: x.sum() < 9, f, x),
        lambda f, x: jax.lax.cond(x.sum() < 9, f, jnp.negative, x),
    ],
)
def test_work_that_depends_on_values_counts_once_and_says_so(control):
    class Own(pn.Layer):
        def forward(self, scope, x):
            weights = scope.param("weights", (4, 4), jax.nn.initializers.ones)
            return control(lambda x: x @ weights, x)

    summary = pn.summary(Own(), VECTORS)
    assert (summary.parameters, summary.flops, summary.flops_are_exact) == (16, DENSE_FLOPS, False)
    assert "counts once" in str(summary)


def test_groups_strides_and_transposition_are_not_charged_for_zeros():
    grouped = pn.Conv(6, (3, 3), strides=2, groups=3)
    assert pn.summary(grouped, IMAGES).flops == 2 * (2 * 4 * 4 * 6) * 9

    def enlarge(x):
        return pn.kernels.conv_transpose(x, jnp.ones((3, 3, 3, 5)), strides=2)

    assert pn.summary(enlarge, IMAGES).flops == 2 * (2 * 8 * 8 * 3) * 9 * 5


def test_long_paths_fold_into_80_columns_and_lose_nothing():
    text = str(pn.summary(pn.Sequential([pn.Dense(123456, name="Q" * 150)]), VECTORS))
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("Q") == 150
    assert "617,280" in text.splitlines()[3]
    assert "(2x4, 2x4)" in str(pn.summary(TWO_INPUTS, (VECTORS, VECTORS)))


def test_a_shape_in_place_of_an_input_is_told_the_fix():
    with pytest.raises(TypeError, match=r"ShapeDtypeStruct\(\(2, 4\)"):
        pn.summary(RESIDUAL, (2, 4))


def test_names_stay_text_in_a_terminal_and_in_html():
    summary = pn.summary(pn.Sequential([pn.Dense(1, name="<b>&[red]\x1b[2J")]), VECTORS)
    assert r"<b>&[red]\x1b[2J" in str(summary)
    table = ElementTree.fromstring(summary._repr_html_().partition("<p>")[0])
    assert r"<b>&[red]\x1b[2J" in table.itertext()


def test_in_a_notebook_a_model_shows_as_the_code_that_makes_it():
    inner = pn.Sequential([pn.Dense(4, name="é"), pn.Dropout(0.1), pn.LayerNorm()])
    model = pn.Sequential([pn.Conv(8, (3, 3), strides=2), jax.nn.relu, pn.Residual(inner)])
    shown = model._repr_mimebundle_(include=None, exclude=None)["text/plain"]
    assert eval(shown, vars(pn) | {"relu": jax.nn.relu}) == model
    assert ("        relu," in shown.splitlines(), "use_bias" in shown) == (True, False)


def test_in_a_notebook_a_model_shows_no_secret():
    class Remote(pn.Layer):
        api_key: str
        sources: tuple[str, ...]

    shown = Remote("hush", ("s3://ada:hush@bucket",))._repr_mimebundle_()["text/plain"]
    assert shown == "Remote(api_key='***', sources=('s3://***@bucket',))"
    shown = Remote(("hush",), ())._repr_mimebundle_()["text/plain"]
    assert shown == "Remote(api_key=('***',), sources=())"
