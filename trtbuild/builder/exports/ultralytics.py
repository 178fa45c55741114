"""The `.engine` file that `YOLO()` loads: a length, its metadata as JSON, and a plan that ends in the raw head."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trtbuild.builder.exports.export import INPUT, Export, head_node
from trtbuild.builder.graph import Graph, Value
from trtbuild.builder.passes.detection import decoded, plain_nms
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.placement import padding_step
from trtbuild.core.tasks.classify import PROBABILITIES
from trtbuild.core.tasks.task import Array
from trtbuild.runtime.selection.rows import as_outputs, kernel_head
from trtbuild.runtime.selfcheck.compare import Outputs, logits_of
from trtbuild.runtime.ultralytics import (
    HEAD,
    PROTOTYPES,
    from_head,
    gives_the_layout,
    image_obstacle,
    metadata,
)

_DYNAMIC_SIZE = (640, 640)
"""If any axis of an engine is dynamic, `YOLO()` ignores the size in its metadata, and uses this."""
_THRESHOLDS = {"conf": 0.25, "iou": 0.7, "max_det": 300, "agnostic": False}
_OWN_NAMES = {"agnostic": "agnostic_nms"}


class Ultralytics(Export):
    name, runtime = "ultralytics", "Ultralytics"

    def _obstacle(self, manifest: Manifest, preprocess: Preprocess | None) -> str:
        return image_obstacle(manifest, preprocess)

    def _suits(self, manifest: Manifest) -> bool:
        image, preprocess = manifest.inputs[0], manifest.letterbox
        takes = image.name == INPUT and -1 not in image.shape and not image_obstacle(manifest, preprocess)
        return takes and gives_the_layout(manifest) and not manifest.plugins

    def _shape_options(self, manifest: Manifest) -> dict[str, Any]:
        """`YOLO()` pads to the stride for every dynamic engine, so one that cannot take that has no dynamic axis."""
        size = manifest.options.size
        if size != _DYNAMIC_SIZE:
            return {"size": size, "max_batch": 1, "rect": False}
        if manifest.options.rect:
            return {"size": size, "max_size": _largest_input(manifest)}
        return {"size": size, "max_batch": 1}  # with a head plan, it may pad to the stride after all

    def _differences(self, original: Manifest, exported: Manifest) -> Iterator[str]:
        options = original.options
        if options.rect and not exported.options.rect:
            yield (
                "YOLO() runs a dynamic engine at 640, whatever its size. So this one is fixed at {}x{}, and pads to "
                "all of that, as the checkpoint does with rect=False.".format(*options.size or ())
            )
        if exported.options.rect and exported.options.max_size != _largest_input(exported):
            yield "val() pads to more than this engine takes, so give it rect=False."
        if options.max_batch > 1 and exported.options.max_batch == 1:
            yield "YOLO() would resize images wrongly for a dynamic batch of this model, so it runs one at a time."
        elif options.max_batch > 1:
            yield f"Give YOLO() at most {options.max_batch} images in a batch."
        if head := original.head:
            usual = _THRESHOLDS | {"iou": 1.0} if head.end_to_end else _THRESHOLDS
            own = {
                _OWN_NAMES.get(x, x): getattr(options, x) for x in usual if getattr(options, x) != usual[x]
            }
            if own:
                keywords = ", ".join(f"{name}={value}" for name, value in own.items())
                yield f"YOLO() applies its own thresholds. For the bundle's, pass {keywords}."

    def tail(self, g: Graph, manifest: Manifest) -> dict[str, Value]:
        if not (head := manifest.head):
            return {HEAD: g.cast(g.inputs[_probabilities(manifest)], "float32")}
        tensors, attrs = head_node(g, manifest)
        if head.end_to_end:
            _, boxes, *columns = plain_nms(g, tensors, attrs | {"conf": 0})
        else:
            boxes, *columns = decoded(g, tensors, attrs)
        if head.extra == "angles" or not head.end_to_end:
            first, last = g.split(boxes, parts=2, axis=2)
            boxes = g.concat([g.mul(g.add(first, last), 0.5), g.sub(last, first)], axis=2)
        flat = (g.reshape(g.cast(x, "float32"), 0, 0, math.prod(x.shape[2:])) for x in columns)
        rows = g.concat([boxes, *flat], axis=2)
        outputs = {HEAD: rows if head.end_to_end else g.transpose(rows, 0, 2, 1)}
        if "prototypes" in g.inputs:
            outputs[PROTOTYPES] = g.cast(g.inputs["prototypes"], "float32")
        return outputs

    def read(self, manifest: Manifest, outputs: Outputs) -> Outputs:
        if not manifest.head:
            return {_probabilities(manifest): outputs[HEAD]}
        others = {"prototypes": outputs[PROTOTYPES]} if PROTOTYPES in outputs else {}
        if not manifest.head.end_to_end:  # NMS is Ultralytics' own, so the whole table is compared instead
            return others
        images = [rows[rows[:, 4] > manifest.options.conf] for rows in outputs[HEAD]]
        for rows in images if manifest.head.extra == "angles" else ():
            rows[:, :4] = _corners(rows[:, :4])
        return as_outputs(images, manifest) | others

    def dense_pairs(
        self, manifest: Manifest, outputs: Outputs, head: Outputs
    ) -> Iterator[tuple[str, Array, Array]]:
        """A caller may lower `conf`, so what scores under it counts too."""
        if not manifest.head:
            return
        found, truth = outputs[HEAD], from_head(manifest, dict(head))[HEAD]
        if manifest.head.end_to_end:
            count = min(found.shape[1], truth.shape[1])
            yield "best scores", logits_of(found[:, :count, 4]), logits_of(truth[:, :count, 4])
            return
        (boxes, scores, extras), expected = _columns(manifest, found), _columns(manifest, truth)
        # So that an error counts against the boxes' size, not the image's.
        centres = np.tile(expected[0][..., :2], 2)
        yield "every box", _corners(boxes) - centres, _corners(expected[0]) - centres
        yield "every score", logits_of(scores), logits_of(expected[1])
        if manifest.head.extra:
            yield f"all {manifest.head.extra}", extras, expected[2]

    def files(self, manifest: Manifest, plan: bytes) -> Mapping[str, bytes]:
        stated = metadata(manifest)
        # Without `dynamic`, it splits a list of images into batches of one, and still pads to the stride.
        if manifest.options.max_batch > 1:
            stated["args"] = {"dynamic": True}
        if manifest.options.rect:  # a checkpoint's is never under 32, but an engine's is taken as it is
            stated["stride"] = padding_step(stated["stride"])
        header = json.dumps(stated).encode()
        return {"model.engine": len(header).to_bytes(4, "little") + header + plan}


def _largest_input(manifest: Manifest) -> tuple[int, ...]:
    """The bundle's own, or that of `val()`, which pads by one more stride than `predict()`."""
    preprocess, most = manifest.letterbox, manifest.options.max_size
    assert preprocess and most
    return tuple(
        max(own, side + padding_step(preprocess.stride))
        for own, side in zip(most, _DYNAMIC_SIZE, strict=True)
    )


def _probabilities(manifest: Manifest) -> str:
    """An ONNX classifier's only output may have any name."""
    names = [y.name for y in manifest.outputs]
    return PROBABILITIES if PROBABILITIES in names else names[0]


def _columns(manifest: Manifest, table: Array) -> list[Array]:
    """Boxes, scores and extras, each as [batch, anchors, columns]."""
    return np.split(table.transpose(0, 2, 1), [4, 4 + kernel_head(manifest).classes], axis=2)


def _corners(boxes: Array) -> Array:
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)
