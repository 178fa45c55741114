"""The manual's program that runs a plan with TensorRT alone."""

from contextlib import chdir

import numpy as np
import pytest

from tests.support import shapes
from tests.support.manual import examples


@pytest.mark.gpu
def test_a_plan_runs_without_trtbuild(bundle, model, tmp_path):
    bundle.save(tmp_path / "bundle")
    (load,) = examples("exports.md", "Load the plan and run it")
    (detect,) = examples("exports.md", "Prepare the image and map the boxes back")
    if bundle.manifest.flavor == "tensorrt":
        load = load.replace("import tensorrt_rtx as trt", "import tensorrt as trt")
    with chdir(tmp_path / "bundle"):
        exec(load + detect, program := {})
    try:
        for size in ((200, 260), (333, 190)):
            image = shapes.scene(1, *size)[0]
            boxes, scores, names = program["detect"](image)
            (expected,) = model.predict([image])
            found, wanted = np.argsort(boxes[:, 0]), np.argsort(expected.boxes[:, 0])
            assert [names[row] for row in found] == [expected.names[row] for row in wanted] != []
            np.testing.assert_allclose(boxes[found], expected.boxes[wanted], atol=0.5)
            np.testing.assert_allclose(scores[found], expected.scores[wanted], atol=0.02)
    finally:
        program["driver"].cuCtxSetCurrent(0)
