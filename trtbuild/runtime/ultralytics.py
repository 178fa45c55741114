"""A bundle as Ultralytics' client takes it: its metadata, and its head in that client's layout.

The client prepares images in one way, asks for every output, sorts them by name, and takes the first as the head and
the second as a segmenter's prototypes. It then applies its own thresholds.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.manifest import Manifest, TensorInfo
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.tasks.classify import PROBABILITIES
from trtbuild.core.tasks.task import Array
from trtbuild.core.tasks.thresholds import MOST_DETECTIONS, Thresholds
from trtbuild.runtime.selection.cpu import decode_all, select
from trtbuild.runtime.selection.rows import kernel_head
from trtbuild.runtime.tensors import Outputs

HEAD, PROTOTYPES = "+head", "+prototypes"
"""The plus sorts them before an engine's own outputs."""
_TASKS = ("detect", "segment", "pose", "obb", "classify")
_REBUILD = "Rebuild it with `trtbuild build BUNDLE --nms auto -o NEW`."


def metadata(manifest: Manifest) -> dict[str, Any]:
    """Of a model that takes images."""
    preprocess, head = manifest.letterbox, manifest.head
    assert preprocess is not None
    return {
        "task": manifest.task,
        "names": dict(enumerate(manifest.names)),
        "stride": preprocess.stride,
        "channels": preprocess.planes,
        "imgsz": list(preprocess.size),
        # The client fills or splits each batch to this size.
        "batch": manifest.inputs[0].min_shape[0],
        "end2end": bool(head and head.end_to_end),
        **({"kpt_shape": list(head.extra_shape)} if head and head.extra == "keypoints" else {}),
    }


def metadata_parameter(manifest: Manifest, *, adds_outputs: bool) -> str:
    """The Python literal for a Triton config, from a server that has `added_outputs` or from one that does not."""
    obstacle = _obstacle(manifest)
    if not (obstacle or adds_outputs or gives_the_layout(manifest)):
        obstacle = "This plan's outputs have another layout. Serve the bundle with `trtbuild serve`."
    # Other clients need the config too, so it cannot be refused. This one raises an error that quotes a bad stride.
    return ascii({"stride": f"YOLO() cannot use this model. {obstacle}"} if obstacle else metadata(manifest))


def added_outputs(manifest: Manifest) -> list[TensorInfo]:
    """What the client needs beside the engine's own outputs. There are none if it cannot use the engine."""
    if not (head := manifest.head) or _obstacle(manifest) or gives_the_layout(manifest):
        return []
    tensors = {y.name: y for y in manifest.head_outputs or manifest.outputs}
    scores = tensors[HEAD_TENSORS[1] if manifest.head_outputs else "scores"]
    extras = kernel_head(manifest).extras
    shapes = (
        (batch, min(anchors * classes, MOST_DETECTIONS), 6 + extras)
        if head.end_to_end
        else (batch, 4 + classes + extras, anchors)
        for batch, anchors, classes in scores.profile
    )
    added = [TensorInfo.spanning(HEAD, "float32", *shapes)]
    if prototypes := tensors.get("prototypes"):
        added.append(TensorInfo.spanning(PROTOTYPES, "float32", *prototypes.profile))
    return added


