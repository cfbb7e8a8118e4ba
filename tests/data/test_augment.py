import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from PIL import Image
from scipy import ndimage, stats

import purenet as pn
from purenet.data.augment import (
    Compose,
    CutMix,
    Cutout,
    Flip,
    MixUp,
    RandomResizedCrop,
    Rotate,
    Scale,
    Shift,
)

HEIGHT, WIDTH = 9, 12
PICTURES = np.random.default_rng(0).uniform(0.1, 1, (200, HEIGHT, WIDTH, 3)).astype(np.float32)
EVERYTHING = Compose([Rotate(30), Scale(0.8, 1.25), Flip(vertical=True), Shift(1), Cutout(2)])
# Each pixel holds its own place, counted from the centre, as the complex number x + iy.
PLACES = np.arange(WIDTH) - 5.5 + 1j * (np.arange(HEIGHT)[:, None] - 4)
LABELS = np.arange(200, dtype=np.int32) % 5
# Each pixel has a label of its own, which float32 could not hold.
MASKS = 2**25 + np.arange(200 * HEIGHT * WIDTH, dtype=np.int32).reshape(200, HEIGHT, WIDTH)
QUICK = {"xla_backend_optimization_level": 0}  # Compiling is all of the time here.


@functools.partial(jax.jit, static_argnums=0, compiler_options=QUICK)
def call(augment, key, *batch):
    return augment(key, *batch)


def run_pair(augment, targets, pictures=PICTURES):
    return jax.tree.map(np.asarray, call(augment, jax.random.key(0), pictures, targets))


def run(augment, pictures=PICTURES, seed=0):
    return np.asarray(call(augment, jax.random.key(seed), pictures))


def with_places(augment):
    """The first channel of each augmented picture, and where each of its pixels came from."""
    pictures = PICTURES.copy()
    pictures[..., 1], pictures[..., 2] = PLACES.real, PLACES.imag
    result = run(augment, pictures)
    return result[..., 0], result[..., 1] + 1j * result[..., 2]


def which(results, candidates):
    """For each result, the one candidate that it equals."""
    equal = np.array([(results == candidate).all((1, 2, 3)) for candidate in candidates])
    assert (equal.sum(0) == 1).all()
    return equal.argmax(0)


def test_shift_moves_each_picture_by_its_own_whole_pixels_and_fills_the_gap():
    framed = np.pad(PICTURES, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-3)
    crops = [framed[:, y : y + HEIGHT, x : x + WIDTH] for y in range(3) for x in range(3)]
    counts = np.bincount(which(run(Compose([Shift(1)], fill=-3)), crops), minlength=9)
    assert counts.min() > 10


def test_flip_mirrors_half_of_the_pictures_along_the_chosen_axes_only():
    mirrors = [PICTURES, PICTURES[:, :, ::-1], PICTURES[:, ::-1], PICTURES[:, ::-1, ::-1]]
    upside_down = Flip(horizontal=False, vertical=True)
    for flip, shares in ((Flip(), [0.5, 0.5, 0, 0]), (upside_down, [0.5, 0, 0.5, 0])):
        counts = np.bincount(which(run(flip), mirrors), minlength=4)
        np.testing.assert_allclose(counts / 200, shares, rtol=0.3)


def test_cutout_blanks_one_square_around_any_pixel():
    def blanked(y, x):
        result = PICTURES.copy()
        result[:, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2] = 0
        return result

    squares = [blanked(y, x) for y in range(HEIGHT) for x in range(WIDTH)]
    rows, columns = np.divmod(which(run(Cutout(3)), squares), WIDTH)
    assert (set(rows), set(columns)) == (set(range(HEIGHT)), set(range(WIDTH)))


def test_turning_and_scaling_are_one_bilinear_resampling_over_the_whole_range():
    results, sources = with_places(Compose([Rotate(30), Compose([Scale(0.8, 1.25)])]))
    maps = sources[:, 4, 7] / PLACES[4, 7]  # A product with it turns and scales.
    for values, low, high in ((np.angle(maps, deg=True), -30, 30), (1 / abs(maps), 0.8, 1.25)):
        assert low <= values.min() <= values.max() <= high
        np.testing.assert_allclose(
            np.sort(values), np.linspace(low, high, 200), atol=(high - low) / 10
        )
    for picture, result, source in zip(
        PICTURES, results, maps[:, None, None] * PLACES, strict=True
    ):
        places = [source.imag + 4, source.real + 5.5]
        expected = ndimage.map_coordinates(picture[..., 0], places, order=1, mode="grid-constant")
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_parts_apply_in_turn_and_keep_their_draws_beside_other_kinds():
    parts = [Shift(2), Flip(), Cutout(3)]
    expected = PICTURES
    for part in parts:
        expected = run(part, expected)
    np.testing.assert_array_equal(run(Compose(parts)), expected)


