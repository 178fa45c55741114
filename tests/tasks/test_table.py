"""The table of tasks, and heads as data."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from tests.support.outputs import PICTURE, manifest_for, model_for, outputs_for
from trtbuild.builder.frontends.resolve import head_of
from trtbuild.builder.graph import Graph
from trtbuild.builder.ops import OPS
from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.manifest import Manifest, TensorInfo
from trtbuild.core.tasks import TASKS, gives_results, task_of


@pytest.mark.parametrize("name", ["detect", "segment", "pose", "obb", "classify"])
def test_a_task_is_known_by_its_outputs(name):
    assert task_of(outputs_for(name)) is TASKS[name]


def test_a_later_releases_task_gives_tensors(bundle):
    assert not gives_results(manifest_for("flow", bundle))


def test_the_table_imports_nothing_heavy():
    code = "import sys, trtbuild.core.tasks; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "cv2", "PIL", "faster_coco_eval"} & set(modules)


def test_a_head_is_read_from_its_graph():
    g = Graph(OPS)
    shapes = (1, 5, 64), (1, 5, 2), (5, 3), (1, 5, 17, 3)
    assert head_of(g) is None
    g.node("decode", [g.constant(np.zeros(x), "float32") for x in shapes], extra="keypoints", direct=True)
    assert head_of(g) == Head(
        boxes="distances", bins=16, logits=True, extra="keypoints", extra_shape=(17, 3), direct=True
    )


def test_a_manifest_stored_without_a_head_has_its_outputs_as_one(bundle):
    points = TensorInfo.spanning("keypoints", "float32", *[(1, 300, 17, 3)] * 3)
    stored = bundle.manifest.model_dump(exclude={"head"})
    manifest = Manifest.model_validate(
        stored | {"format": 1, "outputs": (*stored["outputs"], points.model_dump())}
    )
    assert manifest.head == Head(extra="keypoints", extra_shape=(17, 3))


def test_what_a_program_adds_to_a_result_is_kept(bundle):
    (found,) = model_for("segment", bundle).predict(PICTURE)
    result = dataclasses.replace(found, keypoints=np.float32([[[1, 2]], [[3, 4]]])).filter(labels="dog")
    (row,) = result.to_dict()["detections"]
    assert (row["keypoints"], row["mask"]) == ([[3, 4]], found.to_dict()["detections"][1]["mask"])
