import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

import trtbuild
from tests.support import shapes
from trtbuild.core.images.decode import open_image, read_image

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


def stored(samples, suffix=".tiff"):
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == ".tiff" else []
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples, plain)[1].tobytes()


def retagged(content, tag, new_tag, value):
    """A little-endian TIFF, with another short in place of one."""
    at = content.rindex(struct.pack("<HHI", tag, 3, 1))
    return content[:at] + struct.pack("<HHIH", new_tag, 3, 1, value) + content[at + 10 :]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("white", [1, 255, 65535])
def test_a_floating_point_tiff_is_read(dtype, white):
    for picture, expected in ((PICTURE, PICTURE), (PICTURE[..., 0], PICTURE[..., [0, 0, 0]])):
        image = open_image(stored((picture / 255 * white).astype(dtype)))
        assert np.array_equal(image.pixels(), expected) and not image.notes


def test_a_floating_point_tiff_is_upright_limited_and_refused_by_its_cause():
    content = stored((np.rot90(PICTURE) / 255).astype("float32"))
    assert_looks_like(retagged(content, 284, 274, 6), PICTURE, levels=0)
    with pytest.raises(trtbuild.InputError, match="limit of 99 pixels"):
        read_image(content, max_pixels=99)
    with pytest.raises(
        trtbuild.InputError, match=r"3 channel\(s\) of 32-bit floating-point .* separate planes"
    ):
        read_image(retagged(content, 284, 284, 2))
    assert "some were clipped" in open_image(stored((PICTURE / 150).astype("float32"))).notes[0]


@pytest.mark.parametrize("channels", [0, slice(None)], ids=["grey", "colour"])
def test_12_bits_in_16_are_scaled_by_their_stated_depth_or_noted(channels):
    samples = (PICTURE[..., channels] * (4095 / 255)).round().astype(np.uint16)
    tiff, png, chunk = stored(samples), stored(samples, ".png"), b"sBIT" + b"\x0c" * (2 * samples.ndim - 3)
    bits = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    for content in (retagged(tiff, 284, 281, 4095), png[:33] + bits + png[33:]):
        image = open_image(content)
        assert (image.pixels() == np.atleast_3d(PICTURE[..., channels])).all() and not image.notes
    for content in (tiff, png):
        assert f"to {samples.max()}, and 65535 was taken for white" in open_image(content).notes[0]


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
