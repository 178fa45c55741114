"""A detector of ten classes whose accuracy a test chooses. An image is one flat grey, and that is its class."""

import json

import numpy as np

from tests.frontends.onnx.models import model
from tests.support import shapes
from trtbuild_api.service.store.bundles import zipped

NAMES = ("person", *(f"thing {label}" for label in range(1, 10)))
OPTIONS = {"head": "yolo", "names": ",".join(NAMES), "nms": "kernel", "target": "sm89", "verify": False}
_SIDE, _ANCHORS = 32, 21
_GRAPH = """(float[1,3,32,32] images) => (float[1,14,21] rows) {
    grey = ReduceMean<axes=[1,2,3], keepdims=0>(images)
    offsets = Sub(grey, greys)
    distances = Abs(offsets)
    nearness = Sub(reach, distances)
    logits = Mul(nearness, steepness)
    chances = Sigmoid(logits)
    scores = Mul(chances, seen)
    rows = Concat<axis=1>(boxes, scores)
}"""


def _grey(label):
    return 20 + 24 * label


def detector(overlap, blind_to=(), unsure_of=()):
    """An ONNX file. Its boxes overlap the true ones by `overlap`: 0.82 gives an AP of 0.7, and 1 gives 1."""
    boxes, seen = np.ones((1, 4, _ANCHORS), np.float32), np.zeros((1, len(NAMES), _ANCHORS), np.float32)
    boxes[0, :, 0] = 16, 16, 16 * overlap, 16
    seen[0, :, 0] = [0 if name in blind_to else 0.1 if name in unsure_of else 1 for name in NAMES]
    greys = np.float32(_grey(np.arange(len(NAMES))) / 255).reshape(1, -1, 1)
    numbers = {"reach": np.float32([0.047]), "steepness": np.float32([200])}
    return model(_GRAPH, boxes=boxes, seen=seen, greys=greys, **numbers).SerializeToString()


def dataset(labels=range(10), unreadable=0):
    files = {"data.yaml": json.dumps({"val": "images", "names": NAMES}).encode()}
    for label in labels:
        files[f"images/{label}.png"] = shapes.encode(np.full((_SIDE, _SIDE, 3), _grey(label), np.uint8))
        files[f"labels/{label}.txt"] = b"%d 0.5 0.5 0.5 0.5" % label
    return zipped(files | {f"images/bad-{number}.png": b"no image" for number in range(unreadable)})
