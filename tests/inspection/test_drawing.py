import itertools
from xml.etree import ElementTree

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import pytest
from PIL import Image

import purenet as pn
from purenet.inspection._drawing import layout
from tests.inspection.models import CNN, IMAGES, RESIDUAL, TWO_INPUTS, VECTORS, Scanned


def wiring(model, x):
    nodes = pn.draw(model, x).nodes
    return {node.title: {nodes[source].title for source in node.sources} for node in nodes}


def test_a_fused_run_is_one_node_with_the_shape_of_its_result():
    nodes = pn.draw(CNN, IMAGES).nodes
    assert [(node.kind, node.title, node.shape) for node in nodes] == [
        ("input", "input", "2x8x8x3"),
        ("fused", "conv_0 + relu_0 + max_pool_0", "2x4x4x4"),
        ("layer", "flatten_0", "2x64"),
        ("layer", "head", "2x5"),
        ("output", "output", "2x5"),
    ]


def test_a_skip_connection_meets_the_body_at_the_sum():
    assert wiring(RESIDUAL, VECTORS) == {
        "input": set(),
        "dense_0": {"input"},
        "block/body/dense_0": {"dense_0"},
        "block/body/batch_norm_0": {"block/body/dense_0"},
        "block": {"dense_0", "block/body/batch_norm_0"},
        "dropout_0": {"block"},
        "output": {"dropout_0"},
    }


def test_two_inputs_keep_their_own_branches():
    found = wiring(TWO_INPUTS, (VECTORS, VECTORS))
    assert found["parallel_0/dense_1"] == {"input[1]"}
    assert found["combine_0"] == {"parallel_0/dense_0", "parallel_0/dense_1"}


def test_the_wiring_of_a_users_layer_is_read_from_what_it_computes():
    class Gate(pn.Layer):
        def forward(self, scope, x):
            gate = scope.run("loop", Scanned(pn.Dense(4), 3), x["a"])
            return jnp.tanh(gate) * x["b"]

    assert wiring(Gate(), dict.fromkeys("abc", VECTORS)) == {
        **{f"input['{name}']": set() for name in "abc"},
        "loop/cell": {"input['a']"},
        "model": {"loop/cell", "input['b']"},
        "output": {"model"},
    }


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.lists(st.tuples(st.integers(20, 300), st.sets(st.integers(0, 9))), min_size=1))
def test_no_box_overlaps_another_box_or_an_edge(graph):
    sources = [[s for s in feeding if s < place] for place, (_, feeding) in enumerate(graph)]
    slots, edges = layout([width for width, _ in graph], sources, gap=10)
    for a, b in itertools.combinations({*slots, *itertools.chain(*edges)}, 2):
        assert a.row != b.row or abs(a.x - b.x) > (a.width + b.width) / 2


def test_pictures_are_written_by_suffix_and_names_stay_text(tmp_path):
    name = r"<b>&$\frac$"
    drawing = pn.draw(pn.Sequential([pn.Dense(1, name=name)]), VECTORS)
    assert name in ElementTree.fromstring(drawing._repr_svg_()).itertext()
    drawing.save(tmp_path / "new" / "model.png")
    with Image.open(tmp_path / "new" / "model.png") as picture:
        assert picture.convert("L").getextrema() == (0, 255)
    with pytest.raises(ValueError, match=r"end it in \.svg"):
        drawing.save(tmp_path / "model.dot")
