"""YOLO-World and YOLOE, whose classes are the embeddings of text prompts that the checkpoint holds."""

from collections.abc import Sequence

import numpy as np

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo import grids
from trtbuild.builder.architectures.yolo.assembly import Assembly, pair
from trtbuild.builder.architectures.yolo.attention import swapped
from trtbuild.builder.architectures.yolo.detr import attend
from trtbuild.builder.architectures.yolo.layers import apply, conv, stages
from trtbuild.builder.graph import Value
from trtbuild.builder.ops.transformers import SMALLEST_NORM
from trtbuild.core.errors import InputError

PROMPT_NAMES = ("txt_feats", "pe")
"""Where YOLO-World and YOLOE keep them, as [1, classes, channels]."""


def hold_prompts(g: Assembly, root: Module) -> None:
    for name in PROMPT_NAMES:
        if (held := root.tensors.get(name)) is not None:
            g.prompts = g.guide = g.tensor(root, name, (1, *held.shape[-2:]))


def c2f_attention(g: Assembly, x: Value, block: Module) -> Value:
    """`C2f`, with one more stage that the prompts weigh."""
    halves = g.split(conv(g, x, block["cv1"]), parts=2)
    return conv(g, stages(g, halves, [*block["m"], block["attn"]]), block["cv2"])


def prompt_gate(g: Assembly, x: Value, block: Module) -> Value:
    """Weigh each head's channels, cell by cell, by the prompt that the cell is most like."""
    heads, embedded = block.attrs["nh"], conv(g, x, block["ec"]) if "ec" in block else x
    y, guide = conv(g, x, block["proj_conv"]), g.linear(_held(g.guide), block["gl"])
    g.scope, width = block.path, embedded.shape[1] // heads
    guide = g.transpose(g.reshape(g.mul(guide, width**-0.5), 0, 0, heads, width), 0, 2, 1, 3)
    likeness = g.op("matmul", guide, g.reshape(embedded, 0, heads, width, -1))
    best = g.op("reduce_max", likeness, axis=2, keep=True)
    gate = g.op("sigmoid", g.add(best, g.reshape(g.tensor(block, "bias", (heads,)), -1, 1, 1)))
    if "scale" in block.tensors:
        gate = g.mul(gate, g.tensor(block, "scale", (1, heads, 1, 1)))
    return g.op("reshape_like", g.mul(g.reshape(y, 0, heads, y.shape[1] // heads, -1), gate), y)


def pooling_attention(g: Assembly, levels: Sequence[Value], block: Module) -> Value:
    """The prompts attend to a few patches of each map. Later gates use the result, and the maps pass on."""
    patches = [
        _patch_maxima(g, apply(g, x, block["projections"][level]), block["im_pools"][level])
        for level, x in enumerate(levels)
    ]
    cells, guide = grids.rows(g, patches), _held(g.guide)
    # Every image starts from the same prompts, and gets its own from here on.
    guide = g.add(guide, g.mul(g.slice(g.slice(cells, 1, 0, 1), 2, 0, 1), 0))
    keys, values = apply(g, cells, block["key"]), apply(g, cells, block["value"])
    queries = apply(g, guide, block["query"])
    change = g.linear(attend(g, queries, keys, values, block.attrs["nh"]), block["proj"])
    if "scale" in block.tensors:
        change = g.mul(change, g.tensor(block, "scale", (1,)))
    g.guide = g.add(guide, change)
    return levels[0]


def likeness(g: Assembly, x: Value, block: Module) -> Value:
    """Class logits: how like each prompt each cell is. Fusing leaves the block empty, and `x` the logits."""
    if not block.state_dict():
        return x
    x = g.normalise(x, block["norm"]) if "norm" in block else g.op("l2_normalize", x, axis=1)
    g.scope, prompts = block.path, _held(g.prompts).array[0]
    prompts = prompts / np.linalg.norm(prompts, axis=1, keepdims=True).clip(SMALLEST_NORM)
    gain, bias = np.exp(g.tensor(block, "logit_scale", ()).array), g.tensor(block, "bias", (1,)).array
    return g.op("conv", x, g.constant(prompts[..., None, None] * gain), g.constant(bias.repeat(len(prompts))))


def vocabulary(g: Assembly, x: Value, block: Module) -> Value:
    """A prompt-free model's class logits, for every cell, as Ultralytics exports them."""
    g.skip(block, "pf")
    if block["vocab"].kind != "Linear":
        return apply(g, x, block["vocab"])
    return g.transpose(g.linear(g.transpose(x, 0, 2, 3, 1), block["vocab"]), 0, 3, 1, 2)


def _held(prompts: Value | None) -> Value:
    if prompts is None:
        raise InputError(
            "This YOLO-World or YOLOE checkpoint holds no prompts. In Ultralytics, call "
            "`model.set_classes([...])` and `model.save(...)`, and build that file."
        )
    return prompts


def _patch_maxima(g: Assembly, x: Value, pool: Module) -> Value:
    """`AdaptiveMaxPool2d`: a cell belongs to every patch that covers any of it."""
    for count in pair(pool.attrs["output_size"])[::-1]:
        starts = g.mul(g.constant(np.arange(count)[:, None], "float32"), side := grids.extent(g, x, 3))
        cells = g.mul(g.op("positions", x, axis=3), count)
        after = g.op("greater", g.add(cells, count), starts)
        before = g.op("greater", g.add(starts, side), cells)
        inside = g.where(g.op("logical_and", after, before), g.op("unsqueeze", x, axis=3), -np.inf)
        x = swapped(g, g.op("reduce_max", inside, axis=4))
    return x
