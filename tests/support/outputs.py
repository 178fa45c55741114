"""Engine outputs written by hand, for testing what follows the engine in every task."""

import numpy as np

import trtbuild
from tests.support.networks import without_head_plan
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.runtime.runner import CpuRunner

SIZE = (64, 96)
PICTURE = np.full((100, 300, 3), 40, np.uint8)
"""In the input it takes rows 16 to 48, so a point (x, y) there is at (x, y - 16) * 3.125 in the image."""
NAMES = ("cat", "dog", "<b>owl", "fox", "elk", "bee", "yak")
PROBABILITIES = [0.02, 0.5, 0.3, 0.01, 0.1, 0.04, 0.03]


def outputs_for(task):
    """A cat at the left, a dog at the right, and a row of padding."""
    if task == "classify":
        return {"probabilities": np.float32([PROBABILITIES])}
    outputs = {
        "num_dets": np.int32([[2]]),
        "bboxes": np.float32([[[8, 24, 40, 40], [64, 16, 104, 32], [0, 0, 0, 0]]]),
        "scores": np.float32([[0.9, 0.5, 0]]),
        "labels": np.int32([[0, 1, 0]]),
    }
    if task == "segment":  # the cat is what lies left of x = 24, and the dog fills its box
        ramp = np.broadcast_to(24 - (np.arange(24) * 4 + 2), (16, 24))
        outputs["prototypes"] = np.float32([[ramp, np.ones((16, 24))]])
        outputs["mask_coefficients"] = np.float32([[[1, 0], [0, 1], [0, 0]]])
    if task == "pose":  # of each, only the left shoulder and elbow are visible
        points = np.tile(np.float32([48, 60, 0.25]), (1, 3, 17, 1))
        points[0, :2, [5, 7]] = [[[16, 32, 1], [72, 24, 1]], [[32, 32, 0.75], [88, 24, 0.75]]]
        outputs["keypoints"] = points
    if task == "obb":
        outputs["angles"] = np.float32([[np.arctan2(3, 4), 0, 0]])
    return outputs


def manifest_for(task, bundle, size=SIZE):
    crops = task == "classify"
    preprocess = Preprocess(
        size=size,
        stride=1 if crops else 32,
        fit="crop" if crops else "pad",
        layout="NCHW",
        channels="RGB",
        divide_by=255,
    )
    options = bundle.manifest.options.model_copy(update={"rect": False} | ({"nms": "none"} if crops else {}))
    changes = {"task": task, "letterbox": preprocess, "names": NAMES, "options": options}
    return without_head_plan(bundle.manifest).model_copy(update=changes)


def model_for(task, bundle, outputs=None, size=SIZE):
    """It gives every image the same outputs."""

    def network(inputs):
        return {
            name: y.repeat(len(inputs["images"]), axis=0)
            for name, y in (outputs or outputs_for(task)).items()
        }

    return trtbuild.Model(CpuRunner(manifest_for(task, bundle, size), network))
