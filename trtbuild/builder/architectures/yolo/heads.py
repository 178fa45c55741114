"""The heads. Each turns feature maps into a task's outputs; to add one, list it in `HEADS`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo import anchored, detr, grids, prompts
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.layers import apply, conv
from trtbuild.builder.graph import Value
from trtbuild.core.heads.yolo import Yolov5

Outputs = dict[str, Value]
_END_TO_END = "one2one_"
_STRETCH: dict[str, Any] = {"fit": "stretch", "antialias": False}
_LOG_DEPTHS = (-4, 5)
_PROMPTED = ("WorldDetect", "YOLOEDetect", "YOLOESegment", "YOLOESegment26")


def detect(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> Outputs:
    """A box branch and a class branch on each level, flattened to one row for each anchor."""
    if "anchors" in head.tensors and "m" in head:  # the original YOLOv5's has the same name
        return anchored.detect(g, levels, strides, head)
    return _decode(g, levels, strides, head, _boxes_and_classes(g, levels, head))


def segment(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> Outputs:
    """Each anchor also weighs a set of prototype masks."""
    weights = head["cv5" if head.kind in _PROMPTED else "cv4"]
    rows = [*_boxes_and_classes(g, levels, head), grids.rows(g, _branch(g, levels, weights))]
    outputs = _decode(g, levels, strides, head, rows, extra="mask_coefficients")
    prototypes = g.taps["prototypes"] = _prototypes(g, levels, head["proto"])
    if prototypes.shape[1] != rows[2].shape[2] and not (g.problems or g.unknown):
        g.problems.append(
            f"{head.path} has {rows[2].shape[2]} coefficients for {prototypes.shape[1]} prototypes"
        )
    return outputs | {"prototypes": prototypes}


def pose(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> Outputs:
    """Each anchor also places keypoints, with or without a score for each."""
    rows, maps = _boxes_and_classes(g, levels, head), _branch(g, levels, head["cv4"])
    if direct := head.kind == "Pose26":
        maps = _branch(g, maps, head["cv4_kpts"])
        g.skip(head, "cv4_sigma", "flow_model")  # these serve only the training loss
    width = maps[0].shape[1]
    per_point = head.attrs.get("kpt_shape", (0, 2 if width % 3 else 3))[1]
    rows.append(g.reshape(grids.rows(g, maps), 0, 0, -1, per_point))
    return _decode(g, levels, strides, head, rows, extra="keypoints", direct=direct)


def oriented(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> Outputs:
    """Each anchor also turns its box."""
    rows = _boxes_and_classes(g, levels, head)
    rows.append(g.reshape(grids.rows(g, _branch(g, levels, head["cv4"])), 0, -1))
    return _decode(g, levels, strides, head, rows, extra="angles", direct=head.kind == "OBB26")


def classify(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> Outputs:
    """Widen, average over the image, and score each class."""
    x = conv(g, g.concat(levels), head["conv"])
    g.scope = head.path
    if "pool" in head and head["pool"].kind != "AdaptiveAvgPool2d":
        g.note_unknown(head["pool"], "in a classifier's head")
    logits = g.linear(g.op("reduce_mean", g.reshape(x, 0, 0, -1), axis=2), head["linear"])
    g.taps = {"class_logits": logits}
    return {"probabilities": g.op("softmax", logits, axis=1)}


def semantic(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> Outputs:
    """Score each class in each cell of the finest level."""
    g.skip(head, "aux_head")  # serves only the training loss
    return {"semantic_scores": apply(g, levels[0], head["classifier"])}


def depth(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> Outputs:
    """Merge the levels from the coarsest down, into the logarithm of each cell's depth."""
    *finer, x = _branch(g, levels, head["proj"])
    for level in reversed(range(len(finer))):
        x = g.op("resize", x, mode="linear", coordinates="align_corners", factors=(2, 2))
        x = apply(g, g.residual(x, finer[level]), head["refine"][level])
    x = g.binary("minimum", g.binary("maximum", apply(g, x, head["head"]), _LOG_DEPTHS[0]), _LOG_DEPTHS[1])
    if "cal_a" in head.tensors:
        x = g.add(g.mul(x, g.tensor(head, "cal_a", [1])), g.tensor(head, "cal_b", [1]))
    return {"depth": g.op("exp", x)}


def embedding(g: Assembly, x: Any, head: Module) -> Outputs:
    """In place of the head: the mean of the layer before it, as Ultralytics' `embed` gives."""
    g.skip(head)
    return {"embedding": g.op("reduce_mean", g.reshape(x, 0, 0, -1), axis=2)}


class TaskHead(NamedTuple):
    task: str
    wire: Callable[[Assembly, Sequence[Value], Sequence[float], Module], Outputs]
    scaling: Mapping[str, Any] = {}
    """Fields of `Preprocess`, where its tool does not just pad."""


