"""Faults that a mutation run showed no other test to notice: reused buffers, missing waits and leaks.

They use the public API and the simulated device, so that they outlive a change to the runtime's internals.
"""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

import trtbuild
from tests.frontends.onnx.models import draw
from tests.frontends.onnx.test_heads import HEADS, giving
from tests.release.models import _yolo
from tests.runtime.test_calls import OnDevice, assert_equal, to_host
from tests.runtime.test_other_allocators import lend_to_torch
from tests.simulated.streams import Executable
from tests.support import shapes
from tests.support.graphs import document, node
from tests.support.server import wait_for
from trtbuild.runtime.device.gpu import gpus
from trtbuild.serving import Devices
from trtbuild_api.cli.bench import bench

pytestmark = pytest.mark.gpu
X = np.float32([[-1, 2]])
FEW = {"conf": 0.01, "max_det": 5}
PAIRS = [("cuEventCreate", "cuEventDestroy"), ("nvjpegJpegStateCreate", "nvjpegJpegStateDestroy")]


def noise(seed, height=64, width=64):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def still_held(simulated):
    counts = simulated.counts()
    held = {name: n for name, n in counts.items() if name.endswith((" held", "out of order"))}
    held |= {made: counts[made] - counts[destroyed] for made, destroyed in PAIRS}
    return {name: n for name, n in held.items() if n}


@pytest.fixture(scope="module")
def segmenters(tmp_path_factory):
    """Three layers with random weights, so any change to an image changes its answer."""
    path, weights = _yolo(tmp_path_factory.mktemp("segment"), "segment")
    options = {"weights": weights, "precision": "fp32", "max_batch": 2, "verify": False, **FEW}
    return {nms: trtbuild.build(path, nms=nms, **options) for nms in ("auto", "native")}


@pytest.fixture(scope="module")
def tiny(segmenters):
    return segmenters["auto"]


@pytest.fixture(scope="module")
def on_cpu(tiny):
    return trtbuild.load(tiny, "cpu")


@pytest.fixture(scope="module")
def relu():
    return trtbuild.build(document({"x": X}, node("relu", "x")), precision="fp32", verify=False)


@pytest.fixture
def stalled(simulated, monkeypatch):
    """Inside `with stalled() as running`, the GPU finishes no graph, and `running` lists those it has begun."""

    @contextmanager
    def stall():
        go_on, running, replay = threading.Event(), [], Executable.replay

        def held(graph):
            running.append(graph)
            go_on.wait(60)
            replay(graph)

        monkeypatch.setattr(Executable, "replay", held)
        try:
            yield running
        finally:
            go_on.set()

    return stall


@pytest.mark.parametrize("nms", ["auto", "native"])
def test_masks_are_not_changed_by_a_later_call(nms, segmenters):
    with trtbuild.load(segmenters[nms], "cuda") as model:
        expected = model.predict(noise(0))[0].masks
        (kept,) = model.predict(noise(0))
        model.predict(noise(1))
        assert 0 < expected.sum() < expected.size
        np.testing.assert_array_equal(kept.masks, expected)


@pytest.mark.parametrize("nms", ["auto", "native"])
def test_infer_gives_the_cpus_outputs_and_a_later_call_leaves_them_alone(nms, segmenters):
    bundle, images = segmenters[nms], draw(2, 3, 64, 64)
    name = bundle.manifest.inputs[0].name
    expected = trtbuild.load(bundle, "cpu").infer({name: images})
    with trtbuild.load(bundle, "cuda") as model:
        on_host, on_device = (model.infer({name: images}, on_device=there) for there in (False, True))
        model.infer({name: 1 - images})
    for found in (on_host, {key: to_host(y) for key, y in on_device.items()}):
        assert found.keys() == expected.keys()
        for key, y in expected.items():
            np.testing.assert_allclose(found[key], y, atol=0.05)


def test_images_of_any_size_arrive_whole(tiny, on_cpu):
    """Each batch needs more room than the last, and the widest takes the upload's threads several rounds."""
    sizes = [(1, 1), (3, 5)], [(64, 64), (65, 63)], [(127, 129), (131, 300)], [(700, 900), (1500, 2101)]
    with trtbuild.load(tiny, "cuda") as model:
        for pair in sizes:
            images = [noise(seed, *size) for seed, size in enumerate(pair)]
            assert_equal(model.predict(images), on_cpu.predict(images))


def test_tiles_are_read_only_once_their_image_has_arrived(tiny, on_cpu):
    with trtbuild.load(tiny, "cuda") as model:
        for image in (noise(0, 70, 100), noise(1, 70, 100)[::-1, ::-1]):
            assert_equal(model.predict(image, tile=64), on_cpu.predict(image, tile=64))


def test_an_iterators_images_on_the_device_are_copied_in_any_layout(tiny, on_cpu):
    stored = noise(0, 50, 70)
    views = [
        lambda x: x[::-1],
        lambda x: x[:, ::-1],
        lambda x: x[..., ::-1],
        lambda x: x[3:40:2, 5:60],
        lambda x: x.transpose(1, 0, 2),
        lambda x: x[..., :1],
    ]
    with trtbuild.load(tiny, "cuda") as model:
        found = model.predict(OnDevice(stored, view) for view in views)
    assert_equal(found, on_cpu.predict([view(stored) for view in views]))


def test_a_batch_on_the_device_may_have_gaps(tiny, on_cpu):
    stored = np.stack([noise(seed) for seed in range(3)])
    with trtbuild.load(tiny, "cuda") as model:
        found = model.predict(OnDevice(stored, lambda x: x[::2, :, 5:50]))
    assert_equal(found, on_cpu.predict(stored[::2, :, 5:50]))