def test_functions_are_parts_and_each_gets_its_own_key():
    def noise(key, pictures):
        return jnp.concatenate([pictures[..., 1:], jax.random.uniform(key, (1, 1, 1, 1))], -1)

    result = run(Compose([noise, noise]), np.full((1, 1, 1, 3), 7, np.float32)).ravel()
    assert result[0] == 7
    assert result[1] != result[2]


def boxes_of(masks):
    """(top, left, bottom, right) of each crop of `MASKS` that was enlarged."""
    rows, columns = np.divmod((masks - 2**25) % (HEIGHT * WIDTH), WIDTH)
    return np.stack([rows[:, 0, 0], columns[:, 0, 0], rows[:, -1, 0] + 1, columns[:, 0, -1] + 1], 1)


@functools.cache
def cropped(size, **options):
    return run_pair(Compose([RandomResizedCrop(size, **options)], targets="mask"), MASKS)


@pytest.mark.parametrize("size", [(16, 32), (4, 8)])
def test_a_resized_crop_is_pillows_crop_and_resize_for_pictures_and_masks(size):
    boxes = boxes_of(cropped((16, 32))[1])
    for index, (top, left, bottom, right) in enumerate(boxes):
        for given, result, method in zip(
            (PICTURES[..., :1], MASKS), cropped(size), (Image.BILINEAR, Image.NEAREST), strict=True
        ):
            box = Image.fromarray(given[index].squeeze()).crop((left, top, right, bottom))
            found = np.atleast_3d(result[index])[..., 0]
            np.testing.assert_allclose(found, box.resize(size[::-1], method), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_crop_that_cannot_fit_takes_the_centre():
    assert (boxes_of(cropped(16, scale=(1, 1), ratio=(3, 4))[1]) == [2, 0, 6, 12]).all()


@pytest.mark.slow
def test_crops_are_spread_as_torchvisions():
    import torch
    from torchvision import transforms

    torch.manual_seed(0)
    draw = transforms.RandomResizedCrop.get_params
    theirs = np.array(
        [draw(torch.zeros(3, HEIGHT, WIDTH), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)]
    )
    augment, masks = Compose([RandomResizedCrop(16)], targets="mask"), np.tile(MASKS, (20, 1, 1))
    ours = boxes_of(run_pair(augment, masks, np.tile(PICTURES, (20, 1, 1, 1)))[1])
    ours[:, 2:] -= ours[:, :2]
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 0.01


@pytest.mark.slow
def test_masks_take_the_nearest_label_and_only_moves_touch_them():
    def darken(key, pictures):
        return pictures.at[..., 0].multiply(0.5)

    moves = [Rotate(30), Scale(0.8, 1.25), Flip(), Shift(1)]
    augment = Compose(
        [*moves, darken, Compose([Cutout(3)], fill=1)], targets="mask", mask_fill=-100
    )
    pictures, masks = run_pair(augment, {"labels": MASKS, "ink": MASKS[..., None] % 2 * 1.0})
    np.testing.assert_array_equal(
        pictures, run(Compose([*moves, darken, Compose([Cutout(3)], fill=1)]))
    )
    sources = with_places(Compose(moves))[1]
    is_inside = run(Compose(moves), np.ones_like(PICTURES))[..., 0]
    found = np.take(PLACES, (masks["labels"] - 2**25) % PLACES.size) - sources
    assert np.abs([found.real, found.imag])[:, is_inside == 1].max() <= 0.5001
    assert (masks["labels"][is_inside == 0] == -100).all()
    expected = np.where(masks["labels"] < 0, -100, masks["labels"] % 2)
    np.testing.assert_array_equal(masks["ink"], expected[..., None])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16])
def test_masks_keep_their_type(dtype):
    augment = Compose([Rotate(9), RandomResizedCrop(5), CutMix()], targets="mask", mask_fill=1)
    masks = np.zeros(MASKS.shape, dtype)
    results = jax.eval_shape(augment, jax.random.key(0), np.uint8(PICTURES), masks)
    assert [(a.shape, a.dtype) for a in results] == [
        ((200, 5, 5, 3), "uint8"),
        ((200, 5, 5), dtype),
    ]


