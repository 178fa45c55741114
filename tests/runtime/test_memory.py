"""Who allocates, what is given back, and machines that are not the usual one."""

import logging
import subprocess
import sys

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.graphs import document, node
from trtbuild.runtime.device.buffers import BlockPool, DriverAllocator
from trtbuild.runtime.device.gpu import call, gpus
from trtbuild.runtime.device.jpeg import JpegDecoder
from trtbuild.runtime.device.stream import Stream

pytestmark = pytest.mark.gpu
X = np.float32([[-1, 2]])
MIB = 1 << 20


@pytest.fixture(scope="module")
def relu():
    return trtbuild.build(document({"x": X}, node("relu", "x")), precision="fp32", verify=False)


def held(machine):
    counts = machine.counts()
    return counts["device bytes held"], counts["pinned bytes held"]


def answer(model):
    return model.infer({"x": X})["y"].tolist()


@pytest.mark.parametrize("closed", [True, False])
def test_a_model_gives_all_its_memory_back(closed, relu, simulated):
    model = trtbuild.load(relu, "cuda")
    assert answer(model) == [[0, 2]]
    assert min(held(simulated)) > 0
    if closed:
        model.close()
        with pytest.raises(trtbuild.DeviceError, match="closed"):
            model._session.runner.infer({"x": X})
    else:
        del model
    assert held(simulated) == (0, 0)


def test_a_warm_call_allocates_nothing_and_waits_once(relu, simulated):
    with trtbuild.load(relu, "cuda") as model:
        answer(model)
        before = simulated.counts()
        answer(model)
        work = simulated.counts() - before
    assert (work["cuMemAlloc"], work["cuMemAllocHost"], work["cuStreamSynchronize"]) == (0, 0, 1)
    assert (work["bytes host to device"], work["bytes device to host"]) == (X.nbytes, X.nbytes)


def test_running_an_engine_imports_no_torch(relu, simulated, tmp_path):
    simulated.change(idle=True)  # a simulated engine that did its work would need torch itself
    script = """if True:
        import sys, numpy, trtbuild
        with trtbuild.load(sys.argv[1]) as model:
            print(model.device, model.infer({"x": numpy.ones((1, 2), "float32")})["y"].shape, "torch" in sys.modules)
    """
    command = [sys.executable, "-c", script, relu.save(tmp_path / "relu")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "cuda:0 (1, 2) False\n", done.stderr


def test_unknown_buffers_are_refused(relu):
    with pytest.raises(trtbuild.InputError, match="auto, torch or pycuda"):
        trtbuild.load(relu, "cuda", buffers="cupy")


def test_the_decoder_reuses_its_blocks(simulated):
    decoder = JpegDecoder(gpus()[0])
    for width in (250, 260, 255):
        image = decoder.decode(shapes.encode(shapes.scene(0, 200, width)[0], "JPEG"), MIB)
        assert (image.height, image.width) == (200, width)
        del image  # frees its block for the next
    assert (simulated.counts()["cuMemAlloc"], simulated.counts()["cuMemFree"]) == (1, 0)


def test_a_damaged_header_is_left_to_the_cpu():
    assert JpegDecoder(gpus()[0]).decode(b"\xff\xd8 no header \xff\xd9", MIB) is None


def test_a_pool_keeps_only_so_much_and_gives_it_up_when_memory_is_short(simulated):
    pool = BlockPool(DriverAllocator(gpus()[0]), 2 * MIB)
    with gpus()[0].current():
        blocks = [pool.device(MIB - 1) for _ in range(3)]
        assert len({block.address for block in blocks}) == 3
        del blocks
        assert held(simulated)[0] == 2 * MIB
        simulated.change(memory=5 * MIB)
        _large = pool.device(3 * MIB)
        assert held(simulated)[0] == 4 * MIB
        with pytest.raises(trtbuild.DeviceError, match=r"Cannot allocate 2.0 MiB on the GPU.*OUT_OF_MEMORY"):
            pool.device(2 * MIB)


def test_a_block_may_be_dropped_during_a_capture(simulated):
    with gpus()[0].current():
        blocks = [DriverAllocator(gpus()[0]).device(MIB)]
        call("cuGraphExecDestroy", Stream().capture(blocks.clear))
    assert held(simulated) == (0, 0)


def test_an_engine_that_cannot_be_captured_still_runs(relu, simulated, caplog):
    simulated.change(capturable=False)
    with caplog.at_level(logging.WARNING), trtbuild.load(relu, "cuda") as model:
        assert answer(model) == [[0, 2]]
    assert "runs without one" in caplog.text
    assert simulated.counts()["cuGraphLaunch"] == 0


def test_each_gpu_runs_its_own_copy(relu, simulated):
    simulated.change(gpus=["L4", "L40S", "T4"])
    with trtbuild.load(relu, "cuda:0") as first, trtbuild.load(relu, "cuda:1") as second:
        assert (second.device, answer(second), answer(first)) == ("cuda:1", [[0, 2]], [[0, 2]])
    with pytest.raises(trtbuild.DeviceError, match="built for sm89, and the Simulated T4 is sm75"):
        trtbuild.load(relu, "cuda:2")
    with pytest.raises(trtbuild.DeviceError, match="no GPU 3"):
        trtbuild.load(relu, "cuda:3")


def test_an_old_driver_is_named(relu, simulated):
    simulated.change(driver=12080)
    for attempt in (lambda: trtbuild.load(relu, "cuda"), lambda: trtbuild.build(relu)):
        with pytest.raises(trtbuild.DeviceError, match=r"r570.*r580"):
            attempt()
