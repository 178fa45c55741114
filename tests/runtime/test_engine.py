"""The GPU runtime."""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_same, rows
from tests.support.graphs import document, node
from tests.support.networks import assert_outputs_close
from tests.support.server import cli
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.device.buffers import DriverAllocator
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.device.stream import Stream
from trtbuild.runtime.tensorrt import slot
from trtbuild_api.cli.bench import bench

pytestmark = pytest.mark.gpu
FP16 = {"iou": 0.95, "score": 0.02}
PICTURES = [shapes.scene(seed)[0] for seed in range(5)]


@pytest.fixture(scope="module")
def on_gpu(bundle):
    with trtbuild.load(bundle, "cuda") as loaded:
        yield loaded


def test_verification_runs_the_engine_and_fills_the_cache(flavor):
    manifest = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, flavor=flavor).manifest
    report = manifest.verification
    assert (report.status, report.engine_run, report.ran_on) == ("passed", True, gpus()[0].name)
    assert manifest.options.nms == ("native" if flavor == "rtx" else "efficient")
    cache = Path(os.environ["TRTBUILD_CACHE_DIR"], "runtime" if flavor == "rtx" else "timing")
    assert any(file.stat().st_size for file in cache.iterdir())


def test_every_batch_size_runs_in_a_cuda_graph_and_matches_the_reference(on_gpu, model):
    for count in (1, 4, 5, 1):
        for found, expected in zip(
            on_gpu.predict(PICTURES[:count]), model.predict(PICTURES[:count]), strict=True
        ):
            assert found.device == "cuda:0"
            assert_same(rows(found), rows(expected), **FP16)
    bindings = on_gpu._session.runner.engine.slots[0].bindings
    assert all("images" in bindings[((count, 3, 160, 160),)].graphs for count in (1, 4))


def test_new_threads_get_their_own_answers(on_gpu, thorough):
    rounds = 40 if thorough else 3
    alone = [rows(on_gpu.predict(picture)[0]) for picture in PICTURES]
    with ThreadPoolExecutor(8) as pool:
        for index, (result,) in enumerate(pool.map(on_gpu.predict, PICTURES * rounds)):
            assert_same(rows(result), alone[index % len(PICTURES)])


def test_a_device_array_is_read_after_the_stream_that_writes_it(on_gpu):
    batch, _ = preprocessed(PICTURES[:1], on_gpu.manifest.letterbox)
    expected, gpu = on_gpu.infer({"images": batch}), gpus()[0]
    with gpu.current():
        block, producer = DriverAllocator(gpu).device(batch.nbytes), Stream()
        producer.copy(block.address, batch.ctypes.data, batch.nbytes)
    interface = {"shape": batch.shape, "typestr": "<f4", "data": (block.address, False), "version": 3}

    def infer(strides):
        described = interface | {"strides": strides, "stream": producer.handle}
        return on_gpu.infer({"images": SimpleNamespace(__cuda_array_interface__=described)})

    assert expected["num_dets"].item() > 0
    assert_outputs_close(infer(batch.strides), expected)
    with pytest.raises(trtbuild.InputError, match="contiguous"):
        infer(batch.strides[::-1])


@pytest.mark.hardware
def test_torch_tensors_are_read_after_the_stream_that_writes_them(on_gpu):
    batch, _ = preprocessed(PICTURES[:1], on_gpu.manifest.letterbox)
    expected, ready = on_gpu.infer({"images": batch}), torch.from_numpy(batch).cuda()
    late = torch.zeros_like(ready)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert_outputs_close(on_gpu.infer({"images": late.copy_(ready)}), expected)
    assert_outputs_close(
        on_gpu.infer({"images": ready.contiguous(memory_format=torch.channels_last)}), expected
    )


@pytest.mark.hardware
def test_cupy_arrays(on_gpu):
    cupy = pytest.importorskip("cupy")
    batch, _ = preprocessed(PICTURES[:1], on_gpu.manifest.letterbox)
    assert_outputs_close(on_gpu.infer({"images": cupy.asarray(batch)}), on_gpu.infer({"images": batch}))
    with pytest.raises(trtbuild.InputError, match="contiguous"):
        on_gpu.infer({"images": cupy.asarray(batch)[:, ::-1]})


