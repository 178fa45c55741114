"""A vector for the whole image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .fields import Field
from .task import Outputs, Task

if TYPE_CHECKING:
    from ..images.placement import Placement
    from .results import Result


class Embedding(Task):
    name, outputs = "embedding", ("embedding",)
    fields = (
        Field("embedding", list[float], "`embedding` only. As the model gives it: not normalised.", digits=6),
    )
    layout = "one output of [batch, features]"
    usual_outputs = ("image_embeds", "pooler_output")
    agreement_metric, quick_rows = "cosine", 0

    def width(self, shape: tuple[int, ...]) -> int | None:
        return shape[1] if len(shape) > 1 and all(side == 1 for side in shape[2:]) else None

    def read(self, outputs: Outputs, index: int, at: Placement) -> dict[str, Any]:
        return {"embedding": outputs["embedding"][index].astype(np.float32).ravel()}

    def summary(self, result: Result) -> str:
        vector = self.value(result)
        return (
            f"{len(vector)} values: {', '.join(f'{x:.3g}' for x in vector[:4])}{', ...' * (len(vector) > 4)}"
        )

    def answer(self, outputs: Outputs) -> tuple[Any, ...]:
        return ([outputs["embedding"][0].astype(float).ravel()],)

    def agreement(self, truth: Sequence[Any], found: Sequence[Any]) -> float:
        a, b = (np.array(each)[:, 0, 0] for each in (truth, found))
        lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        cosines = np.divide((a * b).sum(1), lengths, out=1.0 * (a == b).all(1), where=lengths != 0)
        return float(cosines.mean())

    def most_disagreement(self, rms: float, share: float) -> float:
        return round(rms**2, 12)  # the cosine falls with the square of the error
