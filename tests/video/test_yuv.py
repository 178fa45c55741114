"""The preprocessing kernel on YUV, against FFmpeg's RGB."""

import itertools

import av
import numpy as np
import pytest

from tests.runtime.test_preprocessing import FORMS, by_the_kernel
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.image import Window
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.device.buffers import BlockPool, DriverAllocator
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.device.yuv import YuvFormat
from trtbuild.runtime.selfcheck.frames import yuv_noise
from trtbuild.runtime.video.frames import samples, yuv_image

pytestmark = pytest.mark.gpu


def noise(name, height, width, matrix=1, range=1):
    frame, random = av.VideoFrame(width, height, name), np.random.default_rng(0)
    frame.colorspace, frame.color_range = matrix, range
    # FFmpeg's own sums overflow on 4:4:4 colours that are far outside the gamut.
    for index, values in enumerate(map(samples, frame.planes)):
        low, high = (40, 216) if index and "444" in name else (0, 256)
        values[:] = random.integers(low, high, values.shape)
    return frame


def uploaded(image):
    return image.uploaded(gpus()[0], BlockPool(DriverAllocator(gpus()[0]), 0))


@pytest.mark.parametrize("name", ["yuv420p", "yuvj420p", "nv12", "yuv422p", "yuv444p"])
def test_colours_are_within_two_levels_of_ffmpegs(name):
    frames = [noise(name, 64, 96, *tags) for tags in itertools.product((1, 2, 6, 9), (0, 1, 2))]
    images = [yuv_image(frame, 1, gpus()[0]) for frame in frames]
    found = by_the_kernel(images, Preprocess(size=(64, 96), stride=32, **FORMS["uint8"])).astype(int)
    planar = [x.reformat(format="yuv420p") if name == "nv12" else x for x in frames]
    expected = [x.to_ndarray(format="rgb24") for x in planar]
    print(f"{name} is off by at most {np.abs(found - expected).max()}")
    assert np.abs(found - expected).max() <= 2
    np.testing.assert_array_equal([x.pixels() for x in images], expected)


@pytest.mark.parametrize("scaling", [{}, {"fit": "crop", "interpolation": "bicubic"}], ids=["pad", "crop"])
@pytest.mark.parametrize(("shifts", "is_nv12"), [((1, 1), True), ((1, 1), False), ((0, 1), False)])
def test_every_orientation_size_and_window_equals_the_same_in_rgb(scaling, shifts, is_nv12):
    preprocess, random = (
        Preprocess(size=(24, 24), stride=1, **scaling, **FORMS["uint8"]),
        np.random.default_rng(0),
    )
    sizes = itertools.product([(20, 30), (37, 41), (72, 23), (130, 23)], range(1, 9))
    whole = [yuv_noise(YuvFormat(*x, shifts, orientation=turn), random, is_nv12=is_nv12) for x, turn in sizes]
    parts = [
        x.window(Window(1, 0, 19, x.height)).window(Window(2, n % 3, 17, x.height))
        for n, x in enumerate(whole)
    ]
    expected = preprocessed([x.pixels() for x in whole + parts], preprocess)[0]
    np.testing.assert_array_equal(by_the_kernel(whole + parts, preprocess), expected)
    np.testing.assert_array_equal(by_the_kernel(list(map(uploaded, whole + parts)), preprocess), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_frame_is_upright_for_the_kernel_and_the_user(orientation):
    image = yuv_image(noise("yuv420p", 32, 47), orientation, gpus()[0])
    preprocess = Preprocess(size=(image.height, image.width), stride=1, **FORMS["uint8"])
    assert np.abs(by_the_kernel([image], preprocess)[0].astype(int) - image.pixels()).max() <= 2