def test_a_torch_batch_is_read_after_torchs_current_stream(tiny, on_cpu, simulated, monkeypatch):
    """torch cannot use the simulated device, so this has what the runtime sees of a tensor: no stream is named."""

    class Tensor:
        is_cuda, device, detach = True, "cuda:0", None

        def __init__(self, address, shape):
            self.address, self.shape = address, shape
            self.__cuda_array_interface__ = {"shape": shape, "typestr": "|u1", "data": (address, False)}

        def __iter__(self):
            return (Tensor(self.address + i * images[0].nbytes, self.shape[1:]) for i in range(self.shape[0]))

    images = np.stack([noise(0), noise(1)])
    with trtbuild.load(tiny, "cuda") as model:
        model.predict(255 - images)  # so that no set-up waits for the whole device below
        late = OnDevice(images)
        current = SimpleNamespace(cuda_stream=late.stream.handle)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current)
        found = model.predict(Tensor(late.block.address, images.shape))
    assert_equal(found, on_cpu.predict(images))


def test_a_truncated_jpeg_never_reaches_nvjpeg(tiny, simulated):
    """The real one would decode it without a word."""
    whole = shapes.encode(noise(0), "JPEG")
    with trtbuild.load(tiny, "cuda") as model:
        before = simulated.counts()
        model.predict(whole)
        with pytest.raises(trtbuild.InputError, match="truncated"):
            model.predict(whole[:-500])
    assert (simulated.counts() - before)["nvjpegDecode"] == 1


@pytest.mark.parametrize("stride", [2**31, -(2**31)])
def test_a_stride_that_the_kernel_cannot_hold_is_refused(stride, tiny):
    image = OnDevice(noise(0, 2, 2))
    image.__cuda_array_interface__["strides"] = (stride, 3, 1)
    with trtbuild.load(tiny, "cuda") as model, pytest.raises(trtbuild.InputError, match="stride of 2 GiB"):
        model.predict(image)


def test_a_warm_infer_captures_no_new_graph(relu, simulated):
    with trtbuild.load(relu, "cuda") as model:
        for _ in range(3):
            model.infer({"x": X})
    counts = simulated.counts()
    assert (counts["cuGraphInstantiate"], counts["cuGraphLaunch"]) == (1, 3)


def test_a_served_engines_memory_includes_the_room_for_images_and_selection(tiny, simulated):
    """The service evicts engines by this figure."""
    (session,) = Devices(gpus(), gpu_jpeg=False).load(tiny)
    counted, held = session.runner.memory_bytes, simulated.counts()["device bytes held"]
    session.close()
    assert held - 4096 < counted <= held + len(tiny.head_plan)


def test_more_callers_than_the_gpu_has_room_for_wait_their_turn(relu, stalled):
    with trtbuild.load(relu, "cuda") as model, ThreadPoolExecutor(6) as pool:
        with stalled() as running:
            calls = [pool.submit(model.infer, {"x": X * n}) for n in range(6)]
            wait_for(lambda: running)
            assert not wait(calls, 0.2).done
        assert [call.result()["y"].tolist() for call in calls] == [[[0, 2 * n]] for n in range(6)]


def test_close_destroys_nothing_that_a_running_call_uses(relu, simulated, stalled):
    model = trtbuild.load(relu, "cuda")
    with ThreadPoolExecutor(2) as pool:
        with stalled() as running:
            call = pool.submit(model.infer, {"x": X})
            wait_for(lambda: running)
            held, closing = still_held(simulated), pool.submit(model.close)
            assert not wait([closing], 0.2).done
            assert still_held(simulated) == held
        assert (call.result()["y"].tolist(), closing.result()) == ([[0, 2]], None)
    assert still_held(simulated) == {}


def test_a_closed_model_holds_nothing_whatever_it_was_given(tiny, simulated):
    with trtbuild.load(tiny, "cuda") as model:
        image = OnDevice(noise(0))
        model.predict(iter([image, shapes.encode(noise(1), "JPEG"), noise(2)]))
        model.predict(noise(3, 70, 100), tile=64)
        with image.gpu.current():
            image.stream.close()
        del image
        gc.collect()
    assert all(simulated.counts()[made] for made, _ in PAIRS)
    assert still_held(simulated) == {}


def test_timing_an_engine_leaves_nothing_behind(relu, simulated, tmp_path):
    bench(relu.save(tmp_path / "relu"), runs=1, as_json=True)
    assert simulated.counts()["cuEventElapsedTime"] and still_held(simulated) == {}


def test_closing_an_onnx_detector_frees_the_plan_for_infer_too(simulated, tmp_path):
    onnx.save(giving(HEADS["yolo"]), tmp_path / "net.onnx")
    bundle = trtbuild.build(tmp_path / "net.onnx", head="yolo", max_batch=2, verify=False)
    with trtbuild.load(bundle, "cuda") as model:
        for _ in range(2):
            assert list(model.infer({"images": draw(1, 3, 32, 64)})) == ["scores"]
        assert simulated.counts()["deserialize_cuda_engine"] == simulated.counts()["engines held"] == 2
    assert still_held(simulated) == {}


def test_torchs_memory_is_used_after_torchs_own_work_and_its_cache_is_emptied(relu, simulated, monkeypatch):
    """torch hands out a block that its own stream may still be writing."""
    lend_to_torch(monkeypatch)
    events, empty = [], torch.empty

    def lend(*sizes, **options):
        if options.get("device") == "cuda:0":
            events.append("lent")
        return empty(*sizes, **options)

    stream = SimpleNamespace(synchronize=lambda: events.append("waited"))
    monkeypatch.setattr(torch, "empty", lend)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append(still_held(simulated)))
    with trtbuild.load(relu, "cuda", buffers="torch"):
        assert "lent" in events and events[-1] == "waited"
    assert events[-1] == {}
