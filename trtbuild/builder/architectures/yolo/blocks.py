"""The blocks. Each takes every size from its weights; to add one, write a function and list it in `BLOCKS`."""

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo import attention, backbones, detr, gelan, prompts
from trtbuild.builder.architectures.yolo.assembly import Assembly, Block
from trtbuild.builder.architectures.yolo.layers import (
    LAYERS,
    activate,
    apply,
    chain,
    conv,
    max_pool,
    sequence,
    stages,
)
from trtbuild.builder.graph import Value


def bottleneck(g: Assembly, x: Value, block: Module) -> Value:
    """Two convolutions, with a shortcut around them if the block has one."""
    if "bn3" in block:  # torchvision's has the same name
        return backbones.torchvision_unit(g, x, block)
    y = conv(g, conv(g, x, block["cv1"]), block["cv2"])
    return g.residual(x, y) if block.attrs.get("add") else y


def c1(g: Assembly, x: Value, block: Module) -> Value:
    """A projection, then convolutions with a shortcut around them."""
    y = conv(g, x, block["cv1"])
    return g.residual(y, sequence(g, y, block["m"]))


def c2f(g: Assembly, x: Value, block: Module) -> Value:
    """Split in two, run the bottlenecks on one half, and join every stage."""
    return conv(g, stages(g, g.split(conv(g, x, block["cv1"]), parts=2), block["m"]), block["cv2"])


def c2f_v2(g: Assembly, x: Value, block: Module) -> Value:
    """Torch-Pruning's `C2f`, with a convolution for each half so that their widths can differ."""
    return conv(g, stages(g, [conv(g, x, block["cv0"]), conv(g, x, block["cv1"])], block["m"]), block["cv2"])


def c2(g: Assembly, x: Value, block: Module) -> Value:
    """Split in two, run the bottlenecks on the first half, and join the halves."""
    worked, passed = g.split(conv(g, x, block["cv1"]), parts=2)
    return conv(g, g.concat([sequence(g, worked, block["m"]), passed]), block["cv2"])


def c3(g: Assembly, x: Value, block: Module) -> Value:
    """Two projections: run the bottlenecks on one, and join them."""
    worked = sequence(g, conv(g, x, block["cv1"]), block["m"])
    return conv(g, g.concat([worked, conv(g, x, block["cv2"])]), block["cv3"])


def bottleneck_csp(g: Assembly, x: Value, block: Module) -> Value:
    """The first YOLOv5's `C3`: the two paths share one BatchNorm."""
    worked = g.convolve(sequence(g, conv(g, x, block["cv1"]), block["m"]), block["cv3"])
    joined = g.normalise(g.concat([worked, g.convolve(x, block["cv2"])]), block["bn"])
    return conv(g, activate(g, joined, block["act"]), block["cv4"])


def cib(g: Assembly, x: Value, block: Module) -> Value:
    """YOLOv10's bottleneck: depthwise and pointwise convolutions in turn."""
    y = apply(g, x, block["cv1"])
    return g.residual(x, y) if block.attrs.get("add") else y


def spp(g: Assembly, x: Value, block: Module) -> Value:
    """Pool with several windows, and join the results."""
    x = conv(g, x, block["cv1"])
    return conv(g, g.concat([x, *(apply(g, x, pool) for pool in block["m"])]), block["cv2"])


def sppf(g: Assembly, x: Value, block: Module) -> Value:
    """Pool the pooled, and join every stage."""
    pooled, pool = [conv(g, x, block["cv1"])], block["m"] if "m" in block else Module(block.key("m"))
    for _ in range(min(block.attrs.get("n", 3), 16)):
        pooled.append(max_pool(g, pooled[-1], pool))
    y = conv(g, g.concat(pooled), block["cv2"])
    return g.residual(x, y) if block.attrs.get("add") else y


def conv_transpose(g: Assembly, x: Value, block: Module) -> Value:
    """Deconvolution, BatchNorm if it has one, activation."""
    y = g.deconvolve(x, block["conv_transpose"])
    return activate(g, apply(g, y, block["bn"]) if "bn" in block else y, block["act"])


BLOCKS: dict[str, Block] = LAYERS | {
    "A2C2f": attention.a2c2f,
    "AAttn": attention.area_attention,
    "ABlock": attention.area_block,
    "AConv": gelan.aconv,
    "ADown": gelan.adown,
    "AIFI": detr.aifi,
    "Attention": attention.attention,
    "BasicBlock": backbones.torchvision_unit,
    "Bottleneck": bottleneck,
    "BottleneckCSP": bottleneck_csp,
    "C1": c1,
    "C2": c2,
    "C2PSA": attention.c2psa,
    "C2f": c2f,
    "C2fAttn": prompts.c2f_attention,
    "C2fCIB": c2f,
    "C2fPSA": c2f,
    "C2f_v2": c2f_v2,
    "C3": c3,
    "C3Ghost": c3,
    "C3k": c3,
    "C3k2": c2f,
    "C3x": c3,
    "CBAM": chain("channel_attention", "spatial_attention"),
    "CIB": cib,
    "ChannelAttention": attention.channel_gate,
    "ConvTranspose": conv_transpose,
    "ELAN1": gelan.elan,
    "Focus": backbones.focus,
    "GhostBottleneck": backbones.ghost_bottleneck,
    "GhostConv": backbones.ghost_conv,
    "HGBlock": backbones.hg_block,
    "HGStem": backbones.hg_stem,
    "LightConv": chain("conv1", "conv2"),
    "MLP": detr.mlp,
    "MaxSigmoidAttnBlock": prompts.prompt_gate,
    "PSA": attention.split_psa,
    "PSABlock": attention.psa,
    "RepBottleneck": bottleneck,
    "RepC3": gelan.rep_c3,
    "RepCSP": c3,
    "RepConv": gelan.rep_conv,
    "RepNCSPELAN4": gelan.elan,
    "RepVGGDW": gelan.rep_depthwise,
    "ResNetBlock": backbones.resnet_unit,
    "ResNetLayer": chain("layer"),
    "SCDown": chain("cv1", "cv2"),
    "SPP": spp,
    "SPPELAN": gelan.spp_elan,
    "SPPF": sppf,
    "SpatialAttention": attention.spatial_gate,
}
