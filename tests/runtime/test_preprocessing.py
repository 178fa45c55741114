"""The fused letterbox kernel and nvJPEG, against the CPU's path."""

import numpy as np
import pytest
from PIL import Image

from tests.support import shapes
from tests.support.kernels import run_captured
from tests.vision.test_decode import PICTURE, STORED
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.decode import MAX_PIXELS, read_image
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import place, preprocessed
from trtbuild.runtime.device.buffers import DriverAllocator
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.device.images import upright_view
from trtbuild.runtime.device.jpeg import JpegDecoder
from trtbuild.runtime.tensorrt.calls import preprocessing
from trtbuild_plugins.cuda import Program, compile_source
from trtbuild_plugins.preprocessing import PICTURE as ENTRY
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


def by_the_kernel(stored, views, preprocess):
    with gpus()[0].current():
        program = Program([preprocessing(len(views), preprocess)])
        table = DriverAllocator(gpus()[0]).pinned(len(views) * ENTRY.size)

    def enqueue(addresses, stream):
        for row, (origin, *walk) in enumerate(views):
            at = Placement.centred(*walk[-2:], preprocess.size)
            area = at.top, at.left, at.scaled_height, at.scaled_width
            ENTRY.pack_into(table, row * ENTRY.size, addresses[row] + origin, *walk, False, *area)
        program.enqueue([table.ctypes.data, addresses[len(views)]], stream)

    dtype = "float32" if preprocess.layout == "NCHW" else "uint8"
    return run_captured(enqueue, stored, [(preprocess.input_shape(len(views)), dtype)])[0]


def largest_difference(stored, views, upright, form):
    preprocess = Preprocess(size=(64, 96), stride=32, **FORMS[form])
    found, expected = by_the_kernel(stored, views, preprocess), preprocessed(upright, preprocess)[0]
    return round(np.abs(found.astype(float) - expected).max() * preprocess.divide_by, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_different_sizes_equals_opencvs(form):
    pictures = [np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8) for size in SIZES]
    views = [upright_view(*size) for size in SIZES]
    assert largest_difference(pictures, views, pictures, form) == 0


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
    found = by_the_kernel([picture], [upright_view(2, 6)], preprocess)
    for batch in (found, preprocessed([picture], preprocess)[0]):
        np.testing.assert_allclose(batch, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.gpu
def test_a_cropped_image_passes_through():
    preprocess = Preprocess(size=(33, 45), stride=1, fit="crop", **FORMS["float32"])
    found = by_the_kernel([place(PICTURE, preprocess).pixels], [upright_view(33, 45)], preprocess)
    np.testing.assert_allclose(found, preprocessed([PICTURE], preprocess)[0], atol=1e-6)


@pytest.mark.gpu
def test_every_exif_orientation():
    stored = [np.ascontiguousarray(turn(PICTURE)) for turn in STORED.values()]
    views = [
        upright_view(*picture.shape[:2], orientation)
        for orientation, picture in zip(STORED, stored, strict=True)
    ]
    assert largest_difference(stored, views, [PICTURE] * 8, "uint8") == 0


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
        if (picture := decoder.decode(content, MAX_PIXELS)) is None:
            return None
        with gpus()[0].current():
            return picture.to_host()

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
