"""The usual answers to `Op.keeps_rows`. `batched` says which operands have the batch as their first axis."""

from collections.abc import Sequence

from trtbuild.builder.graph import Node


def aligned(node: Node, batched: Sequence[bool]) -> bool:
    """Broadcasting lines up the last axes, so a batch of lower rank would land on another axis."""
    return all(x.rank == node.outputs[0].rank for x, own in zip(node.inputs, batched, strict=True) if own)


def other_axis(node: Node, batched: Sequence[bool]) -> bool:
    return node.axis != 0


def other_edges(node: Node, batched: Sequence[bool]) -> bool:
    return bool(node.attrs["before"][0] == node.attrs["after"][0] == 0)


def shared_filter(node: Node, batched: Sequence[bool]) -> bool:
    return not batched[1]
