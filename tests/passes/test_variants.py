"""The rewrites that `tune` tries give the same answers: by torch, and in the network that TensorRT compiles."""

import numpy as np
import pytest
import torch

from tests.support import families, shapes
from trtbuild import BuildOptions
from trtbuild.builder.compiler import compile_graph, graph_network, resolve_toolchain
from trtbuild.builder.graph import rewrite
from trtbuild.builder.graph.rewrite import prune
from trtbuild.builder.passes.variants import REWRITES
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.builder.stages import prepare

MERGED, CANDIDATES, SILU = REWRITES
IN_THE_PLAN = {"nms": "native", "conf": 0.001, "iou": 1, "max_candidates": 20, "max_det": 20}


def served(weights, **options):
    return prepare(weights, None, None, {"precision": "fp32", "verify": False} | options).source.served


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, y in expected.items():
        assert np.abs(y).max() > 0 or name == "labels"
        np.testing.assert_allclose(found[name], y, rtol=0, atol=1e-4 * np.abs(y).max(), err_msg=name)


def applied(graph, images):
    """The names of those that change it. Each is checked alone, and all together through TensorRT."""
    inputs, together = {"images": images}, graph
    expected = ReferenceExecutor(graph).infer(inputs)
    changed = {name: own for name, each in REWRITES.items() if (own := each(graph)) is not graph}
    for name, own in changed.items():
        assert_same(ReferenceExecutor(own).infer(inputs), expected)
        before, together = together, REWRITES[name](together)
        assert together is not before
    toolchain = resolve_toolchain(BuildOptions(flavor="rtx", target="sm89"))
    assert compile_graph(together, toolchain)
    with graph_network(together, toolchain) as net:
        assert_same(ReadBack(read_network(net.trt, net.definition)).infer(inputs), expected)
    return list(changed)


def test_a_head_plan_of_any_size_keeps_its_answer():
    graph = served(shapes.WEIGHTS, size=(128, 192), max_batch=2)
    assert applied(graph, families.images()[..., :64, :].numpy()) == [MERGED, SILU]


def test_every_anchor_keeps_its_box():
    """All but one of the finest level's are candidates, so those at each edge are, and those of other levels."""
    every = IN_THE_PLAN | {"conf": 0, "max_candidates": 95, "max_det": 95}
    graph = served(shapes.WEIGHTS, size=(64, 96), max_batch=2, **every)
    assert applied(graph, families.images()[..., ::2, ::2].numpy()) == list(REWRITES)


def test_boxes_at_candidates_cost_less():
    def multiply_adds(graph):
        (graph := rewrite(graph)).taps = {}
        return sum(node.multiply_adds for node in prune(graph).nodes)

    graph = served(shapes.WEIGHTS, size=160, **IN_THE_PLAN)
    assert multiply_adds(REWRITES[CANDIDATES](graph)) < 0.95 * multiply_adds(graph)
    resizable = served(shapes.WEIGHTS, size=160, max_size=320, **IN_THE_PLAN)
    assert REWRITES[CANDIDATES](resizable) is resizable


def test_no_shortcut_is_added_to_a_fusable_silu():
    graph = REWRITES[SILU](served(shapes.WEIGHTS, size=64, nms="kernel", rect=False))
    kept = {node.outputs[0] for node in graph.nodes if node.op == "silu"}
    sums = [node for node in graph.nodes if node.op == "add" and all(x.data is None for x in node.inputs)]
    assert sums and all(kept.intersection(node.inputs) for node in sums)
    assert kept <= {x for node in sums for x in node.inputs}


@pytest.mark.models
@pytest.mark.parametrize(
    "name, expected",
    [
        ("yolov5", [MERGED, CANDIDATES, SILU]),
        ("yolov8-pose", [MERGED, CANDIDATES, SILU]),
        ("yolo11-seg", [MERGED, CANDIDATES, SILU]),
        ("yolo26-obb", [MERGED, CANDIDATES, SILU]),
        ("yolov9t", [MERGED, CANDIDATES, SILU]),
        ("yolo11-cls", [SILU]),
    ],
)
def test_each_family_keeps_its_answer(name, expected, ultralytics, tmp_path):
    torch.save({"model": families.create(name)}, tmp_path / "a.pt")
    graph = served(tmp_path / "a.pt", size=families.SIZE, **{} if "cls" in name else IN_THE_PLAN)
    assert applied(graph, families.images()[:1].numpy()) == expected
