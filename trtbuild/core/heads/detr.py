"""The DETR families' heads: a row for each query, with boxes as shares of the input's size."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from trtbuild.core.heads.format import IMAGENET, Adapter, DetectorFormat, RawOutputs, count_labels, one_table

_MOST_QUERIES = 1500  # the largest DETRs have 900 to 1500, and the smallest SSD has 1917 anchors
_MANY_QUERIES = 50  # of which most find no object
_SURE = 2  # a logit


class Detr(DetectorFormat):
    """A softmax gives each query one class. The last one means that there is no object."""

    name = "detr"
    layout = "logits of [batch, queries, classes + 1] and boxes of [batch, queries, 4]"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "proportional", "edges": (800, 1333, 1), **IMAGENET}
    thresholds: ClassVar[dict[str, Any]] = {"conf": 0.5}
    end_to_end, multi_label, fp32_convolutions = True, False, True

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        return _logits_and_boxes(outputs, "softmax")

    def faults(self, outputs: RawOutputs, adapter: Adapter) -> Iterator[str]:
        yield from super().faults(outputs, adapter)
        yield from _faults_of_queries(outputs, adapter)
        logits = adapter.table(outputs)[:, 4:]
        none_wins = np.mean(logits.argmax(axis=1) == adapter.classes) > 0.5
        if len(logits) >= _MANY_QUERIES and not none_wins and np.median(logits.max(axis=1)) < 0:
            yield "no last class for no object"


class RtDetr(DetectorFormat):
    """Each class has a sigmoid. Ultralytics' export joins the boxes and the probabilities in one output."""

    name = "rtdetr"
    layout = (
        "logits of [batch, queries, classes] and boxes of [batch, queries, 4]; or labels, boxes and scores"
    )
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "stretch"}
    thresholds: ClassVar[dict[str, Any]] = {"conf": 0.5}
    end_to_end = True

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        shapes = outputs.shapes
        if shapes.keys() == {"labels", "boxes", "scores"} and len(shapes["scores"]) == 2:
            if not (shapes["labels"] == shapes["scores"] and shapes["boxes"] == (*shapes["scores"], 4)):
                return None
            ends = {"output": "scores", "box_output": "boxes", "label_output": "labels"}
            return Adapter(classes=count_labels(outputs), ranked=True, corners=True, **ends)
        if not (joined := one_table(outputs)):
            return _logits_and_boxes(outputs, "sigmoid")
        if joined.ranked and not outputs.has_metadata and joined.table(outputs)[:, :4].max() > 2:
            return joined.model_copy(update={"overlapping": False})  # DeepStream-Yolo's, in pixels
        return joined.model_copy(update={"relative": True, "corners": False, "overlapping": False})

    def faults(self, outputs: RawOutputs, adapter: Adapter) -> Iterator[str]:
        yield from super().faults(outputs, adapter)
        yield from _faults_of_queries(outputs, adapter)
        last = adapter.table(outputs)[:, -1]
        if adapter.activation == "sigmoid" and len(last) >= _MANY_QUERIES and np.median(last) > _SURE:
            yield "a last class for no object"

    def colours(self, outputs: RawOutputs) -> Mapping[str, Any] | None:
        """RT-DETR and D-FINE take pixels from 0 to 1. Their relatives have the same outputs, and do not."""
        if outputs.shapes.keys() == {"dets", "labels"}:  # the exporters of RF-DETR and LW-DETR
            return IMAGENET
        # The two rank the maps of a CNN, and have no group norm.
        has_groups = not {"GroupNormalization", "InstanceNormalization"}.isdisjoint(outputs.ops)
        is_own = "TopK" in outputs.ops and outputs.widest_step <= 2 and not has_groups
        return {} if is_own or {"Attention", "Softmax"}.isdisjoint(outputs.ops) else None


def _faults_of_queries(outputs: RawOutputs, adapter: Adapter) -> Iterator[str]:
    if (count := outputs.shapes[adapter.output][1 + adapter.transposed]) > _MOST_QUERIES:
        yield f"{count} rows, which are anchors and need NMS"
    logits = adapter.table(outputs)[:, 4:]
    if adapter.activation != "none" and logits.std() > 0 and logits.min() >= 0 and logits.max() <= 1:
        yield "probabilities in place of logits"


def _logits_and_boxes(outputs: RawOutputs, activation: Literal["sigmoid", "softmax"]) -> Adapter | None:
    """With four classes, only the names tell the boxes from the logits."""
    tables = outputs.tables
    fours = [name for name, shape in tables.items() if shape[2] == 4]
    boxes = [name for name in fours if len(fours) == 1 or "box" in name.lower() or "det" in name.lower()]
    rest = [name for name in tables if name not in boxes]
    logits = [name for name in rest if len(rest) == 1 or name in ("logits", "pred_logits")]
    if len(boxes) != 1 or len(logits) != 1 or tables[boxes[0]][:2] != tables[logits[0]][:2]:
        return None
    classes = tables[logits[0]][2] - (activation == "softmax")
    return Adapter(
        output=logits[0], box_output=boxes[0], classes=classes, activation=activation, relative=True
    )
