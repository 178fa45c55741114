"""The YOLO blocks, found in the weights by prefix. A signature's keywords are the block's attributes."""

from collections.abc import Callable, Sequence
from typing import Literal

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo.annotations import Layer, annotate
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.heads import HEADS, choose_branches
from trtbuild.builder.architectures.yolo.layers import apply
from trtbuild.builder.graph import Value

_ACTIVATIONS = {"silu": "SiLU", "relu": "ReLU", "sigmoid": "Sigmoid", "none": "Identity"}


class Blocks:
    def __init__(self, g: Assembly, weights: Sequence[Module]) -> None:
        """A prefix is looked up in each of `weights` in turn."""
        self._g, self._weights = g, weights
        self.used: list[Module] = []

    def conv(
        self,
        x: Value,
        *,
        prefix: str,
        stride: int = 1,
        groups: int = 1,
        activation: Literal["silu", "relu", "sigmoid", "none"] = "silu",
    ) -> Value:
        block = self._find(prefix, Layer("Conv"))
        block["conv"].attrs.update(stride=stride, groups=groups)
        block["act"].kind = _ACTIVATIONS[activation]
        return apply(self._g, x, block)

    def bottleneck(self, x: Value, *, prefix: str, shortcut: bool = True) -> Value:
        block = self._find(prefix, Layer("Bottleneck"))
        block.attrs["add"] = shortcut
        return apply(self._g, x, block)

    def c2f(self, x: Value, *, prefix: str, shortcut: bool = False) -> Value:
        return apply(self._g, x, self._find(prefix, Layer("C2f", shortcut=shortcut)))

    def c2(self, x: Value, *, prefix: str, shortcut: bool = True) -> Value:
        return apply(self._g, x, self._find(prefix, Layer("C2", shortcut=shortcut)))

    def c3(self, x: Value, *, prefix: str, shortcut: bool = True) -> Value:
        return apply(self._g, x, self._find(prefix, Layer("C3", shortcut=shortcut)))

    def c3k2(self, x: Value, *, prefix: str, shortcut: bool = True) -> Value:
        return apply(self._g, x, self._find(prefix, Layer("C3k2", shortcut=shortcut)))

    def c2psa(self, x: Value, *, prefix: str) -> Value:
        return apply(self._g, x, self._find(prefix, Layer("C2PSA", shortcut=True)))

    def sppf(
        self, x: Value, *, prefix: str, kernel: int = 5, shortcut: bool = False, linear: bool = False
    ) -> Value:
        block = self._find(prefix, Layer("SPPF", shortcut=shortcut, linear=linear))
        block["m"].attrs.update(kernel_size=kernel, padding=kernel // 2)
        return apply(self._g, x, block)

    def detect(
        self, first: Value, *others: Value, prefix: str, strides: Sequence[float] | None = None
    ) -> dict[str, Value]:
        levels, image = [first, *others], next(iter(self._g.inputs.values()))
        strides = strides or [image.profile.opt[2] / x.profile.opt[2] for x in levels]
        if len(strides) != len(levels) or min(strides) <= 0:
            raise ValueError(f"strides needs {len(levels)} positive values")
        head = self._find(prefix, Layer("Detect", tuple(range(len(levels)))))
        choose_branches(head, "one2one")  # if it has them
        return HEADS[head.kind].wire(self._g, levels, strides, head)

    def _find(self, prefix: str, layer: Layer) -> Module:
        for block in self._weights:
            for part in prefix.strip(".").split("."):
                block = block.children.get(part) or Module("")
            if block.state_dict():
                break
        else:
            hint = "" if self._weights else ", and no weights were given"
            raise ValueError(f"no weight has the prefix {prefix!r}{hint}")
        annotate(block, layer, yolo26=_is_yolo26(block))
        self.used.append(block)
        return block


def _is_yolo26(head: Module) -> bool:
    """Fusing may drop the end-to-end branches. YOLO26 then shows by its boxes: four sides, with no bins."""
    sides = head.state_dict().get(head.key("cv2.0.2.bias"))
    return "one2one_cv2" in head or (sides is not None and sides.size == 4)


BLOCKS: dict[str, Callable[..., Value | dict[str, Value]]] = {
    "Conv": Blocks.conv,
    "Bottleneck": Blocks.bottleneck,
    "C2f": Blocks.c2f,
    "C2": Blocks.c2,
    "C3": Blocks.c3,
    "C3k2": Blocks.c3k2,
    "C2PSA": Blocks.c2psa,
    "SPPF": Blocks.sppf,
    "Detect": Blocks.detect,
}
