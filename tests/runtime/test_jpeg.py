"""The GPU's hardware JPEG decoder."""

import threading

import numpy as np
import pytest

import trtbuild
from tests.runtime.test_calls import PICTURES, assert_equal, small
from tests.support import shapes
from tests.support.server import wait_for
from trtbuild.core.images.decode import read_image
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.device.jpeg import JpegDecoder
from trtbuild.runtime.device.nvjpeg import Backend

FILES = [shapes.encode(picture[: 190 - n], "JPEG") for n, picture in enumerate(PICTURES)]
PROGRESSIVE, DAMAGED = (
    shapes.encode(PICTURES[0], "JPEG", progressive=True),
    FILES[0][:900] + b"\xff\xd8\xff\xd9",
)


@pytest.mark.parametrize(
    "odd, alone", [(FILES[0], 0), (PROGRESSIVE, 1), (DAMAGED, 4)], ids=["", "refused", "damaged"]
)
def test_files_that_wait_are_one_batch(odd, alone, simulated, monkeypatch):
    simulated.change(jpeg_hardware=True)
    files, found, go, batches, decode = [*FILES, odd], {}, threading.Event(), [], Backend.decode_batch

    def held(backend, kind, jpegs):
        batches.append(len(jpegs))
        assert go.wait(60)
        return decode(backend, kind, jpegs)

    monkeypatch.setattr(Backend, "decode_batch", held)
    decoder, threads = JpegDecoder(gpus()[0]), []
    for n, file in enumerate(files):
        threads.append(
            threading.Thread(target=lambda n=n, x=file: found.update({n: decoder.decode(x, 10**6)}))
        )
        threads[-1].start()
        wait_for(lambda n=n: (len(batches), len(decoder.hardware)) == (min(n + 1, 2), max(n - 1, 0)))
    go.set()
    for thread in threads:
        thread.join()
    assert batches == [1, 1, 4]
    assert (simulated.counts()["nvjpegDecodeBatched"], simulated.counts()["nvjpegDecode"]) == (3, alone)
    for n, file in enumerate(files):
        if file is DAMAGED:
            assert found[n] is None
        else:
            np.testing.assert_array_equal(found[n].pixels(), read_image(file))


@pytest.mark.parametrize("wrong", [None, "hardware decoder: red and blue are swapped"])
def test_it_serves_only_if_it_passes_the_self_check(wrong, simulated, caplog):
    simulated.change(jpeg_hardware=True, wrong=wrong)
    built = small(max_batch=2)
    with trtbuild.load(built, "cuda") as model:
        before = simulated.counts()
        assert_equal(model.predict(FILES), trtbuild.load(built, "cpu").predict(FILES))
        work = simulated.counts() - before
    assert (work["JPEG decodes"], work["nvjpegDecode"]) == (len(FILES), len(FILES) if wrong else 0)
    assert ("without the GPU's hardware decoder" in caplog.text) == bool(wrong)