def test_mixup_blends_pictures_and_labels_by_one_share_from_a_beta_distribution():
    values = np.arange(200, dtype=np.float32)
    pictures, rows = run_pair(MixUp(0.4, num_classes=5), LABELS)
    own = rows[np.arange(200), LABELS]
    assert stats.kstest(own, stats.beta(0.4, 0.4).cdf).pvalue > 0.01
    for given, found in (
        (PICTURES, pictures),
        (np.eye(5)[LABELS], rows),
        (values, run_pair(MixUp(0.4), values)[1]),
    ):
        expected = own * given.T + (1 - own) * np.roll(given, 1, 0).T
        np.testing.assert_allclose(found, expected.T, rtol=1e-6, atol=1e-6)


def test_floats_beside_class_numbers_are_mixed_as_values():
    augment, worths = Compose([MixUp(num_classes=5)] * 2), np.float32([0.5, 1, 2.5, 7, 0])
    mixed = jax.jit(augment)(jax.random.key(0), PICTURES, (LABELS, worths[LABELS]))
    rows, values = mixed[1]
    np.testing.assert_allclose(values, np.asarray(rows) @ worths, atol=1e-5)


def test_cutmix_pastes_a_box_and_mixes_labels_by_its_area_or_pastes_the_masks():
    pictures, rows = run_pair(CutMix(num_classes=5), LABELS[:, None])
    pasted = (pictures != PICTURES).any(-1)
    np.testing.assert_array_equal(
        pasted, pasted.any(2, keepdims=True) & pasted.any(1, keepdims=True)
    )
    np.testing.assert_array_equal(pictures[pasted], np.roll(PICTURES, 1, 0)[pasted])
    share = pasted.mean((1, 2))[:, None]
    assert 0.15 < share.mean() < 0.35
    expected = (1 - share) * np.eye(5)[LABELS] + share * np.eye(5)[np.roll(LABELS, 1)]
    np.testing.assert_allclose(rows, expected, atol=1e-6)
    masks = run_pair(Compose([CutMix()], targets="mask"), MASKS)[1]
    np.testing.assert_array_equal(masks, np.where(pasted, np.roll(MASKS, 1, 0), MASKS))


@pytest.mark.slow
def test_crops_and_mixes_draw_pinned_values_under_other_flags_and_on_a_mesh():
    augment = Compose([RandomResizedCrop(4), MixUp(num_classes=5), CutMix()])
    with_masks = Compose([Rotate(9), RandomResizedCrop(4), CutMix()], targets="mask")
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.enable_x64(True), jax.threefry_partitionable(False), jax.set_mesh(mesh):
        batch = jax.device_put((PICTURES[:4], LABELS[:4], MASKS[:4]), jax.P("batch"))
        pictures, rows = run_pair(augment, batch[1], batch[0])
        masks = run_pair(with_masks, batch[2], batch[0])[1]
    np.testing.assert_allclose(rows.diagonal(), [0.3619, 0.6193, 0.3423, 0.7357], atol=1e-4)
    np.testing.assert_allclose(pictures[:, 1, 1, 0], [0.8482, 0.6131, 0.538, 0.8557], atol=1e-4)
    assert (masks[:, 1, 1] - 2**25).tolist() == [79, 126, 245, 361]
    assert (pictures.dtype, rows.dtype) == (np.float32, np.float32)


def test_a_mask_takes_the_nearest_label_where_a_move_leaves_the_image():
    masks = run_pair(Compose([Shift(3)], targets="mask"), MASKS)[1]
    framed = np.pad(MASKS, ((0, 0), (3, 3), (3, 3)), "edge")[..., None]
    crops = [framed[:, y : y + HEIGHT, x : x + WIDTH] for y in range(7) for x in range(7)]
    assert len(set(which(masks[..., None], crops))) > 40


@pytest.mark.slow
@pytest.mark.parametrize(("fill", "labels"), [(None, {1}), (0, {0, 1})])
def test_a_turned_mask_gets_a_new_label_only_from_mask_fill(fill, labels):
    augment = Compose([Rotate(40), Scale(0.5, 1)], targets="mask", mask_fill=fill)
    assert set(np.unique(run_pair(augment, np.ones_like(MASKS))[1])) == labels


@pytest.mark.slow
def test_a_crop_of_everything_spreads_a_nan_as_far_as_resize_does():
    ones = np.ones((1, 16, 16, 1), np.float32)
    ones[0, 0, 0] = np.nan
    expected = np.ones((1, 8, 8, 1))
    expected[0, 0, 0] = np.nan
    np.testing.assert_allclose(run(RandomResizedCrop(8, (1, 1), (1, 1)), ones), expected, 1e-6)


