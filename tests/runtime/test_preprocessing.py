"""The preprocessing kernel and nvJPEG, against the CPU's path."""

from contextlib import closing
from typing import get_args

import numpy as np
import pytest
from PIL import Image

from tests.support import shapes
from tests.support.manual import examples
from tests.vision.test_decode import PICTURE, STORED
from trtbuild.core.bundle.preprocess import Interpolation, Preprocess
from trtbuild.core.images import placement
from trtbuild.core.images.decode import MAX_PIXELS, read_image
from trtbuild.core.images.image import HostImage, Window
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.device.buffers import BlockPool, DriverAllocator
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.device.images import DeviceImage, upright_view
from trtbuild.runtime.device.jpeg import JpegDecoder
from trtbuild.runtime.device.staging import Staging, preprocessing
from trtbuild.runtime.device.stream import Stream
from trtbuild_plugins.cuda import compile_source
from trtbuild_plugins.preprocessing import upload_launch

FORMS = {
    "float32": {"layout": "NCHW", "channels": "RGB", "divide_by": 255},
    "uint8": {"layout": "NHWC", "channels": "RGB", "divide_by": 1},
    "uint8_bgr": {"layout": "NHWC", "channels": "BGR", "divide_by": 1},
}
SIZES = [
    (64, 96),
    (1, 1),
    (8, 4000),
    (1000, 3),
    (128, 192),
    (37, 41),
    (480, 640),
    (333, 200),
    (65, 97),
    (5, 9),
]


def by_the_kernel(images, preprocess):
    gpu, batch = (
        gpus()[0],
        np.empty(preprocess.input_shape(len(images)), "f" if preprocess.layout == "NCHW" else "B"),
    )
    with gpu.current(), closing(Stream()) as stream:
        allocator = DriverAllocator(gpu)
        staging, block = Staging(allocator, stream, len(images), 256), allocator.device(batch.nbytes)
        staging.stage([(x, Placement.of(x.height, x.width, preprocess)) for x in images], len(images))
        staging.kernels(preprocess, len(images), block.address)()
        stream.copy(batch.ctypes.data, block.address, batch.nbytes)
        stream.synchronize()
    return batch


def on_device(pixels):
    return DeviceImage.uploaded(HostImage(pixels), gpus()[0], BlockPool(DriverAllocator(gpus()[0]), 0))


def noise(sizes):
    return [np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8) for size in sizes]


