"""An input's dtype and shape: what the graph declares, with the options filling what it leaves open."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtbuild.builder.frontends.tensorflow.graphdef import NodeDef, Port
from trtbuild.builder.graph.core import check_size
from trtbuild.builder.graph.types import GraphError
from trtbuild.core.bundle.notation import Side
from trtbuild.core.errors import InputError


class Input(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    batched: bool


def describe_input(
    port: Port,
    nodes: Mapping[str, NodeDef],
    readers: Sequence[NodeDef],
    given: Sequence[Side] | None,
    size: tuple[int, int] | None,
) -> Input:
    node = nodes[port.node]
    try:
        dtype = node.dtype(next(filter(node.has, ("dtype", "DstT", "out_type", "output_type")), "T"))
        layout, channels = _convolved_as(port, nodes, readers)
        declared = node.declared_shape(port.slot)
        # Before TensorFlow 1.2, a shape with anything unknown was saved as a scalar's.
        if declared is None or (not declared and (given or layout)):
            declared = [-1] * (len(given) if given else 4) if given or layout or size else None
        if declared is None:
            raise InputError(f"The input {port} has no shape. Give one, as in shapes={port}:1x224x224x3.")
        shape = _filled(port, declared, given)
        if len(shape) == 4:
            layout = layout or ("NCHW" if shape[3] == -1 != shape[1] else "NHWC")
            usual = dict(zip("HW", size or (-1, -1), strict=True)) | {"N": -1, "C": channels}
            shape = [usual[letter] if n == -1 else n for letter, n in zip(layout, shape, strict=True)]
        if shape[:1] == [-1]:
            shape[0] = 1
        if -1 in shape:
            only_sides = len(shape) == 4 and shape[layout.index("C")] != -1
            example = "x".join("224" if n == -1 else str(n) for n in shape)
            raise InputError(
                f"The input {port} has unknown sizes: {'x'.join(map(str, shape)).replace('-1', '?')}. "
                f"Give them, as in {'size=224 or ' * only_sides}shapes={port}:{example}."
            )
        if 0 in shape:
            raise GraphError(f"its shape {shape} is empty")
        check_size(tuple(shape))
    except GraphError as error:
        raise InputError(f"The input {port}: {error}.") from None
    return Input(dtype, tuple(shape), declared[:1] == [-1])


def _filled(port: Port, declared: list[int], given: Sequence[Side] | None) -> list[int]:
    if given is None:
        return list(declared)
    if len(given) != len(declared):
        raise InputError(f"shapes gives {port} {len(given)} axes, and it has {len(declared)}: {declared}.")
    tuned = [side if isinstance(side, int) else side[1] for side in given]
    return [wanted if own == -1 else own for own, wanted in zip(declared, tuned, strict=True)]


def _convolved_as(port: Port, nodes: Mapping[str, NodeDef], readers: Sequence[NodeDef]) -> tuple[str, int]:
    """The layout and the channels that a convolution of this input expects, or "" and -1."""
    for reader in readers:
        if reader.op in ("Conv2D", "DepthwiseConv2dNative") and reader.inputs[:-1] == [port]:
            filter = nodes[reader.inputs[1].node]
            if filter.op == "Identity" and filter.inputs:
                filter = nodes.get(filter.inputs[0].node, filter)
            shape = filter.tensor_shape if filter.op == "Const" else ()
            return reader.data_format, shape[2] if len(shape) == 4 and shape[2] > 0 else -1
    return "", -1
