import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

import trtbuild
from tests.support import shapes
from trtbuild.core.images.decode import read_image

PICTURE = cv2.GaussianBlur(shapes.scene(0)[0], (0, 0), 2)
# How a camera stores an upright image under each EXIF orientation.
STORED = {
    1: lambda p: p,
    2: np.fliplr,
    3: lambda p: np.rot90(p, 2),
    4: np.flipud,
    5: lambda p: p.swapaxes(0, 1),
    6: np.rot90,
    7: lambda p: np.rot90(p, 2).swapaxes(0, 1),
    8: lambda p: np.rot90(p, -1),
}


def assert_looks_like(content, expected, levels=3):
    decoded = read_image(content)
    assert (decoded.shape, decoded.dtype) == (expected.shape, np.uint8)
    assert np.abs(decoded.astype(int) - expected).mean() <= levels


def png_claiming(width, height):
    content = shapes.encode(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_looks_like(
        shapes.encode(STORED[orientation](PICTURE), format, exif=exif, quality=95)
        if format != "TIFF"
        else shapes.encode(STORED[orientation](PICTURE), format, exif=exif),
        PICTURE,
    )


@pytest.mark.parametrize(
    "mode, format, settings",
    [
        ("L", "JPEG", {}),
        ("LA", "PNG", {}),
        ("P", "PNG", {"transparency": bytes([0, 128])}),
        ("P", "GIF", {}),
        ("RGBA", "PNG", {}),
        ("CMYK", "JPEG", {"quality": 95}),
        ("RGB", "JPEG", {"progressive": True, "quality": 95}),
        ("RGB", "BMP", {}),
        ("RGB", "AVIF", {"quality": 95}),
        ("CMYK", "TIFF", {}),
    ],
)
def test_modes_and_formats(mode, format, settings):
    image = Image.fromarray(PICTURE)
    expected = np.asarray(image.convert("L").convert("RGB")) if mode[0] == "L" else PICTURE
    assert_looks_like(
        shapes.encode(image.quantize() if mode == "P" else image.convert(mode), format, **settings), expected
    )


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_16_bits_are_scaled_not_clipped(suffix):
    deep = PICTURE.astype(np.uint16) * 257
    assert_looks_like(cv2.imencode(suffix, deep[..., ::-1])[1].tobytes(), PICTURE, levels=0)
    assert_looks_like(cv2.imencode(suffix, deep[..., 0])[1].tobytes(), PICTURE[..., [0, 0, 0]], levels=0)


@pytest.mark.parametrize(
    "image, message",
    [
        (b"", "is empty"),
        (b"<html>", "not an image"),
        (shapes.encode(PICTURE, "JPEG")[:1500], "truncated"),
        (shapes.encode(PICTURE)[:1500], "truncated"),
        (png_claiming(60000, 60000), "limit of 80,000,000 pixels"),
        (png_claiming(9000, 9000), "is 9000x9000"),
        (PICTURE / 255, "must be uint8"),
        (PICTURE.transpose(2, 0, 1), "height x width x 3"),
        (None, "is a NoneType"),
    ],
    ids=range(9),
)
def test_bad_images_name_the_cause(image, message):
    with pytest.raises(trtbuild.InputError, match=message):
        read_image(image)


def test_real_files_agree_with_opencv(data):
    webp = data / "images/formats/hopper_orientation_6.webp"  # OpenCV ignores its orientation
    assert_looks_like(webp, read_image(data / "images/formats/hopper.bmp"), levels=6)
    files = set((data / "images").rglob("*.*")) - {webp}
    assert len(files) > 10
    for path in files:
        assert_looks_like(path, cv2.imread(str(path))[..., ::-1], levels=1)
