"""How well a quantised model agrees with the FP32 one. It needs no labels."""

from collections.abc import Callable, Iterable
from typing import Any

from trtbuild.builder.quantize.model import Quantizable, Scales
from trtbuild.core.tasks.task import Task
from trtbuild.runtime.selfcheck.compare import Outputs

# Fixed, so that agreement means the same whatever `conf` the engine is built with. As in any mAP, the
# model that is scored keeps weaker detections, and a box that slips just under 0.25 is not a lost one.
TRUE_CONF, _FOUND_CONF = 0.25, 0.05


class Judge:
    """Scores a model's 8-bit forms against its FP32 answers on the held-out samples."""

    def __init__(self, model: Quantizable, task: Task, held_out: Callable[[], Iterable[Outputs]]) -> None:
        self._model, self._held_out, self._task = model, held_out, task
        self._truth = self._answers(None, TRUE_CONF)
        self.results = sum(len(labels) for *_, labels in self._truth)
        """How many detections, classifications or values agreement rests on."""

    def agreement(self, scales: Scales) -> float:
        return self._task.agreement(self._truth, self._answers(scales, _FOUND_CONF))

    def _answers(self, scales: Scales | None, conf: float) -> list[Any]:
        run = self._model.simulated(scales, conf)
        return [self._task.answer(run(inputs)) for inputs in self._held_out()]
