"""Plugins inside an engine of the `tensorrt` flavour."""

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_same, rows
from tests.support.graphs import document, node
from tests.support.networks import assert_outputs_close
from trtbuild_plugins.ops import OPERATORS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("flavor", ["tensorrt"], indirect=True)]
REGION = [1, 0, 4, 1, 2, 0, 5, 1, 1, 2, 3]
CASES = {
    "TensorAsStrided": ([[4, 6]], "y", {"sizes": [3, 4], "strides": [2, 3], "storage_offset": 1}),
    "Raster": ([[4, 4]], "y", {"shape": [3, 5], "regions": [REGION]}),
    "PoolingModuleNoProj": ([[-1, 8], [1], [1, 8]], "y count mean", {}),
    "Dilation2D": ([[-1, 9, 8, 4], [2, 3, 4]], "y", {"strides": [1, 2, 1, 1], "padding": "SAME"}),
    "SimpleUpsample": ([[-1, 8], [2, 8]], "y", {"upsample": 2, "num_channels": 8}),
    "Stack": ([[-1, 5], [-1, 5]], "y", {"axis": 1}),
}  # fmt: skip


def graph_of(name):
    sizes, outputs, attrs = CASES[name]
    inputs = {f"x{place}": shape for place, shape in enumerate(sizes)}
    return document(inputs, node(name, " ".join(inputs), outputs, **attrs))


def inputs_of(name, batch):
    random = np.random.default_rng(batch)
    return {
        f"x{place}": random.random([batch if size == -1 else size for size in shape], np.float32)
        for place, shape in enumerate(CASES[name][0])
    }


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-5), ("fp16", 5e-3)])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_saved_engine_matches_the_reference(name, precision, tolerance, flavor, tmp_path):
    batches = {"max_batch": 3} if -1 in CASES[name][0][0] else {}
    bundle = trtbuild.build(graph_of(name), flavor=flavor, precision=precision, **batches)
    report = bundle.manifest.verification
    assert (bundle.manifest.plugins, report.status, report.engine_run) == ((name,), "passed", True)
    with trtbuild.load(bundle.save(tmp_path / "b"), "cuda") as engine, trtbuild.load(bundle, "cpu") as exact:
        for inputs in (inputs_of(name, 3), inputs_of(name, 1)):
            assert_outputs_close(engine.infer(inputs), exact.infer(inputs), tolerance)


@pytest.mark.parametrize("options", [{}, {"agnostic": True, "conf": 0.005, "iou": 0.3}], ids=str)
def test_efficient_nms_matches_the_reference(options, flavor):
    bundle = trtbuild.build(
        shapes.WEIGHTS,
        **shapes.OPTIONS,
        **options,
        flavor=flavor,
        nms="efficient",
        precision="fp32",
        verify=False,
    )
    assert bundle.manifest.plugins == ("EfficientNMS_TRT",)
    picture = shapes.scene(0)[0]
    with trtbuild.load(bundle, "cuda") as engine, trtbuild.load(bundle, "cpu") as exact:
        found, expected = (rows(model.predict(picture)[0]) for model in (engine, exact))
    assert (found[:, 4] > 0).all()
    assert_same(found, expected, iou=0.95, score=0.02, conf=options.get("conf", 0.25))