def test_dynamic_sizes_share_a_bounded_cache_of_graphs(monkeypatch):
    monkeypatch.setattr(slot, "MOST_BINDINGS", 2)
    built = trtbuild.build(
        shapes.WEIGHTS, **shapes.OPTIONS, min_size=96, max_size=192, input="uint8_bgr", verify=False
    )
    with trtbuild.load(built, "cuda") as fast, trtbuild.load(built, "cpu") as exact:
        for size in ("96x128", 160, "192x160", "96x128"):
            assert_same(*(rows(m.predict(PICTURES[0], size=size)[0]) for m in (fast, exact)), **FP16)
        assert len(fast._session.runner.engine.slots[0].bindings) == 2


@pytest.mark.hardware
def test_close_returns_torchs_memory(bundle, on_gpu):
    on_gpu.predict(PICTURES[0])
    before = torch.cuda.memory_allocated()
    with trtbuild.load(bundle, "cuda", buffers="torch") as loaded:
        loaded.predict(PICTURES[0])
        assert torch.cuda.memory_allocated() > before
    assert torch.cuda.memory_allocated() == before


@pytest.mark.hardware
def test_pycuda_runs_without_torch(bundle, tmp_path):
    pytest.importorskip("pycuda")
    picture, boxes, _ = shapes.scene(0)
    (tmp_path / "scene.png").write_bytes(shapes.encode(picture))
    script = """if True:
        import sys, trtbuild, numpy, pycuda.autoprimaryctx, pycuda.gpuarray
        with trtbuild.load("net.trt", buffers="pycuda") as model:
            blank = pycuda.gpuarray.to_gpu(numpy.zeros((1, 3, 160, 160), "float32"))
            print(len(model.predict("scene.png")[0]), model.infer({"images": blank})["num_dets"].item())
        assert "torch" not in sys.modules
    """
    bundle.save(tmp_path / "net.trt")
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{len(boxes)} 0\n"), done.stderr


def test_a_damaged_plan_is_an_error(bundle):
    damaged = dataclasses.replace(bundle, _others=bundle._others | {"head.engine": bundle.head_plan[:5000]})
    with pytest.raises(trtbuild.DeviceError, match="cannot load the plan"):
        trtbuild.load(damaged)
    whole = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, nms="native", verify=False)
    with pytest.raises(trtbuild.DeviceError, match="cannot load the plan"):
        trtbuild.load(dataclasses.replace(whole, plan=whole.plan[:5000]))


def test_doctor_runs_an_engine():
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      run" in done.stdout


def test_bench_times_the_bare_engine(tmp_path, capsys):
    built = trtbuild.build(document({"x": [1, 2]}, node("relu", "x")), verify=False)
    bench(built.save(tmp_path / "relu"), runs=1, as_json=True)
    assert json.loads(capsys.readouterr().out)["stages"]["engine"]["median_ms"] > 0


def test_inputs_that_do_not_fit_together():
    graph = document({"a": [-1, 2], "b": [-1, 2]}, node("concat", "a b", axis=1))
    with trtbuild.load(trtbuild.build(graph, max_batch=4, verify=False), "cuda") as loaded:
        with pytest.raises(trtbuild.InputError, match="do not fit together"):
            loaded.infer({"a": np.ones((2, 2), np.float32), "b": np.ones((3, 2), np.float32)})
        assert loaded.infer(dict.fromkeys("ab", np.ones((2, 2), np.float32)))["y"].sum() == 8


@pytest.mark.hardware
def test_a_fatal_error_is_seen_by_the_health_check():
    script = """if True:
        import torch, pytest, trtbuild.runtime.device.gpu
        gpu = trtbuild.runtime.device.gpu.gpus()[0]
        gpu.check_health()
        with pytest.raises(RuntimeError):  # an index out of range is a device-side assertion
            torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
        with pytest.raises(trtbuild.DeviceError):
            gpu.check_health()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
