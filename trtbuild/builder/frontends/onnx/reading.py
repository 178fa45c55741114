"""Read a model's outputs as a head format, or refuse it and name the formats that would fit."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.onnx.edits import last_op
from trtbuild.builder.frontends.onnx.nodes import attribute, constants, downstream, maker, names
from trtbuild.builder.frontends.onnx.source import OnnxSource
from trtbuild.builder.graph import Shape
from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.heads import HEAD_FORMATS
from trtbuild.core.heads.format import IMAGENET, Adapter, DetectorFormat, HeadFormat, OutputFormat, RawOutputs

_NO_COLOURS = (
    "mean and std: this file does not tell how its pixels are normalised. RT-DETR and D-FINE take mean=0 and std=1. "
    "RF-DETR, LW-DETR, and Deformable, Conditional and DAB-DETR take mean={} and std={}."
).format(*(",".join(map(str, each)) for each in IMAGENET.values()))


@dataclass(frozen=True)
class Reading:
    source: OnnxSource
    description: Description
    preprocess: Preprocess
    """For the smallest input."""

    def classes(self, head: OutputFormat) -> int:
        if (
            count := head.count_classes(
                self._shapes, last_op(self.source.model.graph.outputs[0]), self.preprocess.size
            )
        ) is None:
            raise self._misfit()
        return count

    def detector(self, head: DetectorFormat) -> tuple[Adapter, Head]:
        extra, prototypes, extra_shape = self._extra(head)
        if not (adapter := head.recognise(self._outputs(head))) or (extra and extra_shape is None):
            raise self._misfit()
        end_to_end = head.end_to_end or (adapter.ranked and not adapter.overlapping)
        decoded = Head(extra=extra, extra_shape=extra_shape or (), end_to_end=end_to_end)
        return adapter.model_copy(update={"prototypes": prototypes}), decoded

    def colours(self, head: DetectorFormat, options: BuildOptions) -> Mapping[str, Any]:
        known = head.colours(self._outputs(head))
        if known is None and not (options.mean and options.std):
            self.check_values()  # the head itself may be wrong
            raise InputError(_NO_COLOURS)
        return known or {}

    def check_values(self) -> None:
        """Runs the model."""
        head = self.description.format
        if isinstance(head, DetectorFormat):
            for fault in head.faults(self._outputs(head), self.detector(head)[0]):
                raise InputError(f"head={head.name} does not fit: this model has {fault}. {self._advice()}")

    def _misfit(self) -> InputError:
        description, shapes = self.description, list(self._shapes.items())[:8]
        found = ", ".join(f"{name[:80]} {list(shape)}" for name, shape in shapes)
        count = f", for {len(description.names)} class names" if description.names else ""
        advice = "" if description.preparation else f" {self._advice()}"
        return InputError(
            f"head={description.kind} gives {description.format.layout}. This model gives {found}{count}.{advice}"
        )

    def _advice(self) -> str:
        fitting = " or ".join(f"head={name}" for name, head in HEAD_FORMATS.items() if self._fits(head))
        return f"Use {fitting}." if fitting else "No head fits. Without head, the engine gives raw tensors."

    def _fits(self, head: HeadFormat) -> bool:
        if not isinstance(head, DetectorFormat):
            added = getattr(self.description.format, "output", None)
            own = {name: shape for name, shape in self._shapes.items() if name != added} or self._shapes
            return isinstance(head, OutputFormat) and bool(
                head.count_classes(own, "Softmax", self.preprocess.size)
            )
        with suppress(InputError):
            outputs = self._outputs(head)
            if self._extra(head)[2] is not None and (adapter := head.recognise(outputs)):
                return not any(head.faults(outputs, adapter))
        return False

    def _extra(self, head: DetectorFormat) -> tuple[str | None, str | None, Shape | None]:
        """What a box has after its scores, the prototypes' name, and its shape, or `None` if they are missing."""
        extra = self.description.extra or head.extra
        if extra != "mask_coefficients":
            return extra, None, self.description.points if extra == "keypoints" else ()
        maps = [name for name, shape in self._shapes.items() if len(shape) == 4]
        return (extra, maps[0], self._shapes[maps[0]][1:2]) if len(maps) == 1 else (extra, None, None)

    def _outputs(self, head: DetectorFormat) -> RawOutputs:
        graph, (extra, _, extra_shape) = self.source.model.graph, self._extra(head)
        last = {str(y.name): maker(y) for y in graph.outputs}
        steps = [step for node in graph if node.op_type == "Conv" for step in attribute(node, "strides", ())]
        return RawOutputs(
            shapes=self._shapes,
            size=self.preprocess.size,
            ops={node.op_type for node in graph},
            widest_step=max(steps, default=1),
            labels=self._labels,
            run=lambda: self._values,
            parts={name: len(x.inputs) if x and x.op_type == "Concat" else 1 for name, x in last.items()},
            classes=len(self.description.names or ()),
            extra=extra,
            extra_columns=math.prod(extra_shape or ()) if extra else 0,
            corners=self.description.corners,
            has_metadata=bool(self.description.preparation),
        )

    @cached_property
    def _shapes(self) -> Mapping[str, Shape]:
        return self.source.smallest_outputs()

    @cached_property
    def _values(self) -> Mapping[str, Any]:
        from trtbuild.builder.samples import synthetic_images  # imports OpenCV
        from trtbuild.core.images.preprocessing import preprocessed

        images = preprocessed(synthetic_images()[1:], self.preprocess)[0]
        return self.source.reference.infer({self.source.inputs[0].name: images})

    @cached_property
    def _labels(self) -> int:
        """A label is an ArgMax over the classes, or the place of a ranked score, modulo their number."""
        graph, shapes = self.source.model.graph, self.source.inferred[0].shapes
        choices = [node for node in graph if node.op_type in ("ArgMax", "TopK")]
        if not choices:
            return 0
        if (last := choices[-1]).op_type == "ArgMax":
            shape = shapes.get(names(last.inputs)[0])
            return shape[attribute(last, "axis", 0)] if shape else 0
        fixed = constants(graph)
        places = downstream(graph, names(last.outputs[1:]), lambda node: node.op_type == "Cast")
        for node in graph:
            if node.op_type in ("Div", "Mod") and (operands := names(node.inputs))[0] in places:
                divisor = fixed.get(operands[1])
                return max(int(divisor.numpy().item()), 0) if divisor is not None and divisor.size == 1 else 0
        return 0