def assert_as_on_the_cpu(pictures, preprocess):
    expected = preprocessed(pictures, preprocess)[0]
    for put in (HostImage, on_device):
        np.testing.assert_allclose(by_the_kernel(list(map(put, pictures)), preprocess), expected, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_different_sizes_equals_opencvs(form):
    assert_as_on_the_cpu(noise(SIZES), Preprocess(size=(64, 96), stride=32, **FORMS[form]))


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "divide_by"), [("RGB", 255), ("BGR", 1)])
def test_the_mean_and_deviation_are_applied_by_colour(channels, divide_by):
    scaling = {"divide_by": divide_by, "mean": (0.1, 0.2, 0.4), "deviation": (0.5, 0.25, 2)}
    preprocess = Preprocess(size=(4, 6), stride=1, layout="NCHW", channels=channels, **scaling)
    preprocess = Preprocess.model_validate_json(preprocess.model_dump_json())
    picture = np.random.default_rng(0).integers(0, 256, (2, 6, 3), np.uint8)
    padded = np.pad(picture, ((1, 1), (0, 0), (0, 0)), constant_values=114)
    planes = ((padded / divide_by - scaling["mean"]) / scaling["deviation"]).transpose(2, 0, 1)
    expected = np.float32(planes[None, :: 1 if channels == "RGB" else -1])
    found = by_the_kernel([HostImage(picture)], preprocess)
    for batch in (found, preprocessed([picture], preprocess)[0]):
        np.testing.assert_allclose(batch, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("interpolation", [*get_args(Interpolation), None])
@pytest.mark.parametrize(("fit", "size"), [("crop", (24, 24)), ("stretch", (20, 28))])
def test_crops_and_stretches_equal_pillows_or_opencvs(fit, size, interpolation):
    scaling = (
        {"interpolation": interpolation, "zoom": (1.15, 1.15)} if interpolation else {"antialias": False}
    )
    sizes = [(24, 24), (1, 1), (5, 9), (37, 41), (130, 77), (56, 112), (8, 700), (1100, 1200)]
    assert_as_on_the_cpu(noise(sizes), Preprocess(size=size, stride=1, fit=fit, **scaling, **FORMS["uint8"]))


@pytest.mark.gpu
def test_the_manuals_new_fit_runs_on_the_cpu_and_in_the_kernel_and_maps_boxes_back(monkeypatch):
    (code,) = examples("development.md", "Adding a fit")
    monkeypatch.setattr(placement, "FITS", fits := dict(placement.FITS))
    exec(code, {"FITS": fits, "Window": Window})
    preprocess = Preprocess(size=(8, 8), stride=1, **FORMS["uint8"]).model_copy(update={"fit": "corner"})
    (batch,), (at,) = preprocessed([np.zeros((4, 40, 3), np.uint8)], preprocess)
    assert batch[:, 0, 0].tolist() == [0] * 4 + [114] * 4
    assert at.restore(np.float32([[2, 1, 8, 4]])).tolist() == [[2, 1, 8, 4]]
    assert_as_on_the_cpu(noise([(20, 40), (33, 7)]), preprocess)


@pytest.mark.gpu
def test_every_exif_orientation():
    preprocess, images = Preprocess(size=(64, 96), stride=32, **FORMS["uint8"]), []
    for orientation, turn in STORED.items():
        stored = on_device(turn(PICTURE))
        images.append(
            DeviceImage(stored.gpu, stored.block, upright_view(stored.height, stored.width, orientation))
        )
    np.testing.assert_array_equal(
        by_the_kernel(images, preprocess), preprocessed([PICTURE] * 8, preprocess)[0]
    )


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_it_compiles(architecture):
    for step in (
        upload_launch(16),
        preprocessing(1, Preprocess(size=(32, 32), stride=32, **FORMS["float32"])),
    ):
        assert compile_source(step.kernel.source(), architecture).startswith(b"\x7fELF")


@pytest.fixture
def decode():
    decoder = JpegDecoder(gpus()[0])

    def to_host(content):
        image = decoder.decode(content, MAX_PIXELS)
        return image and image.pixels()

    return to_host


@pytest.mark.gpu
def test_nvjpeg_takes_ordinary_jpegs_and_leaves_the_rest(decode):
    exif, image = Image.Exif(), Image.fromarray(PICTURE)
    exif[0x0112] = 6
    for content in (
        shapes.encode(image, "JPEG"),
        shapes.encode(image, "JPEG", progressive=True, subsampling=0),
        shapes.encode(image.convert("L"), "JPEG"),
        shapes.encode(np.rot90(PICTURE), "JPEG", exif=exif),
    ):
        assert np.abs(decode(content).astype(int) - read_image(content)).mean() < 1
    for content in (
        shapes.encode(image),
        shapes.encode(image, "JPEG")[:2000],
        shapes.encode(image.convert("CMYK"), "JPEG"),
    ):
        assert decode(content) is None


@pytest.mark.hardware  # the simulated nvJPEG is libjpeg
def test_nvjpeg_on_photographs(decode, coco):
    differences = [np.abs(decode(path.read_bytes()).astype(int) - read_image(path)) for path in coco]
    mean, largest = np.mean([d.mean() for d in differences]), max(d.max() for d in differences)
    print(f"nvJPEG differs from libjpeg by {mean:.2f} grey levels on average, and {largest} at most")
    assert mean < 1
