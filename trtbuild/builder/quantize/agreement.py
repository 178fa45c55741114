"""How well a quantised model agrees with the FP32 one. It needs no labels."""

from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

from numpy.typing import NDArray

from trtbuild.builder.graph import Graph
from trtbuild.builder.passes.pipeline import as_truth
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.core.average_precision import box_map
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.tasks.task import Task

# Fixed, so that agreement means the same whatever `conf` the engine is built with. As in any mAP, the
# model that is scored keeps weaker detections, and a box that slips just under 0.25 is not a lost one.
TRUE_CONF, _FOUND_CONF = 0.25, 0.05
_NMS = {"nms": "native", "max_det": 300, "max_candidates": 3840}


class Judge:
    """Scores a quantised graph against the answers that `source` gives on the held-out images."""

    def __init__(
        self, source: Graph, task: Task, options: BuildOptions, held_out: Callable[[], Iterable[NDArray[Any]]]
    ) -> None:
        self._held_out, self._task = held_out, task
        self._nms = _NMS | options.model_dump(include={"iou", "agnostic"})
        self.metric = "mAP50-95" if self._task.has_boxes else "top-1"
        # From the source itself, so that a fault in any pass shows as disagreement too.
        self._truth = self._answers(source, TRUE_CONF, fuse=False)
        self.results = sum(len(labels) for *_, labels in self._truth)
        """How many detections or classifications agreement rests on."""

    def agreement(self, graph: Graph) -> float:
        """`graph` has no NMS."""
        found = self._answers(graph, _FOUND_CONF, fuse=True)
        if self._task.has_boxes:
            return box_map([(boxes, labels) for boxes, _, labels in self._truth], found).map50_95
        return fmean(ours == theirs for ours, theirs in zip(found, self._truth, strict=True))

    def _answers(self, graph: Graph, conf: float, *, fuse: bool) -> list[Any]:
        executor = ReferenceExecutor(
            as_truth(graph, BuildOptions.parse(self._nms | {"conf": conf})), fuse=fuse
        )
        return [self._task.answer(executor.infer({"images": images})) for images in self._held_out()]