@pytest.mark.parametrize(
    "augment",
    [
        Compose([Shift(2), Flip(vertical=True), Cutout(3)]),
        Compose([Rotate(0), Scale(2, 2), Shift(1)]),
        Compose([Rotate(30), Scale(0.8, 1.25)]),
        RandomResizedCrop((3, 21)),
        MixUp(0.02),
        CutMix(0.2),
    ],
    ids=["copies", "whole places", "bilinear", "crop", "MixUp", "CutMix"],
)
def test_a_value_reaches_only_the_results_that_read_it(augment):
    """Channel 0 has a 1 among zeros, and so shows which results read its place."""

    def with_strays(shape, random):
        values = np.repeat(random.uniform(size=(*shape, 1)), 5, -1).astype(np.float32)
        values[..., 0] = 0
        strays = random.random(shape) < 0.05
        values[strays] = [1, np.nan, -np.inf, 1e30, 0]
        return values

    for seed in range(3):
        random = np.random.default_rng(seed)
        batch = [with_strays(PICTURES.shape[:3], random)]
        if isinstance(augment, MixUp | CutMix):
            batch.append(with_strays((200,), random))
        for result in map(np.asarray, jax.tree.leaves(call(augment, jax.random.key(seed), *batch))):
            shares, others, clean = result[..., 0], result[..., 1:4], result[..., 4:]
            is_read = shares != 0
            assert 0 < is_read.mean() < 0.6
            assert (others[~is_read] == clean[~is_read]).all()
            assert not np.isfinite(others[is_read][:, :2]).any()
            if isinstance(augment, RandomResizedCrop):  # No weight is mere rounding.
                assert shares[is_read].min() > 1e-5


def test_settings_of_no_change_change_nothing():
    still = Compose([Shift(0), Rotate(0), Scale(1, 1), Flip(horizontal=False), Cutout(0)])
    for augment in (still, Compose([])):
        np.testing.assert_array_equal(run(augment), PICTURES)


@pytest.mark.parametrize(
    "flags",
    [[], [jax.enable_x64(True), jax.threefry_partitionable(False), jax.default_prng_impl("rbg")]],
    ids=["defaults", "other flags"],
)
def test_the_draws_are_pinned_under_any_flag(flags):
    """A failure here means that published seeds would give other results."""
    with contextlib.ExitStack() as stack:
        for flag in flags:
            stack.enter_context(flag)
        ramps = np.stack([PLACES.real, PLACES.imag], -1) + np.zeros((4, 1, 1, 1))
        result = run(EVERYTHING, ramps.astype(np.float32) + 10, seed=5)
    assert result.dtype == np.float32
    sources = [[9.341, 10.614], [7.341, 10.92], [7.68, 9.993], [9.219, 10.972]]
    np.testing.assert_allclose(result[:, 4, 7], sources, atol=1e-3)
    assert (result[..., 0] == 0).sum((1, 2)).tolist() == [7, 22, 7, 24]


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_gets_the_same_draws_and_stays_where_it_is(axis_type):
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(axis_type,), devices=jax.devices("cpu"))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(EVERYTHING, PICTURES[:8])
    with jax.set_mesh(mesh):
        arguments = (
            jax.random.key(0),
            jax.device_put(PICTURES[:8], NamedSharding(mesh, jax.P("batch"))),
        )
        program = call.lower(EVERYTHING, *arguments).compile()
        result = np.asarray(program(*arguments))
    np.testing.assert_array_equal(result == 0, expected == 0)
    # XLA may compile the interpolation otherwise for a shard, and jax 0.10.2 then rounds otherwise.
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)
    assert "all-gather" not in program.as_text()


def test_another_key_gives_other_pictures_and_a_raw_key_the_same():
    first = run(Shift(2))
    assert (run(Shift(2), seed=1) != first).any((1, 2, 3)).mean() > 0.85
    np.testing.assert_array_equal(call(Shift(2), jax.random.PRNGKey(0), PICTURES), first)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64])
def test_the_float_type_stays(dtype):
    augment = Compose(EVERYTHING.parts, fill=np.float64(0.5))
    with jax.enable_x64(True):
        result = jax.eval_shape(augment, jax.random.key(0), PICTURES.astype(dtype))
    assert (result.shape, result.dtype) == (PICTURES.shape, dtype)


@pytest.mark.slow
def test_integer_pixels_are_augmented_like_floats():
    pixels, parts = np.uint8(255 * PICTURES[:4]), [Flip(), Rotate(20)]
    found, expected = (run(Compose(parts), given) for given in (pixels, np.float32(pixels)))
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.501)


