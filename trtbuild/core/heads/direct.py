"""The head of a model whose output its task reads as it stands. Each task that states a `layout` has one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trtbuild.core.errors import InputError
from trtbuild.core.heads.format import IMAGENET, OutputFormat, Tensor, Write
from trtbuild.core.tasks.maps import MapTask
from trtbuild.core.tasks.task import Task

_SLACK = 0.1  # a vision transformer drops the pixels beyond its last patch
_FROM_0_TO_1 = (
    "Sigmoid", "HardSigmoid", "Softmax", "Round", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Not"
)  # fmt: skip


class Direct(OutputFormat):
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "stretch", **IMAGENET}

    def __init__(self, task: Task) -> None:
        self.name = self.task = task.name
        self.output, self.layout, self._task = task.outputs[0], task.layout, task
        self.is_map = isinstance(task, MapTask)

    def chosen(self, outputs: list[str]) -> str | None:
        """A map's first output is the main one, and the others serve training."""
        usual = (name for name in self._task.usual_outputs if name in outputs)
        return next(usual, outputs[0] if self.is_map else super().chosen(outputs))

    def finish(self, write: Write, raw: Tensor, last_op: str, sigmoid: bool) -> tuple[Tensor, str]:
        if self._task.has_classes and last_op in ("ArgMax", "TopK"):
            raise InputError(
                f"This model gives labels, and the scores behind its {last_op} cannot be taken in their place. "
                "Export it with those scores as its first output."
            )
        if self._task.has_classes and last_op in _FROM_0_TO_1:
            return write("Sub", raw, 0.5), "0.5 less than each value"
        return write("Identity", raw), "a copy"

    def count_classes(
        self, shapes: Mapping[str, tuple[int, ...]], last_op: str, size: tuple[int, int]
    ) -> int | None:
        shape = shapes.get(self.output if self.output in shapes else self.chosen(list(shapes)) or "", ())
        width = self._task.width(shape)
        return width if not (width and self.is_map) or _covers(shape[-2:], size) else None


def _covers(cells: tuple[int, ...], size: tuple[int, int]) -> bool:
    """Whether a map has the input's proportions, at about a whole number of pixels for each cell, or the reverse."""
    step = round(size[0] / cells[0]) if size[0] >= cells[0] else 1 / round(cells[0] / size[0])
    fits = (abs(side / step - n) <= max(1, _SLACK * n) for n, side in zip(cells, size, strict=True))
    return min(cells) > 1 and all(fits)