HEADS = {
    **dict.fromkeys(("Detect", "v10Detect", "WorldDetect", "YOLOEDetect"), TaskHead("detect", detect)),
    **dict.fromkeys(("Segment", "Segment26", "YOLOESegment", "YOLOESegment26"), TaskHead("segment", segment)),
    **dict.fromkeys(("Pose", "Pose26"), TaskHead("pose", pose)),
    **dict.fromkeys(("OBB", "OBB26"), TaskHead("obb", oriented)),
    "Classify": TaskHead("classify", classify),
    "RTDETRDecoder": TaskHead("detect", detr.decoder, _STRETCH),
    "SemanticSegment": TaskHead("semantic", semantic, {"upsampling": "bilinear_twice"}),
    "Depth": TaskHead("depth", depth, _STRETCH | {"upsampling": "corners_twice"}),
}


def own_defaults(head: Module) -> dict[str, Any]:
    """The options that the head's own tool predicts with, where they are not those of `BuildOptions`."""
    if head.kind in ("Classify", "RTDETRDecoder", "Depth"):
        return {}
    if "anchors" in head.tensors and "m" in head:
        return {"rect": True, **Yolov5.thresholds}
    return {"rect": True} | ({"agnostic": True} if head.kind.startswith("YOLOE") else {})


def choose_branches(head: Module, wanted: str) -> list[str]:
    """YOLOv10 and YOLO26 train two sets of branches. Keep one, under the plain names. Returns what is wrong."""
    twins = {
        name.removeprefix(_END_TO_END): head.children.pop(name)
        for name in list(head.children)
        if name.startswith(_END_TO_END)
    }
    is_fused = bool(twins) and not head["cv2"].state_dict()  # which drops the one-to-many branches
    head.attrs["end_to_end"] = bool(twins) and (wanted == "one2one" or (is_fused and wanted != "one2many"))
    if head.attrs["end_to_end"]:
        head.children |= twins
    elif wanted == "one2one" or is_fused:
        return [f"{head.path} has no {wanted} branches: leave out the option head"]
    return []


def _branch(g: Assembly, levels: Sequence[Value], branch: Module) -> list[Value]:
    return [apply(g, x, branch[level]) for level, x in enumerate(levels)]


def _boxes_and_classes(g: Assembly, levels: Sequence[Value], head: Module) -> list[Value]:
    box_maps, class_maps = _branch(g, levels, head["cv2"]), _branch(g, levels, head["cv3"])
    if "lrpc" in head:
        box_maps = [apply(g, x, own["loc"]) for x, own in zip(box_maps, head["lrpc"], strict=True)]
        class_maps = [prompts.vocabulary(g, *own) for own in zip(class_maps, head["lrpc"], strict=True)]
        g.skip(head, "cv4")
    elif head.kind in _PROMPTED:
        class_maps = [prompts.likeness(g, *own) for own in zip(class_maps, head["cv4"], strict=True)]
    g.skip(head, "reprta", "savpe")  # YOLOE's means of making new prompts
    g.scope = head.path
    if "dfl" in head:
        _check_bins(g, head["dfl"]["conv"], bins=box_maps[0].shape[1] // 4)
    return [grids.rows(g, box_maps), grids.rows(g, class_maps)]


def _decode(
    g: Assembly,
    levels: Sequence[Value],
    strides: Sequence[float],
    head: Module,
    rows: list[Value],
    **attrs: Any,
) -> Outputs:
    g.scope = head.path
    anchors = g.concat([_anchors(g, x, stride) for x, stride in zip(levels, strides, strict=True)], axis=0)
    g.taps = dict(zip(("box_logits", "class_logits", "extra_logits"), rows, strict=False))
    if head.attrs.get("end_to_end"):
        attrs["end_to_end"] = True
    decoded = g.node("decode", [*rows[:2], anchors, *rows[2:]], **attrs)
    return dict(zip(("bboxes", "scores", attrs.get("extra", "")), decoded, strict=False))


def _prototypes(g: Assembly, levels: Sequence[Value], block: Module) -> Value:
    """Twice the finest level's size. YOLO26 first adds the coarser levels to it."""
    x = levels[0]
    if block.kind not in ("", "Proto", "Proto26"):
        return g.unsupported(x, block)
    if block.kind == "Proto26":
        for step, coarse in enumerate(_branch(g, levels[1:], block["feat_refine"]), 1):
            x = g.residual(x, g.op("upsample", coarse, factors=(2**step, 2**step)))
        x = conv(g, x, block["feat_fuse"])
        g.skip(block, "semseg")  # serves only the training loss
    x = g.deconvolve(conv(g, x, block["cv1"]), block["upsample"])
    return conv(g, conv(g, x, block["cv2"]), block["cv3"])


def _anchors(g: Assembly, level: Value, stride: float) -> Value:
    """One (centre x, centre y, stride) row in pixels for each cell."""
    return grids.by_cell(g, level, [stride, 0, 0], [0, stride, 0], [stride / 2, stride / 2, stride])


def _check_bins(g: Assembly, dfl: Module, bins: int) -> None:
    """A side's length is the expected bin index. The checkpoint stores those indices as a frozen weight."""
    stored = dfl.tensors.get("weight")
    if stored is not None and not np.array_equal(stored.ravel(), np.arange(bins)):
        g.problems.append(f"{dfl.key('weight')} is not the bin indices 0 to {bins - 1}")
    g.skip(dfl)
