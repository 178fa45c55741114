"""RT-DETR: its encoder layer, and the decoder that refines a box for each of its queries."""

import functools
from collections.abc import Sequence

import numpy as np

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo import grids
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.attention import swapped
from trtbuild.builder.architectures.yolo.layers import apply, sequence
from trtbuild.builder.graph import Value

_TEMPERATURE = 10_000
_FIRST_SIDE, _BORDERS = 0.05, 100
"""The finest level's anchors, as a share of the image; and how many unused borders would fill its side."""
_SATURATED, _LEAST_SHARE = 1e4, 1e-5


def aifi(g: Assembly, x: Value, block: Module) -> Value:
    """A transformer layer on the cells of one map, with their rows and columns as sines and cosines."""
    if block.attrs.get("normalize_before"):
        return g.unsupported(x, block, "with normalize_before")
    rates = _TEMPERATURE ** -np.linspace(0, 1, x.shape[1] // 4, endpoint=False)
    phases = [grids.by_cell(g, x, *steps, 0 * rates) for steps in ((0 * rates, rates), (rates, 0 * rates))]
    places = g.concat([g.op(wave, phase) for phase in phases for wave in ("sin", "cos")])
    y = grids.rows(g, [x])
    y = _added(g, y, _self_attention(g, y, places, block["ma"]), block["norm1"])
    y = _added(g, y, sequence(g, y, [block["fc1"], block["act"], block["fc2"]]), block["norm2"])
    return g.op("reshape_like", swapped(g, y), x)


def mlp(g: Assembly, x: Value, block: Module) -> Value:
    """Linear layers, with an activation between them."""
    if block.attrs.get("residual") or block.attrs.get("sigmoid"):
        return g.unsupported(x, block, "with a shortcut or a sigmoid")
    *hidden, last = block["layers"]
    for layer in hidden:
        x = g.linear(x, layer)
        x = apply(g, x, block["act"]) if "act" in block else g.op("relu", x)
    return g.linear(x, last)


def attend(g: Assembly, queries: Value, keys: Value, values: Value, heads: int) -> Value:
    """Each is [B, entries, channels]."""
    width = queries.shape[2] // heads
    queries, keys, values = (
        g.transpose(g.reshape(x, 0, 0, heads, width), 0, 2, 1, 3) for x in (queries, keys, values)
    )
    shares = g.op("softmax", g.op("matmul", g.mul(queries, width**-0.5), swapped(g, keys)), axis=3)
    return _heads_joined(g, g.op("matmul", shares, values))


def decoder(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> dict[str, Value]:
    """Take the best cells as queries. Each layer then reads the maps around a query's box, and moves it."""
    maps = [apply(g, x, head["input_proj"][level]) for level, x in enumerate(levels)]
    x, boxes = _queries(g, maps, head)
    layers = list(head["decoder"]["layers"])
    last = head["decoder"].attrs.get("eval_idx", -1) % len(layers)
    for index, layer in enumerate(layers[: last + 1]):
        places = apply(g, boxes, head["query_pos_head"])
        x = g.checked(layer, functools.partial(_decoder_layer, g, x, places, boxes, maps, layer)) or x
        moves = apply(g, x, head["dec_bbox_head"][index])
        boxes = g.op("sigmoid", g.add(moves, grids.logit(g, boxes, _LEAST_SHARE)))
    logits = g.linear(x, head["dec_score_head"][last])
    g.skip(head, "denoising_class_embed", "dec_score_head", "dec_bbox_head")  # the rest serve only training
    for layer in layers[last + 1 :]:
        g.skip(layer)
    g.scope = head.path
    image = g.mul(_extents(g, maps[0]), strides[0])
    boxes = grids.corners(g, *(g.mul(half, image) for half in g.split(boxes, parts=2, axis=2)))
    return grids.decoded(g, boxes, g.op("sigmoid", logits), logits, end_to_end=True)


def _queries(g: Assembly, maps: Sequence[Value], head: Module) -> tuple[Value, Value]:
    """Their features, and their first boxes as (centre, size) in shares of the image."""
    g.scope = head.path
    anchors = g.concat([_anchors(g, x, _FIRST_SIDE * 2**level) for level, x in enumerate(maps)], axis=0)
    anchors, usable = g.slice(anchors, 1, 0, 4), g.binary("greater", g.slice(anchors, 1, 4, 1), 0)
    anchors = g.where(usable, grids.logit(g, anchors, _LEAST_SHARE), _SATURATED)
    cells = apply(g, g.where(usable, grids.rows(g, maps), 0), head["enc_output"])
    best = g.op("reduce_max", g.linear(cells, head["enc_score_head"]), axis=2)
    count = head.attrs["num_queries"]
    _, chosen = g.node("top_k", [best], k=count, axis=1)
    x = g.take(cells, chosen)
    boxes = g.add(apply(g, x, head["enc_bbox_head"]), g.op("gather", anchors, chosen, axis=0))
    if "tgt_embed" in head:  # the same for every image
        x = g.add(g.mul(x, 0), g.tensor(head["tgt_embed"], "weight", x.shape[1:]))
    return x, g.op("sigmoid", boxes)


def _anchors(g: Assembly, level: Value, side: float) -> Value:
    """For each cell: a box, and a number that is positive unless the cell is on the image's border."""
    centres, extents = grids.by_cell(g, level, [1, 0], [0, 1], [0.5, 0.5]), _extents(g, level)
    to_edge = g.binary("minimum", centres, g.sub(extents, centres))
    room = g.op("reduce_max", g.sub(extents, g.mul(to_edge, _BORDERS)), axis=1, keep=True)
    boxes = g.pad_end(g.binary("div", centres, extents), 1, 2, side)
    return g.concat([boxes, g.mul(room, -1 if side < 1 - 1 / _BORDERS else 0)])


def _extents(g: Assembly, level: Value) -> Value:
    return g.concat([grids.extent(g, level, 3), grids.extent(g, level, 2)], axis=0)


def _decoder_layer(
    g: Assembly, x: Value, places: Value, boxes: Value, maps: Sequence[Value], layer: Module
) -> Value:
    x = _added(g, x, _self_attention(g, x, places, layer["self_attn"]), layer["norm1"])
    x = _added(g, x, _deformable(g, g.add(x, places), boxes, maps, layer["cross_attn"]), layer["norm2"])
    return _added(g, x, sequence(g, x, [layer["linear1"], layer["act"], layer["linear2"]]), layer["norm3"])


def _added(g: Assembly, x: Value, branch: Value, norm: Module) -> Value:
    return apply(g, g.residual(x, branch), norm)


def _self_attention(g: Assembly, x: Value, places: Value, block: Module) -> Value:
    """PyTorch's `MultiheadAttention`. Only the queries and the keys are told their places."""
    g.scope, width, placed = block.path, x.shape[2], g.add(x, places)
    weights = np.split(g.tensor(block, "in_proj_weight", (3 * width, width)).array, 3)
    biases = np.split(g.tensor(block, "in_proj_bias", (3 * width,)).array, 3)
    queries, keys, values = (
        g.add(g.op("matmul", source, g.constant(weight.T)), g.constant(bias))
        for source, weight, bias in zip((placed, placed, x), weights, biases, strict=True)
    )
    return g.linear(attend(g, queries, keys, values, block.attrs["num_heads"]), block["out_proj"])


def _deformable(g: Assembly, x: Value, boxes: Value, maps: Sequence[Value], block: Module) -> Value:
    """Each head of each query reads a few points of each map, placed by the query's box."""
    heads, points = block.attrs["n_heads"], block.attrs["n_points"]
    offsets, shares = (g.linear(x, block[name]) for name in ("sampling_offsets", "attention_weights"))
    g.scope, width = block.path, x.shape[2]
    offsets = g.transpose(g.reshape(offsets, 0, 0, heads, -1, 2), 0, 2, 1, 3, 4)
    shares = g.op("softmax", g.transpose(g.reshape(shares, 0, 0, heads, 1, -1), 0, 2, 1, 3, 4), axis=4)
    centres, sides = g.split(g.reshape(boxes, 0, 1, -1, 1, 4), parts=2, axis=4)
    places = g.add(centres, g.mul(offsets, g.mul(sides, 0.5 / points)))
    weight = g.tensor(block["value_proj"], "weight", (width, width))
    filters = g.constant(weight.array[..., None, None], name=weight.name)
    bias = g.tensor(block["value_proj"], "bias", (width,))
    read = []
    for level, cells in enumerate(maps):
        own = g.reshape(g.slice(places, 3, level * points, points), 0, 0, -1, 2)
        found = g.op("sample", g.op("conv", cells, filters, bias), own)
        read.append(g.reshape(found, 0, 0, -1, points, width // heads))
    mixed = g.reshape(g.op("matmul", shares, g.concat(read, axis=3)), 0, 0, 0, -1)
    return g.linear(_heads_joined(g, mixed), block["output_proj"])


def _heads_joined(g: Assembly, x: Value) -> Value:
    return g.reshape(g.transpose(x, 0, 2, 1, 3), 0, 0, -1)
