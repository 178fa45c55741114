"""The commands, and the two runtimes' sides of an export."""

import configparser
import ctypes
import json
import logging
from contextlib import closing, contextmanager
from types import SimpleNamespace

import cv2
import numpy as np
import torch
from typer.testing import CliRunner

from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.runtime.device.gpu import call, driver, gpus
from trtbuild.runtime.tensorrt.engine import Engine
from trtbuild.runtime.tensorrt.flavors import toolkit
from trtbuild_api.cli import app


def invoke(*arguments):
    log = logging.getLogger("trtbuild")
    level = log.level
    try:
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:  # a command sets up its progress for the rest of the process
        log.setLevel(level)
        logging.getLogger("trtbuild.build").handlers.clear()
    assert done.exit_code == 0, done.output
    return done


def stated_in(engine):
    """The metadata at the start of an Ultralytics `.engine` file."""
    return json.loads(engine[4 : 4 + int.from_bytes(engine[:4], "little")])


def nvinfer_config(folder):
    config = configparser.ConfigParser(interpolation=None)
    config.read_string((folder / "config_infer.txt").read_text())
    return config


def nvinfer_input(config, rgb):
    """What the config makes of a frame, and the scale and offset that map its boxes back."""
    settings = config["property"]
    planes, height, width = map(int, settings["infer-dims"].split(";"))
    scale = np.array([width / rgb.shape[1], height / rgb.shape[0]])
    if settings.getint("maintain-aspect-ratio"):
        scale[:] = scale.min()
    columns, rows = (scale * rgb.shape[1::-1]).round().astype(int)
    left, top = np.array([width - columns, height - rows]) // 2 * settings.getint("symmetric-padding")
    canvas = np.zeros((height, width, planes), np.float32)
    scaled = cv2.resize(rgb, (columns, rows), interpolation=settings.getint("scaling-filter"))
    canvas[top : top + rows, left : left + columns] = scaled[
        ..., :: (1, -1)[settings.getint("model-color-format")]
    ]
    offsets = np.array(settings["offsets"].split(";"), np.float32)
    pixels = (canvas - offsets) * np.float32(settings["net-scale-factor"])
    return pixels.transpose(2, 0, 1), np.tile(scale, 2), np.tile([left, top], 2)


def nvinfer_outputs(folder, images):
    """The plan's outputs in the engine's own order, with the types and shapes that the engine states."""
    config, kit, gpu = nvinfer_config(folder), toolkit("tensorrt"), gpus()[0]
    plan = (folder / config["property"]["model-engine-file"]).read_bytes()
    with gpu.current():
        runtime = kit.trt.Runtime(kit.logger)
        engine = runtime.deserialize_cuda_engine(plan)
        image, *outputs = (
            TensorInfo.spanning(
                name,
                np.dtype(kit.trt.nptype(engine.get_tensor_dtype(name))).name,
                *[(len(images), *tuple(engine.get_tensor_shape(name))[1:])] * 3,
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        )
        del engine
    with closing(Engine(plan, kit, gpu, [image], outputs)) as loaded:
        found = loaded.infer({image.name: np.stack(images)})
    return [found[y.name] for y in outputs]


def parsed_rows(config, buffers):
    """The stock parser's contract: four buffers by position, read as an int32 and then floats, whatever they hold."""
    (count,), boxes, scores, labels = (
        np.frombuffer(np.ascontiguousarray(x).tobytes(), kind)
        for x, kind in zip(buffers, ["int32"] + ["float32"] * 3, strict=True)
    )
    rows = np.column_stack([boxes.reshape(-1, 4), scores, labels])[:count]
    kept = rows[:, 4] >= config["class-attrs-all"].getfloat("pre-cluster-threshold")
    return rows[kept & (rows[:, 5] < config["property"].getint("num-detected-classes"))][:200]


def attached_boxes(config, rows, scale, offset, frame):
    """The boxes that nvinfer attaches to a frame. One that passes the lower edge is dropped, unless it is cropped."""
    boxes = (rows[:, :4] - offset) / scale
    if config["property"].getint("crop-objects-to-roi-boundary", 0):
        return np.minimum(boxes, frame.shape[1::-1] * 2)
    return boxes[boxes[:, 3] <= len(frame)]


def nvinfer_labels(folder):
    """An empty line is skipped, and a label ends at a semicolon."""
    lines = (folder / nvinfer_config(folder)["property"]["labelfile-path"]).read_bytes().split(b"\n")
    return [line.split(b";")[0].decode() for line in lines if line]


def _on_device(array):
    """The simulated device's memory is the host's, so a CPU tensor can lie in it."""
    address = int(call("cuMemAlloc", array.nbytes))
    memory = np.frombuffer((ctypes.c_uint8 * array.nbytes).from_address(address), array.dtype)
    tensor = torch.from_numpy(memory.reshape(array.shape))
    return tensor.copy_(torch.from_numpy(array))


class _Stream:
    def __init__(self, _):
        self.cuda_stream = int(call("cuStreamCreate", 1))

    def synchronize(self):
        call("cuStreamSynchronize", self.cuda_stream)


class _Graph:
    @contextmanager
    def capturing(self, stream):
        self._stream = stream
        call(
            "cuStreamBeginCapture",
            stream.cuda_stream,
            driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL,
        )
        yield
        self._ready = call("cuGraphInstantiate", call("cuStreamEndCapture", stream.cuda_stream), 0)

    def replay(self):
        call("cuGraphLaunch", self._ready, self._stream.cuda_stream)
        self._stream.synchronize()


@contextmanager
def torch_on_the_simulated_device(monkeypatch):
    """Torch here has no CUDA, so Ultralytics' TensorRT backend gets a stand-in for that. Its own code is unchanged."""
    from ultralytics.nn.backends import tensorrt as backend

    @contextmanager
    def as_is(_):
        yield

    cuda = SimpleNamespace(
        device=as_is, stream=as_is, Stream=_Stream, CUDAGraph=_Graph, graph=_Graph.capturing
    )
    stand_in = SimpleNamespace(cuda=cuda, device=lambda _: torch.device("cpu"), from_numpy=_on_device)
    forward = backend.TensorRTBackend.forward
    monkeypatch.setattr(backend, "torch", stand_in)
    monkeypatch.setattr(
        backend.TensorRTBackend, "forward", lambda own, x: forward(own, _on_device(x.numpy()))
    )
    with gpus()[0].current():
        yield
