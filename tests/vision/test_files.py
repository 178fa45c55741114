"""No image in a folder, and no frame in a file, is left out without a word."""

import io

import numpy as np
import pytest
from PIL import Image

import trtbuild
from tests.support import shapes
from tests.support.outputs import PICTURE, model_for
from trtbuild.core.images.decode import open_image, read_image
from trtbuild.core.images.listing import image_files


def listed(folder):
    return [str(path.relative_to(folder)) for path in image_files(folder)]


def test_every_kind_of_image_is_listed(tmp_path):
    images = ["a.AVIF", "b.jfif", "c.heic", "d.dng", "download"]
    for name in [*images, ".hidden.jpg"]:
        (tmp_path / name).write_bytes(shapes.encode(PICTURE))
    for name in ("a.txt", "README", "labels.cache"):
        (tmp_path / name).write_text("BMW is a class, and no bitmap")
    assert listed(tmp_path) == images


def test_links_are_followed_once_and_a_broken_one_is_listed(tmp_path):
    for name in ("set/real/a.jpg", "elsewhere/b.jpg", "outside.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {
        "alias": "real",
        "linked": "../elsewhere",
        "real/loop": "..",
        "up": "..",
        "gone": "x",
        "knot": "knot",
    }
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    assert listed(tmp_path / "set") == ["gone", "knot", "linked/b.jpg", "real/a.jpg"]


def test_heic_and_raw_are_refused_by_name():
    with pytest.raises(trtbuild.InputError, match="is HEIC"):
        read_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(trtbuild.InputError, match="is camera RAW"):
        read_image(shapes.encode(PICTURE, "TIFF", tiffinfo={254: 1, 330: 8}))


@pytest.mark.parametrize("task", ["detect", "classify"])
@pytest.mark.parametrize("format", ["GIF", "TIFF", "PNG", "WEBP", "AVIF", "MPO"])
def test_a_result_says_that_its_file_has_more_frames(format, task, bundle):
    file = io.BytesIO()
    Image.fromarray(PICTURE).save(file, format, save_all=True, append_images=[Image.fromarray(~PICTURE)])
    first = open_image(file.getvalue())
    assert np.abs(first.pixels().astype(int) - PICTURE).max() <= 2
    several, decoded, one = model_for(task, bundle).predict(
        [file.getvalue(), first, shapes.encode(PICTURE, format)]
    )
    notes = (
        None if format == "MPO" else ["The file has several frames or pages, and only the first was used."]
    )
    assert [x.filter(conf=0.1).to_dict().get("notes") for x in (several, decoded, one)] == [
        notes,
        notes,
        None,
    ]
