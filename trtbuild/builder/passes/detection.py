"""Lower `decode` and `detect` to plain layers, with no data-dependent shape."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trtbuild.builder.graph import Graph, Node, Value, prune, rewrite
from trtbuild.builder.passes.anchors import decode_boxes, decode_extra
from trtbuild.builder.passes.overlaps import both_ways, overlaps, turned_overlaps
from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.tensors import MAX_TOP_K

DETECTION_OUTPUTS = ("num_dets", "bboxes", "scores", "labels")
# Padding sits below any threshold, and both fit in FP16.
_LOWEST_THRESHOLD, _PADDING_LOGIT = -30000.0, -60000.0
_TINY = 1e-30  # keeps the logit of 0 or 1 finite

# With one column, TensorRT-RTX 1.6 can turn the rounds into reductions that lose boxes. Equal columns keep
# each round a matrix product, and are faster too: 8 is a width that it need not pad.
_KEEP_COLUMNS = 8
_MOST_PAIRS = 1 << 27  # NMS compares every pair in a batch, so the input size alone may ask for no more


def default_candidates(conf: float, max_det: int, pixels: int = 0, batch: int = 1) -> int:
    """At 640x640, YOLOv8n on COCO has up to 189 candidates at conf 0.25, and 3391 at 0.001."""
    by_size = min(128 * math.ceil(8 * pixels / 640**2), math.isqrt(_MOST_PAIRS // batch))
    return min(max(1024, 3 * max_det, by_size), MAX_TOP_K) if conf >= 0.1 else MAX_TOP_K


def suppression_rounds(conf: float) -> int:
    """The same images need up to 3 rounds, and 10. Even, so that too few can add a box but never lose one."""
    return 12 if conf >= 0.1 else 24


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability)) if probability > 0 else _LOWEST_THRESHOLD


def is_detector(source: Graph) -> bool:
    return any(node.op == "decode" for node in source.nodes)


def add_nms(graph: Graph, **settings: Any) -> Graph:
    """Turn a graph that ends in `decode` into one that ends in `detect`."""
    g = rewrite(graph)
    decode = next(node for node in g.nodes if node.op == "decode")
    attrs = {name: value for name, value in decode.attrs.items() if name != "end_to_end"}
    names = [*DETECTION_OUTPUTS, attrs["extra"]] if "extra" in attrs else DETECTION_OUTPUTS
    kept = dict(zip(names, g.node("detect", decode.inputs, **settings, **attrs), strict=True))
    g.outputs = kept | {name: y for name, y in g.outputs.items() if name not in kept}
    return prune(g)


def head_tensors(graph: Graph) -> dict[str, Value]:
    """What a head plan gives: what is to be decoded, and the outputs that need no decoding."""
    node = next(node for node in graph.nodes if node.op in ("decode", "detect"))
    others = {name: y for name, y in graph.outputs.items() if y not in node.outputs}
    return dict(zip(HEAD_TENSORS, node.inputs, strict=False)) | others


def up_to_head(graph: Graph) -> Graph:
    """End a detector in its head's raw tensors, which are all in the precision of the network."""
    g = rewrite(graph)
    g.outputs, g.taps = head_tensors(g), {}
    return prune(g)


