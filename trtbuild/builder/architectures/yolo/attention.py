"""Attention on feature maps: YOLOv10's and YOLO11's, YOLO12's within areas, and CBAM's gates."""

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.layers import apply, conv, sequence, stages
from trtbuild.builder.graph import Value

_AREA_HEAD_WIDTH = 32


def c2psa(g: Assembly, x: Value, block: Module) -> Value:
    """Split in two, run attention on the second half, and join the halves."""
    passed, worked = g.split(conv(g, x, block["cv1"]), parts=2)
    return conv(g, g.concat([passed, sequence(g, worked, block["m"])]), block["cv2"])


def split_psa(g: Assembly, x: Value, block: Module) -> Value:
    """YOLOv10's `C2PSA`, which holds its one unit's children itself."""
    passed, worked = g.split(conv(g, x, block["cv1"]), parts=2)
    return conv(g, g.concat([passed, _with_shortcuts(g, worked, block["attn"], block["ffn"])]), block["cv2"])


def psa(g: Assembly, x: Value, block: Module) -> Value:
    """Attention, then a feed-forward pair, each with a shortcut if the block has them."""
    units = block["attn"], block["ffn"]
    return _with_shortcuts(g, x, *units) if block.attrs.get("add") else sequence(g, x, units)


def attention(g: Assembly, x: Value, block: Module) -> Value:
    """Every cell attends to every other. A depthwise convolution of the values tells their positions."""
    projected = conv(g, x, block["qkv"])
    g.scope = block.path
    heads = block.attrs.get("num_heads", max(x.shape[1] // 64, 1))
    packed = _by_head(g, projected, heads)
    value_width = x.shape[1] // heads
    key_width = (packed.shape[2] - value_width) // 2
    queries, keys = (g.slice(packed, 2, start, key_width) for start in (0, key_width))
    values = g.slice(packed, 2, 2 * key_width, value_width)
    mixed = _mixed(g, queries, keys, values, block.attrs.get("scale", key_width**-0.5))
    return _projected(g, mixed, values, x, block)


def a2c2f(g: Assembly, x: Value, block: Module) -> Value:
    """Join every stage. The larger models add the result to the input, scaled for each channel."""
    y = conv(g, stages(g, [conv(g, x, block["cv1"])], block["m"]), block["cv2"])
    if "gamma" not in block.tensors:
        return y
    return g.residual(x, g.mul(y, g.reshape(g.tensor(block, "gamma", y.shape[1:2]), -1, 1, 1)))


def area_block(g: Assembly, x: Value, block: Module) -> Value:
    return _with_shortcuts(g, x, block["attn"], block["mlp"])


def area_attention(g: Assembly, x: Value, block: Module) -> Value:
    """The cells are cut, row after row, into equal areas. Each attends to those of its own area."""
    heads = block.attrs.get("num_heads", max(x.shape[1] // _AREA_HEAD_WIDTH, 1))
    if "qk" in block:  # YOLO12's authors keep the values apart, and put all queries before all keys
        maps = [*g.split(conv(g, x, block["qk"]), parts=2), conv(g, x, block["v"])]
        parts = [_by_head(g, part, heads) for part in maps]
    else:
        parts = g.split(_by_head(g, conv(g, x, block["qkv"]), heads), parts=3, axis=2)
    g.scope = block.path
    areas = max(block.attrs["area"], 1)
    queries, keys, values = (g.transpose(g.reshape(y, 0, 0, 0, areas, -1), 0, 1, 3, 2, 4) for y in parts)
    mixed = _mixed(g, queries, keys, values, parts[0].shape[2] ** -0.5)
    return _projected(g, g.transpose(mixed, 0, 1, 3, 2, 4), parts[2], x, block)


def channel_gate(g: Assembly, x: Value, block: Module) -> Value:
    """Weigh each channel by the averages of them all."""
    return g.mul(x, sequence(g, x, [block["pool"], block["fc"], block["act"]]))


def spatial_gate(g: Assembly, x: Value, block: Module) -> Value:
    """Weigh each cell by the mean and the maximum of the channels around it."""
    summary = g.concat([g.op(name, x, axis=1, keep=True) for name in ("reduce_mean", "reduce_max")])
    return g.mul(x, sequence(g, summary, [block["cv1"], block["act"]]))


def swapped(g: Assembly, x: Value) -> Value:
    """The last two axes."""
    return g.transpose(x, *range(x.rank - 2), x.rank - 1, x.rank - 2)


def _with_shortcuts(g: Assembly, x: Value, *units: Module) -> Value:
    for unit in units:
        x = g.residual(x, apply(g, x, unit))
    return x


def _by_head(g: Assembly, x: Value, heads: int) -> Value:
    return g.reshape(x, 0, heads, x.shape[1] // heads, -1)


def _mixed(g: Assembly, queries: Value, keys: Value, values: Value, scale: float) -> Value:
    """Each is [..., channels, cells]."""
    affinities = g.op("matmul", g.mul(swapped(g, queries), scale), keys)
    return g.op("matmul", values, swapped(g, g.op("softmax", affinities, axis=affinities.rank - 1)))


def _projected(g: Assembly, mixed: Value, values: Value, like: Value, block: Module) -> Value:
    mixed, values = (g.op("reshape_like", y, like) for y in (mixed, values))
    return conv(g, g.residual(mixed, conv(g, values, block["pe"])), block["proj"])
