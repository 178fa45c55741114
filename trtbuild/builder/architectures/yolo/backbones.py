"""Blocks of the other backbones: GhostNet, ResNet, HGNet, and the first YOLOv5's stem."""

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.layers import apply, conv, max_pool, sequence, stages
from trtbuild.builder.graph import Value


def focus(g: Assembly, x: Value, block: Module) -> Value:
    """Move each 2x2 patch into the channels, column by column."""
    quarters = [
        g.op("crop", x, before=(0, 0, row, column), after=(0, 0, 0, 0), steps=(1, 1, 2, 2))
        for column in range(2)
        for row in range(2)
    ]
    return conv(g, g.concat(quarters), block["conv"])


def ghost_conv(g: Assembly, x: Value, block: Module) -> Value:
    """Half of the channels are a cheap depthwise convolution of the other half."""
    y = conv(g, x, block["cv1"])
    return g.concat([y, conv(g, y, block["cv2"])])


def ghost_bottleneck(g: Assembly, x: Value, block: Module) -> Value:
    return g.residual(apply(g, x, block["shortcut"]), apply(g, x, block["conv"]))


def resnet_unit(g: Assembly, x: Value, block: Module) -> Value:
    y = sequence(g, x, [block["cv1"], block["cv2"], block["cv3"]])
    return g.op("relu", g.residual(apply(g, x, block["shortcut"]), y))


def torchvision_unit(g: Assembly, x: Value, block: Module) -> Value:
    """torchvision's residual units: two convolutions or three, with the last activation after the sum."""
    y = g.convolve(x, block["conv1"], block["bn1"])
    for step in (2, 3) if "conv3" in block else (2,):
        y = g.convolve(apply(g, y, block["relu"]), block[f"conv{step}"], block[f"bn{step}"])
    shortcut = apply(g, x, block["downsample"]) if "downsample" in block else x
    return apply(g, g.residual(shortcut, y), block["relu"])


def hg_stem(g: Assembly, x: Value, block: Module) -> Value:
    """Halve the size, join a pooled copy to a convolved one, and halve it again."""
    x = _grown(g, conv(g, x, block["stem1"]))
    convolved = conv(g, _grown(g, conv(g, x, block["stem2a"])), block["stem2b"])
    joined = g.concat([max_pool(g, x, block["pool"]), convolved])
    return conv(g, conv(g, joined, block["stem3"]), block["stem4"])


def hg_block(g: Assembly, x: Value, block: Module) -> Value:
    """Join the input and every stage, then squeeze and widen."""
    y = conv(g, conv(g, stages(g, [x], block["m"]), block["sc"]), block["ec"])
    return g.residual(x, y) if block.attrs.get("add") else y


def _grown(g: Assembly, x: Value) -> Value:
    """By a row and a column of zeros, which a 2x2 window takes off again."""
    return g.op("pad", x, before=(0, 0, 0, 0), after=(0, 0, 1, 1))
