import colorsys

import jax
import numpy as np
import pytest

from calibrax_fn import data

KEY = jax.random.key(0)
IMAGES = np.repeat(np.random.default_rng(0).integers(0, 256, (1, 9, 13, 3), np.uint8), 64, 0)
# Each pixel holds its own row and column, so a warped copy shows where it was read from.
PLACES = np.repeat(np.indices((21, 31), np.float32).transpose(1, 2, 0)[None], 64, 0) / 32
STILL = {"rotation": 0, "scale": 0, "shear": 0, "shift": 0}
PLAIN = {"brightness": 0, "contrast": 0, "saturation": 0}


def warps(augment):
    """Each image's matrix and shift, in pixels."""
    read = np.asarray(augment(PLACES, KEY)) * 32
    centre = read[:, 10, 15]
    return np.stack([read[:, 11, 15] - centre, read[:, 10, 16] - centre], -1), centre - [10, 15]


def assert_fills(values, low, high):
    slack = (high - low) / 8
    assert low - 1e-4 <= values.min() < low + slack
    assert high - slack < values.max() <= high + 1e-4


def test_all_together_under_jit():
    steps = data.random_resized_crop(), data.affine_jitter(), data.colour_jitter(hue=0.2)
    augment = jax.jit(data.compose(data.random_flip(), *steps))
    varied = np.asarray(augment(IMAGES, KEY))
    assert (varied.shape, varied.dtype) == (IMAGES.shape, np.uint8)
    floats = np.asarray(augment(IMAGES / 255, KEY))
    assert 0 <= floats.min() < floats.max() <= 1
    assert np.abs(varied / 255 - floats).mean() < 0.5 / 255
    assert len(np.unique(varied.sum((1, 2, 3)))) == len(IMAGES)
    np.testing.assert_array_equal(augment(IMAGES, KEY), varied)
    assert not np.allclose(augment(IMAGES, jax.random.key(1)), varied)


def test_compiling_a_warp_and_a_change_of_colour_as_one_program_keeps_the_colours():
    augment = data.compose(data.affine_jitter(), data.colour_jitter(hue=0.2))
    floats = IMAGES / 255
    np.testing.assert_allclose(jax.jit(augment)(floats, KEY), augment(floats, KEY), atol=1e-4)


def test_flip_mirrors_some_images_from_either_scale():
    flip, floats = data.random_flip(0.25), IMAGES / 255
    varied = flip(IMAGES, KEY)
    mirrored = (varied == IMAGES[:, :, ::-1]).all((1, 2, 3))
    assert 8 <= mirrored.sum() <= 24
    np.testing.assert_array_equal(varied[~mirrored], IMAGES[~mirrored])
    np.testing.assert_allclose(flip(floats, KEY), np.asarray(varied) / 255, atol=1e-6)


def test_jitter_turns_rigidly_and_shifts_by_a_share_of_each_side():
    matrix, shift = warps(data.affine_jitter(**STILL | {"rotation": 0.5, "shift": 0.1}))
    np.testing.assert_allclose(matrix @ matrix.mT, np.tile(np.eye(2), (64, 1, 1)), atol=1e-4)
    assert_fills(np.arctan2(matrix[:, 1, 0], matrix[:, 0, 0]), -0.5, 0.5)
    assert_fills(shift[:, 0], -2.1, 2.1)
    assert_fills(shift[:, 1], -3.1, 3.1)


def test_jitter_scales_and_shears():
    matrix, shift = warps(data.affine_jitter(**STILL | {"scale": 0.2, "shear": 0.3}))
    assert_fills(np.log(matrix.diagonal(0, 1, 2)), -0.2, 0.2)
    assert_fills(matrix[:, 1, 0] / matrix[:, 0, 0], -0.3, 0.3)
    np.testing.assert_allclose(shift, 0, atol=1e-4)


def test_a_crop_has_its_area_and_stays_inside():
    matrix, shift = warps(data.random_resized_crop(min_area=0.3, max_stretch=1.5))
    sides = matrix.diagonal(0, 1, 2)
    assert_fills(sides.prod(1), 0.3, 1)
    assert_fills(np.log(sides[:, 0] / sides[:, 1]), -np.log(1.5), np.log(1.5))
    assert (abs(shift) / [21, 31] + sides / 2).max() <= 0.5 + 1e-4


def test_colours_move_within_their_bounds():
    colour = np.tile(np.float32(colorsys.hsv_to_rgb(0.5, 0.5, 0.5)), (64, 1, 1, 1))
    varied = data.colour_jitter(brightness=0.4, saturation=0.2, hue=np.pi / 5)(colour, KEY)
    hue, saturation, value = np.transpose(
        [colorsys.rgb_to_hsv(*x) for x in np.array(varied)[:, 0, 0]]
    )
    assert_fills(hue, 0.4, 0.6)
    assert_fills(saturation, 0.4, 0.6)
    assert_fills(value, 0.3, 0.7)


def test_every_colour_of_an_image_changes_alike_in_hsv():
    probe, cube = colorsys.hsv_to_rgb(0.5, 0.25, 0.5), np.indices((4, 4, 4)).reshape(3, -1).T / 3
    images = np.tile(np.float32([probe, *cube]), (16, 1, 1, 1))
    augment = data.colour_jitter(**PLAIN | {"saturation": 0.9, "hue": 3.0})
    hsv = [colorsys.rgb_to_hsv(*colour) for colour in cube]
    for probed, *varied in np.asarray(augment(images, KEY))[:, 0]:
        hue, saturation, _ = colorsys.rgb_to_hsv(*probed)
        turn, factor = hue - 0.5, saturation / 0.25
        expected = [colorsys.hsv_to_rgb((h + turn) % 1, min(s * factor, 1), v) for h, s, v in hsv]
        np.testing.assert_allclose(varied, expected, atol=1e-5)


def test_contrast_of_grey_images():
    greys = np.tile(np.float32([0.4, 0.6])[:, None], (64, 1, 1, 1))
    varied = np.asarray(data.colour_jitter(**PLAIN | {"contrast": 0.5})(greys, KEY))
    assert_fills(np.ptp(varied, axis=2), 0.1, 0.3)
    np.testing.assert_allclose(varied.mean(2), 0.5, atol=1e-6)


def test_normalising_by_channel():
    mean, std = (0.4, 0.5, 0.6), np.array([0.1, 0.2, 0.3])
    normalized = data.normalize_images(IMAGES, mean=mean, std=std)
    np.testing.assert_allclose(normalized, (IMAGES / 255 - mean) / std, atol=1e-5)
    assert np.isnan(jax.jit(data.normalize_images)(np.full((1, 1, 1), 255.0))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.affine_jitter(rotation=15), "radians"),
        (lambda: data.random_resized_crop(min_area=0), "`min_area`"),
        (lambda: data.random_flip()(IMAGES.transpose(0, 3, 1, 2), KEY), "height, width, channels"),
        (lambda: data.colour_jitter()(IMAGES * 1.0, KEY), r"must be in \[0, 1\]"),
        (lambda: data.normalize_images(IMAGES * 1.0), r"must be in \[0, 1\]"),
        (lambda: data.normalize_images(IMAGES, mean=(0.5, 0.5)), "`mean` has 2 values"),
        (lambda: data.normalize_images(IMAGES, mean=127.5), r"`mean` must be in \[0, 1\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
