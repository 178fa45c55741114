"""A detection head and its NMS. `passes/detection.py` writes the first two in plain layers."""

from typing import Any, Literal

import numpy as np

from trtbuild.builder.compiler.network import Network, Tensor, outputs_of
from trtbuild.builder.compiler.targets import EFFICIENT_NMS
from trtbuild.builder.graph import Node, Op, Trait
from trtbuild.builder.graph.op import always
from trtbuild.builder.graph.types import Type, require

Extra = Literal["mask_coefficients", "keypoints", "angles"]
"""What a head gives for each anchor beside its box and scores: [B,N,M], [B,N,P,2 or 3] or [B,N]."""


def _detections(batch: int, max_det: int) -> list[Type]:
    rows = (batch, max_det)
    return [
        Type((batch, 1), "int32"),
        Type((*rows, 4), "float32"),
        Type(rows, "float32"),
        Type(rows, "int32"),
    ]


def decode(
    box_logits: Type,
    class_logits: Type,
    anchors: Type | None = None,
    *extra_logits: Type,
    extra: Extra | None = None,
    direct: bool = False,
    end_to_end: bool = False,
    decoded: bool = False,
) -> list[Type]:
    """A head's [B,N,4*bins] and [B,N,C] logits and [N,3] anchors (x, y, stride) to boxes, scores and the extra.

    `direct` keypoints are in strides from the anchor, and `direct` angles in radians, as YOLO26 has them.
    An `end_to_end` head gives one box for each object, and so needs no NMS.
    A `decoded` head gives corners and probabilities itself, in FP32, and has no anchors.
    """
    batch, count, _ = class_logits.shape
    counts_agree = all(x.shape[:2] == (batch, count) for x in (box_logits, *extra_logits))
    require(counts_agree and (not anchors or anchors.shape == (count, 3)), "anchor counts differ")
    require(decoded == (anchors is None), "a head has anchors unless it is decoded")
    require(box_logits.shape[2] % 4 == 0, f"{box_logits.shape[2]} box channels are not 4 sides of equal bins")
    require(extra != "keypoints" or extra_logits[0].shape[3] in (2, 3), "a keypoint has 2 or 3 values")
    return [
        Type((batch, count, 4), "float32"),
        *(Type(x.shape, "float32") for x in (class_logits, *extra_logits)),
    ]


def detect(
    box_logits: Type,
    class_logits: Type,
    anchors: Type | None = None,
    *extra_logits: Type,
    conf: float,
    iou: float,
    max_det: int,
    max_candidates: int,
    agnostic: bool,
    multi_label: bool,
    extra: Extra | None = None,
    direct: bool = False,
    decoded: bool = False,
) -> list[Type]:
    """`decode`, then NMS: count, boxes, scores, labels and the extra, best first and zero padded."""
    boxes, _, *extras = decode(box_logits, class_logits, anchors, *extra_logits, extra=extra, decoded=decoded)
    batch = boxes.shape[0]
    return [*_detections(batch, max_det), *(Type((batch, max_det, *x.shape[2:]), x.dtype) for x in extras)]


def efficient_nms(
    boxes: Type, scores: Type, *, conf: float, iou: float, max_det: int, agnostic: bool
) -> list[Type]:
    """NVIDIA's EfficientNMS_TRT plugin. Unlike `detect`, both thresholds include equality."""
    return _detections(boxes.shape[0], max_det)


def efficient_nms_fields(node: Node) -> dict[str, Any]:
    thresholds = {"score_threshold": node.attrs["conf"], "iou_threshold": node.attrs["iou"]}
    switches = {
        "max_output_boxes": node.attrs["max_det"],
        "background_class": -1,
        "score_activation": 0,
        "box_coding": 0,
        "class_agnostic": node.attrs["agnostic"],  # always: the creator remembers its last value
    }
    return {name: np.array([value], np.float32) for name, value in thresholds.items()} | {
        name: np.array([value], np.int32) for name, value in switches.items()
    }


def _lower_efficient_nms(net: Network, node: Node, **_: object) -> list[Tensor]:
    trt = net.trt
    fields = [
        trt.PluginField(name, array, getattr(trt.PluginFieldType, array.dtype.name.upper()))
        for name, array in net.keep(efficient_nms_fields(node)).items()
    ]
    plugin = net.kit.plugin_creator(EFFICIENT_NMS).create_plugin(
        EFFICIENT_NMS, trt.PluginFieldCollection(fields)
    )
    return outputs_of(net.layer("plugin_v2", [net[x] for x in node.inputs], net.keep(plugin)))


def _coordinates(node: Node) -> tuple[int, ...]:
    """Pixel coordinates lose their fractions in FP16. A decoded head's scores are kept as exact as its boxes."""
    return (0, 1) if node.attrs.get("decoded") else (2,)


RECORDS = (
    Op("decode", decode, None, always, Trait.INTERNAL, fp32_inputs=_coordinates),
    Op("detect", detect, None, always, Trait.INTERNAL, fp32_inputs=_coordinates),
    Op("efficient_nms", efficient_nms, _lower_efficient_nms, always, Trait.INTERNAL, plugin=EFFICIENT_NMS),
)
