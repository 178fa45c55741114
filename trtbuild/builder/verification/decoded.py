"""The tensors to compare of a head that makes its own corners and probabilities."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.runtime.selfcheck.compare import Outputs

Array = NDArray[Any]
_LEAST_SCORE = 1e-6
_TIED_QUERIES = 0.05


def comparable(actual: Outputs, expected: Outputs, *, ranked: bool) -> Iterator[tuple[str, Array, Array]]:
    """For one image. `ranked` rows are queries, which a near tie can reorder, or replace at the cut."""
    found, truth = _corners_and_logits(actual), _corners_and_logits(expected)
    if ranked and found[0].shape == truth[0].shape and all(np.isfinite(x).all() for x in found):
        ours, theirs = (
            np.hstack([x / max(y.std(), 1e-6) for x, y in zip(own, truth, strict=True)])
            for own in (found, truth)
        )
        gaps = np.array([np.square(ours - row).sum(axis=1) for row in theirs])
        rows = np.argsort(gaps.min(axis=1))[: len(gaps) - int(_TIED_QUERIES * len(gaps))]
        found, truth = [x[gaps.argmin(axis=1)[rows]] for x in found], [x[rows] for x in truth]
    return zip(("corners", "class_logits"), found, truth, strict=True)


def _corners_and_logits(outputs: Outputs) -> list[Array]:
    """Logits show errors in low scores too. A head plan has no taps, and its `class_logits` are the scores."""
    scores = outputs.get("class_scores", outputs["class_logits"])[0].clip(
        _LEAST_SCORE, 1 - 100 * _LEAST_SCORE
    )
    return [outputs["box_logits"][0], np.log(scores / (1 - scores))]
