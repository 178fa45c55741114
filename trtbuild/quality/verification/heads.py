"""A head plan followed by selection has the outputs of a self-contained plan, so the same checks judge both."""

import numpy as np

from trtbuild.bundle.manifest import Check, Manifest
from trtbuild.quality.verification.compare import Outputs, Run
from trtbuild.reference.selection import select
from trtbuild.tasks.selection import columns_of, kernel_head
from trtbuild.tasks.thresholds import Thresholds
from trtbuild_plugins.selection import MOST_CANDIDATES

_ANCHOR_PIXELS = 0.01


def with_selection(run: Run, manifest: Manifest) -> Run:
    """At the built thresholds, and with as many candidates as the reference has. Every output gets a batch axis."""
    head, built = kernel_head(manifest), Thresholds.of(manifest)

    def selected(inputs: Outputs) -> Outputs:
        raw, batch = run(inputs), len(inputs[manifest.inputs[0].name])
        images = select(head, raw, [built] * batch, manifest.options.max_candidates or MOST_CANDIDATES)
        columns = [
            columns_of(np.pad(rows, [(0, built.max_det - len(rows)), (0, 0)]), manifest)
            for rows, *_ in images
        ]
        outputs = {name: np.stack([each[name] for each in columns]) for name in columns[0]}
        outputs["num_dets"] = np.array([[len(rows)] for rows, *_ in images])
        if "anchors" in raw:
            outputs["anchors"] = np.stack([raw["anchors"]] * batch)
        return {**raw, **outputs}

    return selected


def anchor_check(actual: Outputs, expected: Outputs) -> Check:
    """They are FP32 in every build."""
    found, truth = actual["anchors"][0], expected["anchors"]
    error = np.abs(found - truth).max() if found.shape == truth.shape else np.inf
    measured = float(np.nan_to_num(error, nan=1e30, posinf=1e30))
    return Check(what="anchors", metric="largest error in pixels", measured=measured, limit=_ANCHOR_PIXELS)
