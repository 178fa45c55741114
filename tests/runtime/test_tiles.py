"""Tiles on a GPU: windows of one upload."""

import numpy as np
import pytest

import trtbuild
from tests.runtime.test_calls import OnDevice, assert_equal, small
from tests.support import shapes

pytestmark = pytest.mark.gpu
PICTURE = shapes.scene(3, 200, 300)[0]
TILES = {"tile": 128, "overlap": 0.25}  # six, and the whole image


@pytest.fixture(scope="module")
def built():
    return small(max_batch=4)


def test_tiles_find_on_the_gpu_what_they_find_on_the_cpu(built):
    expected = trtbuild.load(built, "cpu").predict(PICTURE, **TILES)
    assert len(expected[0]) > 1
    with trtbuild.load(built, "cuda") as model:
        assert_equal(model.predict([PICTURE, OnDevice(PICTURE)], **TILES), expected * 2)
        (from_jpeg,) = model.predict(shapes.encode(PICTURE, "JPEG", quality=98), **TILES)
    np.testing.assert_allclose(from_jpeg.scores[0], expected[0].scores[0], atol=0.05)


def test_the_image_is_uploaded_once_and_its_tiles_share_batches(simulated, built):
    with trtbuild.load(built, "cuda") as model:
        before = simulated.counts()
        model.predict(PICTURE, tile=(60, 60), overlap=0.15)  # 24, and the whole image
        work = simulated.counts() - before
        runner = model._session.runner
        staged = runner.engine.on_a_slot(lambda slot: runner.call_of(slot).staging._used)
    assert (work["cuMemcpyAsync"], work["bytes host to device"], work["cuGraphLaunch"]) == (
        1,
        PICTURE.nbytes,
        1 + 24 // 4,
    )
    assert staged == 0  # the graph's own upload, which the counts do not see
