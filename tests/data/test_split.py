import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from purenet.data import split

ROWS = np.arange(20)


def held_rows(labels, share, **options):
    return split((np.arange(len(labels)), labels), share, **options)[1][0].tolist()


def test_the_choice_is_splitmix64_of_the_seed():
    def output(seed, row):
        start = int.from_bytes(hashlib.sha256(f"split/{seed}".encode()).digest()[:8], "big")
        bits = (start + (row + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    for seed in (0, np.uint32(7), 2**32 - 1):
        order = sorted(range(20), key=lambda row, seed=seed: output(seed, row))
        assert held_rows(ROWS, 0.25, seed=seed) == sorted(order[:5])


def test_the_choice_is_pinned():
    assert held_rows(ROWS, 0.25) == [1, 4, 5, 8, 15]
    assert held_rows(ROWS % 3, 0.25, seed=1, stratify=True) == [3, 4, 14, 15, 16]


def test_every_example_lands_in_one_part_in_order_with_its_target():
    rest, held = split(({"a": ROWS, "b": (ROWS * 2,)}, ROWS * 3), 0.3)
    assert sorted([*rest[0]["a"], *held[0]["a"]]) == list(ROWS)
    for inputs, targets in (rest, held):
        assert (np.diff(inputs["a"]) > 0).all()
        np.testing.assert_array_equal(inputs["b"][0], inputs["a"] * 2)
        np.testing.assert_array_equal(targets, inputs["a"] * 3)


def test_inputs_without_targets_can_be_split():
    (rest, nothing), (held, _) = split((ROWS, None), 0.5)
    assert (len(rest), len(held), nothing) == (10, 10, None)


@pytest.mark.parametrize(
    ("count", "share", "held"), [(100, 0.29, 29), (10, 0.25, 3), (3, 0.01, 1), (3, 0.99, 2)]
)
def test_the_share_is_rounded_and_leaves_no_part_empty(count, share, held):
    assert len(held_rows(np.arange(count), share)) == held


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), max_size=6), st.floats(0.1, 0.9), st.integers(0, 9))
def test_each_class_gives_its_share_and_keeps_an_example(sizes, share, seed):
    sizes = np.array([40, *sizes])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    wanted = len(held_rows(labels, share))
    rows = held_rows(labels, share, seed=seed, stratify=True)
    held = np.bincount(labels[rows], minlength=len(sizes))
    assert (np.abs(held - sizes * wanted / len(labels)) < 1).all()
    assert (held < sizes).all()
    if (sizes * (1 - wanted / len(labels)) >= 1).all():
        assert len(rows) == wanted


def test_every_form_of_labels_gives_the_same_strata():
    labels = ROWS % 3
    expected = held_rows(labels, 0.4, stratify=True)
    names = np.array(["z", "y", "x"])[labels]
    for form in (labels[:, None], labels.astype(float), np.eye(3)[labels], names):
        assert held_rows(form, 0.4, stratify=True) == expected


@pytest.mark.parametrize(
    ("pair", "share", "options", "message"),
    [
        (ROWS, 0.1, {}, "must be a pair"),
        (([1, 2], [3, 4]), 0.5, {}, "np.asarray"),
        ((ROWS, ROWS[1:]), 0.1, {}, r"has 20, pair\[1\] has 19"),
        ((ROWS[:1], None), 0.1, {}, "at least 2"),
        ((ROWS, ROWS), 10, {}, "between 0 and 1"),
        ((ROWS, ROWS), float("nan"), {}, "between 0 and 1"),
        ((ROWS, ROWS), 0.1, {"seed": -1}, "seed must be"),
        ((ROWS, ROWS), 0.1, {"stratify": ROWS}, "True or False"),
        ((ROWS, None), 0.1, {"stratify": True}, "got None"),
        ((ROWS, ROWS / 7), 0.1, {"stratify": True}, "class numbers"),
        ((ROWS, ROWS), 0.1, {"stratify": True}, "too few examples"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(pair, share, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        split(pair, share, **options)
