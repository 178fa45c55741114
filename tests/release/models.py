"""The models that a release is recorded with. They are invented, and tiny."""

import json
import math

import numpy as np
import onnx
import safetensors.numpy

from tests.frontends.onnx import models as onnx_models
from tests.support import shapes
from tests.support.graphdefs import Frozen, weights

WIDTH = 16


def write_models(folder):
    """By name: the model's path, `build`'s keywords, and its input tensors, unless it takes images."""
    onnx.save(onnx_models.model(onnx_models.CNN), folder / "net.onnx")
    images = [shapes.scene(seed, 64, 64)[0] for seed in range(8)]
    eight_bits = {"calibration": images, "min_agreement": 0}
    small = {"max_det": 3, "names": "a,b,c"}

    def yolo(task, **options):
        path, tensors = _yolo(folder, task)
        return path, {"weights": tensors, **small, **options}, None

    return {
        "detector": yolo("detect", max_batch=2),
        "onnx-detector": (_onnx_detector(folder), {"head": "yolo", **small}, None),
        "int8": yolo("detect", precision="int8", **eight_bits),
        "fp8": yolo("detect", precision="fp8", **eight_bits),
        "patches": yolo("detect", patches="2x2", patch_layers=2, input="uint8"),
        "segment": yolo("segment"),
        "pose": yolo("pose", nms="kernel", min_size=32, max_size=96),
        "obb": yolo("obb"),
        "classifier": (_classifier(folder), {"size": 64, "family": "yolov8-cls"}, None),
        "plugin": (*_with_plugin_ops(folder), {"x": onnx_models.draw(2, 6, 6, 2)}),
        "onnx": (folder / "net.onnx", {"shapes": "x:1..2x3x8x8"}, {"x": onnx_models.draw(2, 3, 8, 8)}),
        "tensorflow": (_frozen(folder), {"max_batch": 2}, {"x": onnx_models.draw(2, 6, 6, 4)}),
    }


def write_overflow(folder):
    """It is accepted, and then fails verification, because FP16 cannot hold its result."""
    nodes = [("mul", ["x", "large"], "a", {}), ("mul", ["a", "a"], "y", {})]
    return _document(folder / "overflow", [1, 8], nodes, {"large": np.full(8, 4096, np.float32)})


def _document(stem, shape, nodes, tensors):
    document = {
        "format": 1,
        "inputs": [{"name": "x", "shape": shape, "dtype": "float32"}],
        "nodes": [{"op": op, "inputs": xs, "outputs": [y], "attrs": attrs} for op, xs, y, attrs in nodes],
        "outputs": ["y"],
    }
    stem.with_suffix(".json").write_text(json.dumps(document))
    safetensors.numpy.save_file(tensors, stem.with_suffix(".safetensors"))
    return stem.with_suffix(".json"), stem.with_suffix(".safetensors")


def _layers(shapes_by_key):
    """A random weight and a bias for each key, of a size that keeps the signal alive."""
    random, tensors = np.random.default_rng(0), {}
    for key, shape in shapes_by_key.items():
        spread = 1.8 / math.sqrt(math.prod(shape[1:]))
        tensors[f"{key}.weight"] = random.normal(0, spread, shape).astype(np.float32)
        tensors[f"{key}.bias"] = random.normal(0, 0.1, shape[0]).astype(np.float32)
    return tensors


def _yolo(folder, task):
    layers = {f"c{i}.conv": (WIDTH, WIDTH if i else 3, 3, 3) for i in range(3)}
    extra = {"segment": 4, "pose": 6, "obb": 1}.get(task)
    for branch, outputs in {"cv2": 64, "cv3": 3, **({"cv4": extra} if extra else {})}.items():
        layers |= {f"head.{branch}.0.{i}.conv": (WIDTH, WIDTH, 1, 1) for i in range(2)}
        layers[f"head.{branch}.0.2"] = (outputs, WIDTH, 1, 1)
    if task == "segment":
        layers |= {f"head.proto.cv{i}.conv": (4 if i == 3 else WIDTH, WIDTH, 1, 1) for i in (1, 2, 3)}
        layers["head.proto.upsample"] = (WIDTH, WIDTH, 2, 2)
    tensors = _layers(layers)
    tensors["head.cv2.0.2.bias"] -= np.tile(np.arange(16, dtype=np.float32), 4) / 2  # boxes inside the image
    nodes = [
        ("Conv", [x], f"c{i}", {"prefix": f"c{i}", "stride": 2}) for i, x in enumerate(["x", "c0", "c1"])
    ]
    nodes.append(("Detect", ["c2"], "y", {"prefix": "head"}))
    return _document(folder / task, [1, 3, 64, 64], nodes, tensors)


def _onnx_detector(folder):
    text = """(float[1,3,64,64] images) => (float[1,7,64] rows) {
        c = Conv<strides=[8,8]>(images, taps)
        s = Sigmoid(c)
        flat = Reshape(s, shape)
        rows = Mul(flat, ranges)
    }"""
    taps = _layers({"c": (7, 3, 8, 8)})["c.weight"]
    ranges = np.float32([64, 64, 24, 24, 1, 1, 1])[:, None]
    model = onnx_models.model(text, taps=taps, shape=np.int64([1, 7, 64]), ranges=ranges)
    onnx.save(model, path := folder / "detector.onnx")
    return path


def _classifier(folder):
    layers = {f"model.{i}.conv": (8, 8 if i else 3, 3, 3) for i in (0, 1, 3, 5, 7)}
    for i in (2, 4, 6, 8):
        layers |= {f"model.{i}.cv1.conv": (8, 8, 1, 1), f"model.{i}.cv2.conv": (8, 12, 1, 1)}
        layers |= {f"model.{i}.m.0.cv{j}.conv": (4, 4, 3, 3) for j in (1, 2)}
    layers |= {"model.9.conv.conv": (8, 8, 1, 1), "model.9.linear": (6, 8)}
    safetensors.numpy.save_file(_layers(layers), path := folder / "classifier.safetensors")
    return path


def _with_plugin_ops(folder):
    nodes = [
        ("Dilation2D", ["x", "taps"], "grown", {"padding": "SAME"}),
        ("Stack", ["x", "grown"], "y", {"axis": 1}),
    ]
    path, tensors = _document(folder / "plugin", [-1, 6, 6, 2], nodes, {"taps": weights(3, 3, 2)})
    return path, {"weights": tensors, "max_batch": 2}


def _frozen(folder):
    tf = Frozen((-1, 6, 6, 4))
    maps = tf.Relu6(tf.BiasAdd(tf.conv("x", weights(3, 3, 4, 5)), weights(5)))
    pooled = tf.MaxPool(maps, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID")
    tf.Softmax(tf.Mean(pooled, [1, 2]), name="y")
    return tf.save(folder)
