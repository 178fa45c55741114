"""NVIDIA's `EfficientNMS_TRT`, version 1, as its documentation describes it."""

import numpy as np

NAME = "EfficientNMS_TRT"
_REQUIRED = (
    "score_threshold", "iou_threshold", "max_output_boxes", "background_class", "score_activation", "box_coding",
)  # fmt: skip
_MOST_CANDIDATES = 5000
_SPILLS_BELOW, _REJECTED = 0.007, -32768


class Creator:
    name, plugin_version, plugin_namespace = NAME, "1", ""

    def __init__(self):
        self._values = {"class_agnostic": 0}  # the real one also remembers the last value

    def create_plugin(self, name, field_collection):
        given = {field.name: field for field in field_collection}
        if not all(key in given for key in _REQUIRED):
            return None
        for key, field in given.items():
            if field.type.name != ("FLOAT32" if key.endswith("threshold") else "INT32"):
                return None
            self._values[key] = field.data[0].item()
        return dict(self._values)


def output_shapes(fields, boxes, scores):
    batch, most = scores[0], fields["max_output_boxes"]
    return [(batch, 1), (batch, most, 4), (batch, most), (batch, most)]


def select(fields, boxes, scores):
    """Counts, boxes, scores and classes, from boxes [B,N,4] and scores [B,N,C]."""
    assert (fields["score_activation"], fields["box_coding"]) == (0, 0), "only these are simulated"
    outputs = [np.zeros(shape, np.float32) for shape in output_shapes(fields, boxes.shape, scores.shape)]
    for row, (own_boxes, own_scores) in enumerate(zip(boxes, scores, strict=True)):
        anchors, classes, values = _suppress(fields, own_boxes, own_scores)
        outputs[0][row] = len(anchors)
        for output, found in zip(outputs[1:], (own_boxes[anchors], values, classes), strict=True):
            output[row, : len(anchors)] = found
    return outputs


def _suppress(fields, boxes, scores):
    threshold = fields["score_threshold"]
    if threshold < _SPILLS_BELOW:  # then it marks rejected scores, and sorts them all
        scores, threshold = np.where(scores >= threshold, scores, np.float32(_REJECTED)), _REJECTED
    wanted = np.arange(scores.shape[1]) != fields["background_class"]
    anchors, classes = np.nonzero((scores >= threshold) & wanted)
    best = np.argsort(-scores[anchors, classes], kind="stable")[:_MOST_CANDIDATES]
    anchors, classes = anchors[best], classes[best]
    corners = boxes[anchors].reshape(-1, 2, 2)
    low, high = corners.min(axis=1), corners.max(axis=1)
    areas, alive, kept = (high - low).prod(axis=1), np.ones(len(anchors), bool), []
    while alive.any() and len(kept) < fields["max_output_boxes"]:
        kept.append(first := alive.argmax())
        common = (np.minimum(high, high[first]) - np.maximum(low, low[first])).clip(0).prod(axis=1)
        overlaps = common / np.maximum(areas + areas[first] - common, 1e-30)
        rivals = (classes == classes[first]) | bool(fields["class_agnostic"])
        alive &= ~(rivals & (overlaps >= fields["iou_threshold"]))
        alive[first] = False
    return anchors[kept], classes[kept], scores[anchors[kept], classes[kept]]
