"""The blocks. Each takes every size from its weights; to add one, write a function and list it in `BLOCKS`."""

from collections.abc import Callable

from trtbuild.architectures.module import Module
from trtbuild.architectures.yolo.assembly import Assembly, pair
from trtbuild.graph import Value

_ACTIVATIONS = {"": "silu", "SiLU": "silu", "ReLU": "relu", "Sigmoid": "sigmoid"}


def conv(g: Assembly, x: Value, block: Module) -> Value:
    """Convolution, BatchNorm unless it is already fused, activation."""
    if block.kind not in ("", "Conv", "DWConv"):
        return apply(g, x, block)
    fused = "bn" not in block and ("bias" in block["conv"].tensors or block.is_complete)
    y = g.convolve(x, block["conv"], None if fused else block["bn"])
    activation = block["act"]
    if activation.kind == "Identity":
        return y
    if activation.kind not in _ACTIVATIONS:
        return g.unsupported(y, activation)
    return g.op(_ACTIVATIONS[activation.kind], y)


def bottleneck(g: Assembly, x: Value, block: Module) -> Value:
    """Two convolutions, with a shortcut around them if the block has one."""
    y = conv(g, conv(g, x, block["cv1"]), block["cv2"])
    return g.residual(x, y) if block.attrs.get("add") else y


def c2f(g: Assembly, x: Value, block: Module) -> Value:
    """Split in two, run the bottlenecks on one half, and join every stage."""
    stages = g.split(conv(g, x, block["cv1"]), parts=2)
    for unit in block["m"]:
        stages.append(apply(g, stages[-1], unit))
    return conv(g, g.concat(stages), block["cv2"])


def c2(g: Assembly, x: Value, block: Module) -> Value:
    """Split in two, run the bottlenecks on the first half, and join the halves."""
    worked, passed = g.split(conv(g, x, block["cv1"]), parts=2)
    return conv(g, g.concat([sequence(g, worked, block["m"]), passed]), block["cv2"])


def c3(g: Assembly, x: Value, block: Module) -> Value:
    """Two projections: run the bottlenecks on one, and join them."""
    worked = sequence(g, conv(g, x, block["cv1"]), block["m"])
    return conv(g, g.concat([worked, conv(g, x, block["cv2"])]), block["cv3"])


def c2psa(g: Assembly, x: Value, block: Module) -> Value:
    """Split in two, run attention on the second half, and join the halves."""
    passed, worked = g.split(conv(g, x, block["cv1"]), parts=2)
    return conv(g, g.concat([passed, sequence(g, worked, block["m"])]), block["cv2"])


def psa(g: Assembly, x: Value, block: Module) -> Value:
    """Attention, then a feed-forward pair, each with a shortcut if the block has them."""
    for stage in ("attn", "ffn"):
        y = apply(g, x, block[stage])
        x = g.residual(x, y) if block.attrs.get("add") else y
    return x


def attention(g: Assembly, x: Value, block: Module) -> Value:
    """Every cell attends to every other. A depthwise convolution of the values tells their positions."""
    projected = conv(g, x, block["qkv"])
    g.scope = block.path
    heads = block.attrs.get("num_heads", max(x.shape[1] // 64, 1))
    packed = g.reshape(projected, 0, heads, projected.shape[1] // heads, -1)
    value_width = x.shape[1] // heads
    key_width = (packed.shape[2] - value_width) // 2
    queries, keys = (g.slice(packed, 2, start, key_width) for start in (0, key_width))
    values = g.slice(packed, 2, 2 * key_width, value_width)
    queries = g.mul(g.transpose(queries, 0, 1, 3, 2), block.attrs.get("scale", key_width**-0.5))
    shares = g.op("softmax", g.op("matmul", queries, keys), axis=3)
    mixed = g.op("reshape_like", g.op("matmul", values, g.transpose(shares, 0, 1, 3, 2)), x)
    return conv(g, g.residual(mixed, conv(g, g.op("reshape_like", values, x), block["pe"])), block["proj"])


def sppf(g: Assembly, x: Value, block: Module) -> Value:
    """Pool the pooled, and join every stage."""
    stages = [conv(g, x, block["cv1"])]
    for _ in range(min(block.attrs.get("n", 3), 16)):
        stages.append(max_pool(g, stages[-1], block["m"]))
    y = conv(g, g.concat(stages), block["cv2"])
    return g.residual(x, y) if block.attrs.get("add") else y


def max_pool(g: Assembly, x: Value, block: Module) -> Value:
    attrs = {"kernel_size": 5, "stride": 1, "padding": 2, "dilation": 1} | block.attrs
    if block.kind not in ("", "MaxPool2d") or attrs.get("ceil_mode") or pair(attrs["dilation"]) != (1, 1):
        return g.unsupported(x, block)
    g.scope = block.path
    kernel, strides, pads = (pair(attrs[name]) for name in ("kernel_size", "stride", "padding"))
    return g.op("max_pool", x, kernel=kernel, strides=strides, pads=pads * 2)


def upsample(g: Assembly, x: Value, block: Module) -> Value:
    if (mode := block.attrs.get("mode", "nearest")) != "nearest":
        g.problems.append(f"{block.path} is an Upsample in mode {mode}, and only nearest is supported")
    return g.op("upsample", x, factors=pair(block.attrs.get("scale_factor", 2)))


def sequence(g: Assembly, x: Value, block: Module) -> Value:
    for unit in block:
        x = apply(g, x, unit)
    return x


BLOCKS: dict[str, Callable[[Assembly, Value, Module], Value]] = {
    "Attention": attention,
    "Bottleneck": bottleneck,
    "C2": c2,
    "C2PSA": c2psa,
    "C2f": c2f,
    "C3": c3,
    "C3k": c3,
    "C3k2": c2f,
    "Conv": conv,
    "Conv2d": Assembly.convolve,
    "DWConv": conv,
    "Identity": lambda g, x, block: x,
    "MaxPool2d": max_pool,
    "PSABlock": psa,
    "SPPF": sppf,
    "Sequential": sequence,
    "Upsample": upsample,
}


def apply(g: Assembly, x: Value, block: Module) -> Value:
    """Add `block`, whatever its class."""
    g.scope = block.path
    return BLOCKS.get(block.kind, Assembly.unsupported)(g, x, block)
