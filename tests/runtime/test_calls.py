"""One graph from image to detections, lists and iterators, and images and outputs that stay on the GPU."""

import gc
import threading
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds, assert_same, rows
from tests.support.graphs import document, node
from tests.support.server import wait_for
from trtbuild.core.images.image import HostImage, Window
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.device.buffers import DriverAllocator
from trtbuild.runtime.device.gpu import call, gpus
from trtbuild.runtime.device.images import DeviceImage
from trtbuild.runtime.device.staging import Staging
from trtbuild.runtime.device.stream import Stream
from trtbuild.runtime.request import Request
from trtbuild.runtime.runner import ImageJob
from trtbuild.serving import Devices
from trtbuild_plugins.cuda import CudaError

pytestmark = pytest.mark.gpu
SCENES = [shapes.scene(seed) for seed in range(5)]
PICTURES = [picture for picture, _, _ in SCENES]


def small(**options):
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, precision="fp32", verify=False, **options)


@pytest.fixture(scope="module")
def built():
    return small(max_batch=2)


@pytest.fixture(scope="module")
def on_gpu(built):
    with trtbuild.load(built, "cuda") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def on_cpu(built):
    return trtbuild.load(built, "cpu")


def assert_equal(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert len(ours) == len(theirs) and (ours.width, ours.height) == (theirs.width, theirs.height)
        assert_same(rows(ours), rows(theirs), conf=0)


class OnDevice:
    """`view(stored)`, with nothing but the interface. Its pixels are still on their way, on a stream of its own."""

    def __init__(self, stored, view=lambda x: x, gpu=0):
        self.gpu, seen = gpus()[gpu], view(stored)
        with self.gpu.current():
            self.block, self.stream = DriverAllocator(self.gpu).device(stored.nbytes), Stream()
        self.write(stored)
        self.__cuda_array_interface__ = seen.__array_interface__ | {
            "data": (self.block.address + seen.ctypes.data - stored.ctypes.data, False),
            "stream": self.stream.handle,
        }

    def write(self, stored):
        with self.gpu.current():
            self.stream.copy(self.block.address, stored.ctypes.data, stored.nbytes)
        return self


def to_host(array):
    interface = array.__cuda_array_interface__
    values = np.empty(interface["shape"], interface["typestr"])
    with gpus()[0].current():
        call("cuMemcpyDtoH", values, interface["data"][0], values.nbytes)
    return values


@pytest.mark.parametrize("nms", ["auto", "native", "kernel"])
def test_a_warm_predict_is_one_launch_and_one_wait_whatever_the_image(nms, built, on_cpu, simulated):
    with trtbuild.load(built if nms == "auto" else small(nms=nms), "cuda") as loaded:
        loaded.predict(PICTURES[0])
        picture, before = shapes.scene(1, 180, 230)[0], simulated.counts()
        found = loaded.predict(picture, conf=0.5)
        work = simulated.counts() - before
    assert_equal(found, on_cpu.predict(picture, conf=0.5))
    calls = {name: count for name, count in work.items() if name.startswith(("cu", "execute"))}
    assert calls == dict.fromkeys(
        ["cuCtxPushCurrent", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxPopCurrent"], 1
    )
    assert bool(work["bytes device to host"]) == (nms == "native")


def test_jobs_with_different_thresholds_and_a_window_share_a_batch(built, on_gpu, on_cpu, monkeypatch):
    whole = DeviceImage.of(OnDevice(np.hstack(PICTURES[:2])), "It", gpus()[0])
    asked = [
        {"conf": 0.001, "iou": 0.95, "max_det": 20},
        {"classes": [int(SCENES[1][2][0])], "agnostic": True},
    ]
    session, jobs = on_gpu._session, []
    images = HostImage(PICTURES[0]), whole.window(Window(260, 0, 520, 200))
    with monkeypatch.context() as patch:
        patch.setattr(session.queue, "submit", jobs.append)
        for image, own in zip(images, asked, strict=True):
            session.submit([image], Request.of(built.manifest, **own), Future())
    assert jobs[0].kind == jobs[1].kind
    found = session.runner.predict(jobs[0].payload + jobs[1].payload, jobs[0].kind, 2)
    assert_equal(found, [on_cpu.predict(x, **own)[0] for x, own in zip(PICTURES, asked, strict=False)])
    assert len(found[0]) > len(on_cpu.predict(PICTURES[0])[0])
    with pytest.raises(trtbuild.InputError, match="not inside a 520x200"):
        whole.window(Window(0, 1, 10, 201))


def test_only_the_rows_that_scaling_reads_are_sent(on_gpu):
    picture = np.random.default_rng(0).integers(0, 256, (1001, 701, 3), np.uint8)
    runner, expected = (
        on_gpu._session.runner,
        preprocessed([picture], on_gpu.manifest.letterbox.at((160, 128)))[0],
    )
    on_gpu.predict(picture)

    def look(slot):
        address, found = slot.binding((expected.shape,)).inputs["images"].address, np.empty_like(expected)
        call("cuMemcpyDtoH", found, address, found.nbytes)
        return found, runner.call_of(slot).staging._used

    found, sent = runner.engine.on_a_slot(look)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert 0 <= sent - 2 * 160 * 701 * 3 < 256


def test_batches_overlap_and_an_iterator_may_reuse_its_buffer(on_gpu, on_cpu, monkeypatch):
    together, describe, buffer = threading.Barrier(2), Staging.stage, np.empty_like(PICTURES[0])

    def meet(*arguments):
        together.wait(60)
        describe(*arguments)

    def frames():
        for picture in PICTURES[:4]:
            buffer[:] = picture
            yield buffer

    monkeypatch.setattr(Staging, "stage", meet)
    expected, frame = on_cpu.predict(PICTURES[:4]), OnDevice(buffer)
    assert_equal(on_gpu.predict(frames()), expected)
    assert_equal(on_gpu.predict(map(frame.write, PICTURES[:4])), expected)


def test_no_graph_is_captured_while_the_callers_iterator_runs(built, on_cpu, simulated):
    def pictures():
        yield from PICTURES[:2]
        wait_for(lambda: (simulated.counts() - before)["cuStreamSynchronize"] >= 2)  # its set-up, and its run
        assert not (simulated.counts() - before)["cuStreamBeginCapture"]

    with trtbuild.load(built, "cuda") as loaded:
        before = simulated.counts()
        assert_equal(loaded.predict(pictures()), on_cpu.predict(PICTURES[:2]))
        for _ in range(2):
            assert_equal(loaded.predict(PICTURES[:2]), on_cpu.predict(PICTURES[:2]))
        work = simulated.counts() - before
    assert work["cuStreamBeginCapture"] == work["cuGraphLaunch"] == 1


def test_no_graph_is_captured_while_the_body_of_a_loop_over_a_stream_runs(built, simulated):
    def pictures():
        yield PICTURES[0]
        assert in_body.wait(60)
        yield PICTURES[0].swapaxes(0, 1)

    in_body = threading.Event()
    with trtbuild.load(built, "cuda") as loaded, closing(loaded.stream(pictures())) as results:
        next(results)
        before = simulated.counts()
        in_body.set()
        wait_for(lambda: (simulated.counts() - before)["cuStreamSynchronize"] >= 2)
        assert not (simulated.counts() - before)["cuStreamBeginCapture"]
        assert next(results).width == len(PICTURES[0])


@pytest.mark.parametrize("on_device", [False, True])
def test_arrays_from_opencv_give_what_rgb_gives(on_device, on_gpu, on_cpu):
    swapped = [np.ascontiguousarray(x[..., ::-1]) for x in PICTURES[:2]]
    arrays, expected = [*map(OnDevice, swapped)] if on_device else swapped, on_cpu.predict(PICTURES[:2])
    for model in [on_gpu] if on_device else [on_gpu, on_cpu]:
        assert_equal(model.predict(arrays, channels="bgr"), expected)
        assert_equal(model.predict(shapes.encode(PICTURES[0]), channels="bgr"), expected[:1])
        assert_equal(model.predict(arrays, channels="bgr", tile=128), on_cpu.predict(PICTURES[:2], tile=128))
        results, frames = zip(*model.stream(arrays, channels="bgr", with_frames=True), strict=True)
        assert_equal(results, expected)
        np.testing.assert_array_equal(frames, PICTURES[:2])
    with pytest.raises(trtbuild.InputError, match="channels must be 'rgb' or 'bgr', not 'BRG'"):
        on_cpu.predict(swapped, channels="BRG")


def test_a_capture_that_a_kernel_cannot_join_runs_without_a_graph(built, on_cpu, simulated, monkeypatch):
    def spoilt(*_):
        raise CudaError("cuLaunchKernel failed with CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")

    capture = Stream.capture
    monkeypatch.setattr(Stream, "capture", lambda stream, _: capture(stream, spoilt))
    with trtbuild.load(built, "cuda") as loaded:
        assert_equal(loaded.predict(PICTURES[0]), on_cpu.predict(PICTURES[0]))
    assert not simulated.counts().get("cuGraphLaunch")


def test_a_server_is_ready_for_tensors_with_one_engine(built, simulated):
    (session,) = Devices(gpus(), gpu_jpeg=False).load(built)
    ready = simulated.counts()
    for count in (1, 2):
        session.infer({"images": preprocessed(PICTURES[:count], built.manifest.letterbox)[0]})
    assert simulated.counts()["deserialize_cuda_engine"] == 1
    assert simulated.counts()["cuGraphInstantiate"] == ready["cuGraphInstantiate"]
    session.close()


def test_files_are_decoded_on_the_gpu_in_order_and_all_is_given_back(built, simulated, tmp_path):
    files = [shapes.encode(picture, "JPEG", quality=95) for picture in PICTURES[:4]]
    (tmp_path / "a.jpg").write_bytes(files[0])
    with trtbuild.load(built, "cuda") as loaded:
        before = simulated.counts()
        found = loaded.predict([tmp_path / "a.jpg", *files[1:], shapes.encode(PICTURES[4])])
        for result, (_, boxes, labels) in zip(found, SCENES, strict=True):
            assert_finds(rows(result), boxes, labels)
        assert (simulated.counts() - before)["JPEG decodes"] == 4
        with pytest.raises(trtbuild.InputError, match="Image 1 is truncated"):
            loaded.predict(iter([files[0], files[1][:900]]))
        assert loaded.predict([]) == loaded.predict(iter([])) == []
        gc.collect()  # the error's traceback holds its batch
    counts = simulated.counts()
    assert (
        counts["device bytes held"],
        counts["pinned bytes held"],
        counts["nvjpegDestroy"],
    ) == (0, 0, 1)


def test_images_on_the_device_in_any_layout(on_gpu, on_cpu):
    picture = PICTURES[0]
    layouts = [
        (picture, lambda x: x),
        (np.pad(picture, ((0, 0), (3, 9), (0, 0))), lambda x: x[:, 3:-9]),
        (picture[..., ::-1].copy(), lambda x: x[..., ::-1]),
        (picture.transpose(2, 0, 1).copy(), lambda x: x.transpose(1, 2, 0)),
        (np.dstack([picture, picture[..., 0]]), lambda x: x),
    ]
    assert_equal(on_gpu.predict([OnDevice(*x) for x in layouts]), on_cpu.predict(picture) * len(layouts))
    assert_equal(on_gpu.predict(OnDevice(np.stack(PICTURES[:2]))), on_cpu.predict(PICTURES[:2]))
    grey, low = picture[..., 0].copy(), {"conf": 0, "max_det": 1}
    assert_equal(on_gpu.predict(OnDevice(grey), **low), on_cpu.predict(grey, **low))


def test_images_on_the_device_that_cannot_be_used(built, on_cpu, simulated):
    simulated.change(gpus=["L4", "L4"])
    with trtbuild.load(built, "cuda") as loaded:
        for model, image, problem in [
            (loaded, OnDevice(PICTURES[0], gpu=1), "on cuda:1, and the model is on cuda:0"),
            (
                loaded,
                SimpleNamespace(__cuda_array_interface__=PICTURES[0].__array_interface__),
                "not in a GPU",
            ),
            (loaded, OnDevice(np.float32(PICTURES[0])), "float32 with shape"),
            (on_cpu, OnDevice(PICTURES[0]), "device=cuda"),
        ]:
            with pytest.raises(trtbuild.InputError, match=problem):
                model.predict(image)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_infer_sees_every_candidate_and_has_the_self_contained_plans_outputs(device, on_cpu):
    few, native = small(max_batch=2, max_candidates=2), small(max_batch=2, nms="native")
    inputs = {"images": preprocessed(PICTURES[:2], few.manifest.letterbox)[0]}
    expected = trtbuild.load(native, "cpu").infer(inputs)
    assert expected["num_dets"].max() > 2
    with trtbuild.load(few, device) as loaded:
        loaded.predict(PICTURES[:2], conf=0.9, max_det=1)
        answers = [loaded.infer(inputs)]
        if device == "cuda":
            answers.append({name: to_host(y) for name, y in loaded.infer(inputs, on_device=True).items()})
    for found in answers:
        assert [(name, y.dtype) for name, y in found.items()] == [
            (y.name, y.dtype) for y in few.manifest.outputs
        ]
        for name, y in expected.items():
            np.testing.assert_allclose(found[name], y, atol=0.1 if name == "bboxes" else 0.005)


def test_thresholds_that_differ_only_in_their_values_are_each_applied(on_gpu, on_cpu):
    asked = [{"conf": 0.25, "iou": 0.7}, {"conf": 0.001, "iou": 0.99}, {"conf": 0.25, "max_det": 1}]
    expected = [on_cpu.predict(PICTURES[0], **each)[0] for each in asked]
    assert len(set(map(len, expected))) == 3
    assert_equal([on_gpu.predict(PICTURES[0], **each)[0] for each in asked], expected)


def test_spare_rows_do_not_read_the_last_calls_images(built, on_cpu, simulated):
    """Those may have been freed."""
    with trtbuild.load(built, "cuda") as loaded:
        runner, preprocess = loaded._session.runner, built.manifest.letterbox
        loaded.predict([OnDevice(x) for x in PICTURES[:2]])
        gc.collect()
        job = ImageJob(HostImage(PICTURES[2]), Placement.of(200, 260, preprocess), runner.built_thresholds)
        found = runner.predict([job], preprocess, 2)
    assert_equal(found, on_cpu.predict(PICTURES[2]))


def test_outputs_on_the_device_outlive_later_calls_and_the_model():
    x = np.float32([[-1, 2]])
    relu = trtbuild.build(document({"x": x}, node("relu", "x")), precision="fp32", verify=False)
    with trtbuild.load(relu, "cuda") as loaded:
        first, second = (loaded.infer({"x": each}, on_device=True)["y"] for each in (x, -x))
        assert loaded.infer({"x": first})["y"].tolist() == [[0, 2]]
    assert (to_host(first).tolist(), to_host(second).tolist()) == ([[0, 2]], [[1, 0]])
    with pytest.raises(trtbuild.InputError, match="on_device needs a GPU"):
        trtbuild.load(relu, "cpu").infer({"x": x}, on_device=True)