def lower_detection(graph: Graph, *, efficient: bool) -> Graph:
    def lower(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node.op == "decode":
            return decoded(g, inputs, node.attrs)
        if node.op != "detect":
            return None
        if efficient:
            return _efficient_nms(g, _candidates(g, inputs, node.attrs), inputs[1].shape[2], node.attrs)
        return plain_nms(g, inputs, node.attrs)

    return prune(rewrite(graph, lower))


def decoded(g: Graph, head: list[Value], attrs: Mapping[str, Any]) -> list[Value]:
    """Every anchor's corners, probabilities and extra."""
    if attrs.get("decoded"):
        return head
    box_logits, class_logits, anchors, *extra_logits = head
    extras = [decode_extra(g, x, anchors, attrs) for x in extra_logits]
    boxes = decode_boxes(g, box_logits, anchors, *extras if _is_turned(attrs) else ())
    return [boxes, g.op("sigmoid", g.cast(class_logits, "float32")), *extras]


def _is_turned(attrs: Mapping[str, Any]) -> bool:
    return attrs.get("extra") == "angles"


class Candidates(NamedTuple):
    """Best first, in FP32: the area of a 300x300 box overflows FP16."""

    boxes: Value
    logits: Value
    labels: Value
    extras: list[Value]


def _candidates(g: Graph, head: list[Value], attrs: Mapping[str, Any]) -> Candidates:
    """Rank anchors by logit, and decode only the best."""
    (box_logits, class_logits), limit = head[:2], attrs["max_candidates"]
    classes = class_logits.shape[2]
    count = min(limit, class_logits.profile.max[1])
    shortfall = count - class_logits.profile.min[1]  # TopK needs `count` entries at the smallest input too
    class_logits = g.pad_end(class_logits, 1, shortfall, _PADDING_LOGIT)
    box_logits = g.pad_end(box_logits, 1, shortfall)

    logits, chosen = g.node("top_k", [g.op("reduce_max", class_logits, axis=2)], k=count, axis=1)
    rows = g.take(class_logits, chosen)
    if attrs["multi_label"]:  # the best (anchor, class) pairs all lie in the best anchors
        logits, pairs = g.node("top_k", [g.reshape(rows, 0, -1)], k=min(limit, count * classes), axis=1)
        row = g.binary("div", pairs, classes)
        labels, chosen = g.sub(pairs, g.mul(row, classes)), g.take(chosen, row)
    else:
        labels = g.reshape(g.node("top_k", [rows], k=1, axis=2)[1], 0, -1)
    if attrs.get("decoded"):  # probabilities rank as their logits do
        scores = g.binary("maximum", logits, 0)
        logits = g.op("log", g.binary("div", g.add(scores, _TINY), g.add(g.sub(1, scores), _TINY)))
        logits = g.where(g.binary("greater", scores, 0), logits, _PADDING_LOGIT)
        extras = [g.take(g.pad_end(x, 1, shortfall), chosen) for x in head[2:]]
        return Candidates(g.take(box_logits, chosen), logits, labels, extras)
    anchors, extra_logits = g.op("gather", g.pad_end(head[2], 0, shortfall), chosen, axis=0), head[3:]
    extras = [
        decode_extra(g, g.take(g.pad_end(x, 1, shortfall), chosen), anchors, attrs) for x in extra_logits
    ]
    boxes = decode_boxes(g, g.take(box_logits, chosen), anchors, *extras if _is_turned(attrs) else ())
    return Candidates(boxes, g.cast(logits, "float32"), labels, extras)


def _suppresses(g: Graph, candidates: Candidates, attrs: Mapping[str, Any]) -> Value:
    """[B,K,K]: 1 where the column's box outranks the row's, has its class, and overlaps it above `iou`."""
    if _is_turned(attrs):
        clash = turned_overlaps(g, candidates.boxes, candidates.extras[0], attrs["iou"])
    else:
        clash = overlaps(g, candidates.boxes, attrs["iou"])
    rank = g.constant(np.arange(candidates.logits.shape[1])[None], "float32")
    clash = g.op("logical_and", clash, g.op("greater", *both_ways(g, rank)))
    if not attrs["agnostic"]:
        clash = g.op("logical_and", clash, g.op("equal", *both_ways(g, candidates.labels)))
    return g.cast(clash, "float16")  # sums of 0 and 1 are only compared with 0, which FP16 does exactly


def plain_nms(g: Graph, head: list[Value], attrs: Mapping[str, Any]) -> list[Value]:
    """The outputs of `detect`, with no plugin."""
    candidates = _candidates(g, head, attrs)
    count, max_det = candidates.logits.shape[1], attrs["max_det"]
    columns = [candidates.boxes, candidates.logits, candidates.labels, *candidates.extras]
    kept = g.binary("greater", candidates.logits, logit(attrs["conf"]))
    if attrs["iou"] < 1:
        # Ordering by rank, not score, moves the kept boxes to the front with no ties.
        ranks = g.constant(np.arange(count, 0, -1), "float32")
        priority = g.mul(_survivors(g, kept, _suppresses(g, candidates, attrs), attrs), ranks)
        priority, order = g.node("top_k", [priority], k=min(max_det, count), axis=1)
        kept, columns = g.binary("greater", priority, 0), [g.take(x, order) for x in columns]
    elif count > max_det:
        kept, *columns = (g.slice(x, 1, 0, max_det) for x in (kept, *columns))
    boxes, logits, *others = columns
    found, *rows = _masked(g, kept, boxes, g.op("sigmoid", logits), *others)
    return [found, *(g.pad_end(x, 1, max_det - count) for x in rows)]


def _survivors(g: Graph, valid: Value, suppresses: Value, attrs: Mapping[str, Any]) -> Value:
    """Repeat "keep what no kept box suppresses". Its fixed point is greedy NMS."""
    keep = valid = g.concat([g.reshape(g.cast(valid, "float16"), 0, -1, 1)] * _KEEP_COLUMNS, axis=2)
    # Ultralytics lets a suppressed turned box suppress others, which is the first round alone.
    for _ in range(1 if _is_turned(attrs) else suppression_rounds(attrs["conf"])):
        keep = g.op("relu", g.sub(valid, g.op("matmul", suppresses, keep)))
    return g.cast(g.reshape(g.slice(keep, 2, 0, 1), 0, -1), "float32")


def _efficient_nms(g: Graph, candidates: Candidates, classes: int, attrs: Mapping[str, Any]) -> list[Value]:
    # The plugin is always multi-label, so each candidate gets a row that holds only its own score.
    own_class = g.op("equal", g.reshape(candidates.labels, 0, -1, 1), g.constant(np.arange(classes), "int32"))
    scores = g.where(own_class, g.reshape(g.op("sigmoid", candidates.logits), 0, -1, 1), 0)
    # Its thresholds include equality, and ours do not.
    settings = {name: attrs[name] for name in ("conf", "iou", "max_det", "agnostic")}
    for name in ("conf", "iou"):
        settings[name] = max(float(np.nextafter(np.float32(attrs[name]), 2, dtype=np.float32)), 1e-7)
    _, boxes, scores, labels = g.node("efficient_nms", [candidates.boxes, scores], **settings)
    # At low thresholds it can return rejected rows, last, with the score -32768.
    return _masked(g, g.binary("greater", scores, 0), boxes, scores, labels)


def _masked(g: Graph, kept: Value, *columns: Value) -> list[Value]:
    """The count of kept rows, then each column with its other rows zeroed."""
    found = g.op("reduce_sum", g.cast(kept, "int32"), axis=1, keep=True)
    masks = [kept if x.rank == 2 else g.reshape(kept, 0, -1, *[1] * (x.rank - 2)) for x in columns]
    return [found, *(g.where(mask, x, 0) for mask, x in zip(masks, columns, strict=True))]