def test_equal_settings_make_equal_augmentations():
    same = {Compose([Shift(2), Rotate(9)]), Compose((Compose([Shift(np.int8(2))]), Rotate(9.0)))}
    assert len(same) == 1
    assert len({Shift(2), Cutout(2), Shift(3), Compose([Shift(2)], fill=1), *same}) == 5


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Shift(0.1), "pixels must be a whole number"),
        (lambda: Cutout(-1), "size must be at least 0"),
        (lambda: Rotate(360), r"\[0, 180\]"),
        (lambda: Scale(1.1, 0.9), "high must be .* 1.1"),
        (lambda: Compose([], fill=float("nan")), "finite"),
        (lambda: Compose(Shift(1)), "with a list"),
        (lambda: Compose([Flip]), "a part is"),
        (lambda: RandomResizedCrop(scale=(0.5, 2)), r"scale must be .* \[0, 1\]"),
        (lambda: RandomResizedCrop(ratio=(2, 1)), r"\(low, high\)"),
        (lambda: RandomResizedCrop(scale=0.5), "a pair"),
        (lambda: MixUp(0), "alpha must be"),
        (lambda: Compose([], targets="masks"), 'must be "mask"'),
        (lambda: Compose([], mask_fill=255), "needs targets"),
        (lambda: Compose([Compose([], targets="mask")]), "outermost"),
        (lambda: Compose([Compose([MixUp()], fill=1)], targets="mask"), "use CutMix"),
        (lambda: run(Compose([Flip(), MixUp()])), "changes the targets too"),
        (lambda: run_pair(Flip(), MASKS), "leaves the targets alone"),
        pytest.param(
            lambda: MixUp(num_classes=4)(jax.random.key(0), PICTURES, LABELS),
            "has label 4",
            marks=pytest.mark.slow,  # Outside jit, each op is compiled.
        ),
        (lambda: run_pair(CutMix(), LABELS), "give it num_classes"),
        (lambda: run_pair(Compose([Flip()], targets="mask"), MASKS[:, ::2]), "for each pixel"),
        (
            lambda: run_pair(Compose([Flip()], targets="mask", mask_fill=-1), np.uint8(MASKS)),
            "mask_fill=-1 cannot keep masks of uint8",
        ),
        (lambda: Flip()(0, PICTURES), "one JAX key"),
        (lambda: Flip()(jax.random.key(0), (PICTURES, PICTURES)), "several inputs"),
        (lambda: Flip()(jax.random.key(0), PICTURES[0]), "for one picture"),
        (lambda: Compose([], fill=0.5)(jax.random.key(0), np.uint8(PICTURES)), "fill=0.5"),
    ],
)
def test_bad_settings_and_inputs_are_refused_with_the_fix(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def fitted(model, loss, data, augment, **options):
    options = {"batch_size": 50, "epochs": 1} | options
    return pn.fit(model, loss, optax.adam(0.1), data, augment=augment, **options)


@pytest.mark.slow
def test_fit_finds_the_classes_to_mix_and_builds_the_model_for_the_crop(tmp_path):
    def losses(classes, **options):
        augment = Compose([RandomResizedCrop(4), MixUp(num_classes=classes)])
        model, metrics = pn.Sequential([pn.Flatten(), pn.Dense(5)]), {"top": pn.losses.accuracy}
        data = PICTURES, LABELS
        return fitted(
            model, pn.losses.cross_entropy, data, augment, metrics=metrics, **options
        ).history

    losses(None, run_dir=tmp_path)
    assert losses(None, run_dir=tmp_path, resume=True, epochs=2) == losses(5, epochs=2)


@pytest.mark.slow
def test_fit_learns_from_masks_only_if_they_move_with_their_pictures():
    masks = (PICTURES[..., 0] > 0.55).astype(np.int32)
    data, moves = (2 * masks[..., None] - np.float32(1), masks), [Shift(3), Flip(), CutMix()]
    model, loss = pn.Conv(2, (1, 1)), pn.losses.CrossEntropy(ignore_label=-100)
    augment = Compose(moves, targets="mask", mask_fill=-100)
    metrics = {"right": pn.losses.Accuracy(ignore_label=-100)}
    assert fitted(model, loss, data, augment, epochs=10, metrics=metrics).history[-1]["right"] == 1
    with pytest.raises(ValueError, match='targets="mask"'):
        fitted(model, loss, data, Compose(moves))
