"""What a reshape to stated sizes should state once its input has been resized."""

import math

from trtbuild.builder.graph import GraphError, Node, Shape, Value


class Reshapes:
    def __init__(self) -> None:
        self._merged: dict[Shape, Shape] = {}
        """Old and new sizes of axes that a reshape joined, for a later one that parts them."""

    def follow(self, node: Node, x: Value) -> list[int]:
        """Scale each stated size by the input axes that it holds whole. `x` is the new input."""
        shape = list(node.attrs["shape"])
        before, after = node.inputs[0].profile.opt, node.outputs[0].profile.opt
        free = shape.index(-1) if -1 in shape else None
        if not math.prod(before) or (free and after[free] == 1):  # the free axis waits for the growth
            return shape
        for axis, size in enumerate(node.attrs["shape"]):
            held = _held(after, axis, before)
            old, new = tuple(before[own] for own in held), tuple(x.shape[own] for own in held)
            if len(held) > 1 and -1 not in new:
                self._merged[old] = new
            if size <= 0:
                continue
            factor = size // math.prod(old)
            sizes = [factor * math.prod(corner[own] for own in held) for corner in x.profile]
            if len(set(sizes)) == 1:
                shape[axis] = sizes[0]
            elif axis < x.rank and sizes == [corner[axis] for corner in x.profile]:
                shape[axis] = 0
            else:
                shape[axis] = -1
                if free is not None:
                    shape[free] = 0 if free == 0 and after[0] == before[0] else after[free]
        for own in range(x.rank):
            parts = _held(before, own, after)
            if x.shape[own] != before[own] and len(parts) > 1 and all(shape[axis] > 0 for axis in parts):
                sizes = self._parted(node, tuple(after[axis] for axis in parts))
                for axis, size in zip(parts, sizes, strict=True):
                    shape[axis] = size
        return shape

    def _parted(self, node: Node, old: Shape) -> list[int]:
        if old not in self._merged:
            raise GraphError(
                f"{node.scope} (reshape): it parts an axis into {list(old)}, and no part is known to follow"
            )
        return list(self._merged[old])


def _held(shape: Shape, axis: int, other: Shape) -> list[int]:
    """The axes of `other` that lie wholly within one axis of `shape`, when both lay out the same elements."""
    start, end = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    return [
        own
        for own, size in enumerate(other)
        if size > 1 and math.prod(other[:own]) % start == 0 == end % math.prod(other[: own + 1])
    ]
