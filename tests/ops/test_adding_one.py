"""The manual's new element-wise op is a record and a torch meaning, and every pass then treats it rightly."""

import numpy as np
import pytest

from tests.support.manual import examples
from tests.support.networks import assert_outputs_close, run_reference
from trtbuild.builder.graph import Graph, Profile
from trtbuild.builder.ops import OPS, elementwise
from trtbuild.builder.passes.layout import cancel_transposes
from trtbuild.builder.passes.patches import choose_stage, tile
from trtbuild.builder.passes.precision import to_half
from trtbuild.builder.passes.rows import rows_are_independent
from trtbuild.builder.reference.meanings import primitives

X = np.random.default_rng(0).normal(size=(2, 4, 16, 16)).astype(np.float32)


@pytest.fixture
def graph(monkeypatch):
    record, meaning = examples("development.md", "Adding an op")
    (op,) = eval(f"[{record}]", vars(elementwise))
    monkeypatch.setitem(OPS, op.name, op)
    monkeypatch.setitem(primitives.MEANINGS, op.name, eval(f"{{{meaning}}}", vars(primitives))[op.name])
    g = Graph(OPS)
    weight = g.constant(np.random.default_rng(1).normal(0, 0.2, (4, 4, 3, 3)), "float32")
    x = g.op("conv", g.input("x", "float32", Profile((1, 4, 16, 16), X.shape, X.shape)), weight)
    x = g.transpose(g.op(op.name, g.transpose(x, 0, 2, 3, 1)), 0, 3, 1, 2)
    g.outputs["y"] = g.op("conv", x, weight)
    return g


def test_tensorrt_computes_it(graph, run_network):
    assert_outputs_close(*run_network(graph, {"x": X}), *run_reference(graph, {"x": X}), 5e-3)


def test_requests_share_a_batch(graph):
    assert rows_are_independent(graph)


def test_transposes_cancel_across_it(graph):
    assert [node.op for node in cancel_transposes(graph).nodes] == ["conv", "softsign", "conv"]


def test_it_runs_in_patches(graph):
    tiled = tile(choose_stage(cancel_transposes(graph), (2, 2), 2)).graph
    assert sum(node.op == "softsign" for node in tiled.nodes) == 4
    assert_outputs_close(*run_reference(tiled, {"x": X}), *run_reference(graph, {"x": X}))


def test_it_runs_in_fp16(graph):
    assert [node.outputs[0].dtype for node in to_half(graph).nodes if node.op == "softsign"] == ["float16"]
