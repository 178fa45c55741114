"""The DETR families' heads: a row for each query, with boxes as shares of the input's size."""

from typing import Any, ClassVar, Literal

from trtbuild.core.heads.format import IMAGENET, Adapter, DetectorFormat, RawOutputs, one_table


class Detr(DetectorFormat):
    """A softmax gives each query one class. The last one means that there is no object."""

    name = "detr"
    layout = "logits of [batch, queries, classes + 1] and boxes of [batch, queries, 4]"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "stretch", **IMAGENET}
    end_to_end, multi_label, fp32_convolutions = True, False, True

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        return _logits_and_boxes(outputs, "softmax")


class RtDetr(DetectorFormat):
    """Each class has a sigmoid. Ultralytics' export joins the boxes and the probabilities in one output."""

    name = "rtdetr"
    layout = "logits of [batch, queries, classes] and boxes of [batch, queries, 4]"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "stretch"}
    end_to_end = True

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        if joined := one_table(outputs):
            return joined.model_copy(update={"relative": True})
        return _logits_and_boxes(outputs, "sigmoid")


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
