"""A head plan followed by selection has the outputs of a self-contained plan, so the same checks judge both."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import Check, Manifest
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.selection.cpu import select
from trtbuild.runtime.selection.rows import as_outputs, kernel_head
from trtbuild.runtime.selfcheck.compare import Outputs, Run, logits_of
from trtbuild_plugins.selection import MOST_CANDIDATES

CLASS_SCORES, BEST_SCORES = "class scores", "best scores"
"""An ONNX head's probabilities as logits, which show errors in low scores too: all, and the highest in order."""
_ANCHOR_PIXELS, _BEST = 0.01, 100


def with_selection(run: Run, manifest: Manifest) -> Run:
    """At the built thresholds, and with as many candidates as the reference has. Every output gets a batch axis."""
    head, built = kernel_head(manifest), Thresholds.of(manifest)

    def selected(inputs: Outputs) -> Outputs:
        raw, batch = run(inputs), len(inputs[manifest.inputs[0].name])
        images = select(head, raw, [built] * batch, manifest.options.max_candidates or MOST_CANDIDATES)
        outputs = as_outputs([image.rows for image in images], manifest)
        if "anchors" in raw:
            outputs["anchors"] = np.stack([raw["anchors"]] * batch)
        if manifest.adapter:
            outputs |= _as_logits(raw["class_logits"])
        return {**raw, **outputs}

    return selected


def of_the_file(name: str) -> str:
    """An ONNX detector's own output, which may have the name of one of the head's."""
    return f"output {name}"


def _as_logits(probabilities: NDArray[Any]) -> Outputs:
    logits = logits_of(probabilities)
    return {CLASS_SCORES: logits, BEST_SCORES: np.sort(logits.max(axis=2), axis=1)[:, -_BEST:]}


def anchor_check(actual: Outputs, expected: Outputs) -> Check:
    """They are FP32 in every build."""
    found, truth = actual["anchors"][0], expected["anchors"]
    error = np.abs(found - truth).max() if found.shape == truth.shape else np.inf
    measured = float(np.nan_to_num(error, nan=1e30, posinf=1e30))
    return Check(what="anchors", metric="largest error in pixels", measured=measured, limit=_ANCHOR_PIXELS)