def from_head(manifest: Manifest, tensors: Outputs) -> Outputs:
    """The values of `added_outputs`, from those of `Runner.infer_head`."""
    assert manifest.head is not None
    head, added = kernel_head(manifest), {}
    if "prototypes" in tensors:
        added[PROTOTYPES] = tensors["prototypes"].astype(np.float32, copy=False)
    if not manifest.head_outputs:  # nms=none
        own = zip(HEAD_TENSORS, ("bboxes", "scores", "", manifest.head.extra), strict=True)
        tensors = {name: tensors[output] for name, output in own if output}
    batch, anchors, classes = tensors[HEAD_TENSORS[1]].shape
    if manifest.head.end_to_end:
        count = min(anchors * classes, MOST_DETECTIONS)
        best = replace(Thresholds.of(manifest), conf=0, iou=1, max_det=count)
        rows = np.zeros((batch, count, head.columns), np.float32)
        for padded, image in zip(rows, select(head, tensors, [best] * batch, count), strict=True):
            padded[: len(image.rows)] = image.rows
        if head.rotated:
            rows[..., :4] = _centred(rows[..., :4])
        return added | {HEAD: rows}
    corners, scores, extras = decode_all(head, tensors)
    table = np.empty((batch, 4 + classes + head.extras, anchors), np.float32)
    np.concatenate([_centred(corners), scores, extras], axis=2, out=table.transpose(0, 2, 1))
    return added | {HEAD: table}


def _centred(corners: Array) -> Array:
    first, last = corners[..., :2], corners[..., 2:]
    return np.concatenate([(first + last) / 2, last - first], axis=-1)


def image_obstacle(manifest: Manifest, preprocess: Preprocess | None) -> str:
    """Why Ultralytics cannot run this kind of model on an input of that form, or nothing."""
    if preprocess is None or manifest.task not in _TASKS:
        return f"Its task is {manifest.task}."
    if preprocess.layout != "NCHW":
        advice = "" if manifest.is_onnx else " Build it with input=float32."
        return f"It takes uint8 pixels, and YOLO() sends floats.{advice}"
    if differences := _differences(preprocess, is_detector=manifest.head is not None):
        return (
            f"It needs images prepared with another {', '.join(differences)}. Send them to the predict route."
        )
    return ""


def _obstacle(manifest: Manifest) -> str:
    """Why the client would get a wrong answer, or nothing. It shows only 200 characters."""
    if obstacle := image_obstacle(manifest, manifest.letterbox):
        return obstacle
    if gives_the_layout(manifest):
        return ""
    is_decoded = manifest.options.nms == "none" and not manifest.is_onnx
    if manifest.head and not (manifest.head_outputs or is_decoded):
        return f"It has no head plan, which conf and iou need. {_REBUILD}"
    if (first := min(y.name for y in manifest.outputs)) <= PROTOTYPES or not manifest.head:
        return f"It would take the output {first[:40]} for the answer, as that name sorts first."
    return ""


def _differences(own: Preprocess, *, is_detector: bool) -> list[str]:
    """From what the client does. A classifier's images are cropped, or stretched to a size that is not square."""
    order = {3: "RGB", 4: "BGR"}.get(own.planes, own.channels)  # it reorders only three channels
    theirs: dict[str, Any] = {"channels": order, "divide_by": 255, "mean": (0, 0, 0), "deviation": (1, 1, 1)}
    if is_detector:
        theirs |= {"fit": "pad", "fill": 114}
    else:
        is_stretched = own.fit == "stretch" and own.size[0] != own.size[1]
        theirs |= {"fit": "stretch" if is_stretched else "crop", "filter": "bilinear", "zoom": (1, 1)}
        theirs["floor_crop"] = False
    return [name for name, value in theirs.items() if getattr(own, name) != value]


def gives_the_layout(manifest: Manifest) -> bool:
    """Whether the engine's own outputs will do, as a classifier's and those of Ultralytics' exports will."""
    names, adapter, head = sorted(y.name for y in manifest.outputs), manifest.adapter, manifest.head
    if head is None:
        return names[0] == PROBABILITIES or (len(names) == 1 and len(manifest.outputs[0].shape) == 2)
    if (
        adapter is None
        or manifest.head_format not in ("yolo", "yolo-seg")
        or adapter.ranked != head.end_to_end
    ):
        return False
    has_corners = adapter.ranked and head.extra != "angles"
    in_order = names == [name for name in (adapter.output, adapter.prototypes) if name]
    return in_order and adapter.transposed != adapter.ranked and adapter.corners == has_corners
