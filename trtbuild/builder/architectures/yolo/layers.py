"""PyTorch's own layers, Ultralytics' `Conv`, and `apply`, which adds any block."""

from collections.abc import Callable, Iterable

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo.assembly import Assembly, Block, pair
from trtbuild.builder.graph import Value


def apply(g: Assembly, x: Value, block: Module) -> Value:
    """Add `block`, whatever its class."""
    if block.kind not in g.blocks:
        return g.unsupported(x, block)
    y = g.checked(block, lambda: g.blocks[block.kind](g, x, block))
    return g.guessed(x) if y is None else y


def conv(g: Assembly, x: Value, block: Module) -> Value:
    """Where a `Conv` is expected. A state dict does not say so, and an edited model may have something else."""
    return apply(g, x, block) if block.kind else _conv(g, x, block)


def _conv(g: Assembly, x: Value, block: Module) -> Value:
    """Convolution, BatchNorm unless it is already fused, activation."""
    fused = "bn" not in block and ("bias" in block["conv"].tensors or block.is_complete)
    return activate(g, g.convolve(x, block["conv"], None if fused else block["bn"]), block["act"])


def activate(g: Assembly, x: Value, layer: Module) -> Value:
    return apply(g, x, layer) if layer.kind else g.op("silu", x)


def sequence(g: Assembly, x: Value, units: Iterable[Module]) -> Value:
    for unit in units:
        x = apply(g, x, unit)
    return x


def chain(*names: str) -> Block:
    """A block that only runs these children in turn."""

    def block(g: Assembly, x: Value, parent: Module) -> Value:
        for name in names:
            x = conv(g, x, parent[name])
        return x

    return block


def stages(g: Assembly, first: list[Value], units: Iterable[Module]) -> Value:
    """Run each unit on the last stage, and join them all."""
    made = list(first)
    for unit in units:
        made.append(apply(g, made[-1], unit))
    return g.concat(made)


def max_pool(g: Assembly, x: Value, block: Module) -> Value:
    attrs = {"kernel_size": 5, "stride": 1, "padding": 2, "dilation": 1} | block.attrs
    if block.kind not in ("", "MaxPool2d"):
        return apply(g, x, block)
    kernel, strides, pads = (pair(attrs[name]) for name in ("kernel_size", "stride", "padding"))
    if (attrs.get("ceil_mode") and strides != (1, 1)) or pair(attrs["dilation"]) != (1, 1):
        return g.unsupported(x, block, "with ceil_mode or dilation")
    g.scope = block.path
    return g.op("max_pool", x, kernel=kernel, strides=strides, pads=pads * 2)


def zero_pad(g: Assembly, x: Value, block: Module) -> Value:
    left, right, top, bottom = block.attrs["padding"]
    return g.op("pad", x, before=(0, 0, top, left), after=(0, 0, bottom, right))


def upsample(g: Assembly, x: Value, block: Module) -> Value:
    mode, factors = block.attrs.get("mode", "nearest"), pair(block.attrs.get("scale_factor", 2))
    if mode == "bilinear":
        coordinates = "align_corners" if block.attrs.get("align_corners") else "half_pixel"
        return g.op("resize", x, mode="linear", coordinates=coordinates, factors=factors)
    y = g.op("upsample", x, factors=factors)
    return y if mode in ("nearest", "nearest-exact") else g.unsupported(y, block, f"in mode {mode}")


def global_average(g: Assembly, x: Value, block: Module) -> Value:
    if pair(block.attrs.get("output_size", 1)) != (1, 1):
        return g.unsupported(x, block, "to more than one cell")
    return g.op("reduce_mean", g.op("reduce_mean", x, axis=3, keep=True), axis=2, keep=True)


def prelu(g: Assembly, x: Value, block: Module) -> Value:
    slopes = g.tensor(block, "weight", [block.attrs["num_parameters"]])
    below = g.mul(g.binary("minimum", x, 0), g.reshape(slopes, -1, *[1] * (x.rank - 2)))
    return g.add(g.op("relu", x), below)


def _activation(op: str, **settings: tuple[str, Callable[..., object]]) -> Block:
    """Each of the op's attributes comes with its name in the layer, and its type."""
    return lambda g, x, layer: g.op(
        op,
        x,
        **{name: kind(layer.attrs[own]) for name, (own, kind) in settings.items() if own in layer.attrs},
    )


LAYERS: dict[str, Block] = {
    "AdaptiveAvgPool2d": global_average,
    "BatchNorm2d": Assembly.normalise,
    "Conv": _conv,
    "Conv2d": Assembly.convolve,
    "ConvTranspose2d": Assembly.deconvolve,
    "DWConv": _conv,
    "DWConvTranspose2d": Assembly.deconvolve,
    "Dropout": lambda g, x, layer: x,
    "Dropout2d": lambda g, x, layer: x,
    "ELU": _activation("elu", alpha=("alpha", float)),
    "GELU": _activation("gelu", approximate=("approximate", str)),
    "Hardsigmoid": _activation("hardsigmoid"),
    "Hardswish": _activation("hardswish"),
    "Identity": lambda g, x, layer: x,
    "LayerNorm": Assembly.layer_norm,
    "LeakyReLU": _activation("leaky_relu", slope=("negative_slope", float)),
    "Linear": Assembly.linear,
    "MaxPool2d": max_pool,
    "Mish": _activation("mish"),
    "PReLU": prelu,
    "ReLU": _activation("relu"),
    "ReLU6": _activation("relu6"),
    "Sequential": sequence,
    "SiLU": _activation("silu"),
    "Sigmoid": _activation("sigmoid"),
    "SyncBatchNorm": Assembly.normalise,
    "Tanh": _activation("tanh"),
    "Upsample": upsample,
    "UpsamplingBilinear2d": upsample,
    "UpsamplingNearest2d": upsample,
    "ZeroPad2d": zero_pad,
}
