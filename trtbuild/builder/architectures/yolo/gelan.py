"""YOLOv9's blocks, and the reparameterised convolutions that it shares with YOLOv10 and RT-DETR.

Parallel convolutions stay apart here, as they were trained. `passes/branches.py` merges them.
"""

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.layers import activate, conv, sequence, stages
from trtbuild.builder.graph import Value


def rep_conv(g: Assembly, x: Value, block: Module) -> Value:
    """A 3x3 convolution plus a 1x1, plus the normalised input if it has a BatchNorm. Fused, it has one."""
    if "conv" in block:
        return activate(g, g.convolve(x, block["conv"]), block["act"])
    y = g.residual(conv(g, x, block["conv1"]), conv(g, x, block["conv2"]))
    return activate(g, g.residual(y, g.normalise(x, block["bn"])) if "bn" in block else y, block["act"])


def rep_depthwise(g: Assembly, x: Value, block: Module) -> Value:
    """A 7x7 depthwise convolution plus a 3x3, unless they are fused."""
    y = conv(g, x, block["conv"])
    return activate(g, g.residual(y, conv(g, x, block["conv1"])) if "conv1" in block else y, block["act"])


def rep_c3(g: Assembly, x: Value, block: Module) -> Value:
    """Two projections: run the units on one, and add them."""
    worked = sequence(g, conv(g, x, block["cv1"]), block["m"])
    return conv(g, g.residual(worked, conv(g, x, block["cv2"])), block["cv3"])


def elan(g: Assembly, x: Value, block: Module) -> Value:
    """Split in two, run two units on one half, and join every stage."""
    halves = g.split(conv(g, x, block["cv1"]), parts=2)
    return conv(g, stages(g, halves, [block["cv2"], block["cv3"]]), block["cv4"])


def spp_elan(g: Assembly, x: Value, block: Module) -> Value:
    """Pool three times, and join every stage."""
    pools = [block["cv2"], block["cv3"], block["cv4"]]
    return conv(g, stages(g, [conv(g, x, block["cv1"])], pools), block["cv5"])


def aconv(g: Assembly, x: Value, block: Module) -> Value:
    """Blur, then halve the size."""
    return conv(g, _blurred(g, x), block["cv1"])


def adown(g: Assembly, x: Value, block: Module) -> Value:
    """Blur, then halve the size: half of the channels by a convolution, and half by pooling."""
    convolved, pooled = g.split(_blurred(g, x), parts=2)
    pooled = g.op("max_pool", pooled, kernel=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    return g.concat([conv(g, convolved, block["cv1"]), conv(g, pooled, block["cv2"])])


def _blurred(g: Assembly, x: Value) -> Value:
    return g.op("avg_pool", x, kernel=(2, 2), fixed=True)
