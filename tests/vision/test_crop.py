"""A classifier's pre-processing."""

import numpy as np
import pytest
from PIL import Image

from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.preprocessing import preprocessed


def recipe_for(size):
    return Preprocess(size=size, stride=1, fit="crop", layout="NCHW", channels="RGB", divide_by=255)


def noise(shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


@pytest.mark.parametrize("size", [(64, 64), (33, 33), (64, 96)])
def test_the_input_is_within_one_grey_level_of_ultralytics(size, ultralytics):
    from ultralytics.data.augment import classify_transforms

    shapes = [(1, 1), (8, 4000), (4000, 8), (427, 640), (641, 333), (64, 65), (64, 67), (20, 37)]
    pictures = list(map(noise, shapes))
    expected = np.stack([classify_transforms(size)(Image.fromarray(picture)) for picture in pictures])
    differences = np.abs(preprocessed(pictures, recipe_for(size))[0] - expected) * 255
    assert differences.max() < 1.001
    assert differences.mean(axis=(1, 2, 3)).max() < 0.05


def test_only_the_middle_of_a_thin_picture_is_scaled():
    picture = np.zeros((1, 20_000_000, 3), np.uint8)  # all of it would take three terabytes
    picture[:, 9_999_998:10_000_002] = 255
    assert (preprocessed([picture], recipe_for((224, 224)))[0] == 1).all()
