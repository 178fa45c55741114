"""Valid graphs build with the default options, and the lowered graph gives the right values."""

import json
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.graphs import document, node, read
from trtbuild.builder.frontends import graphs
from trtbuild.builder.graph import rewrite
from trtbuild.builder.passes.pipeline import as_layers, for_tensorrt
from trtbuild.builder.reference.executor import ReferenceExecutor

F, H, I32, I64 = np.float32, np.float16, np.int32, np.int64
RANDOM = np.random.default_rng(0)
STATE = {"x": F([[1, 1]]), "n": F([5000]), "m": F([[0, 0]])}
POOL = node("PoolingModuleNoProj", "x c m", "p n2 m2")
TO_FLOAT = node("cast", "x", "f", dtype="float32")
SIZE = [node("Size", "x", "n"), node("cast", "n", "f", dtype="float32"), node("reduce_max", "x", "s", axis=0)]
VALUES = {
    "state moved": (
        STATE,
        [node("slice", "n", "c", axis=0, start=0, size=1), POOL, node("Stack", "n2 n2")],
        {},
        F([[5001], [5001]]),
    ),
    "state computed": (STATE, [node("add", "n w", "c"), POOL, node("add", "n2 w")], {"w": F([1])}, F([5003])),
    "integers scaled": (
        {"x": I32([100000, 4099])},
        [TO_FLOAT, node("relu", "f", "r"), node("mul", "r w")],
        {"w": F(0.5)},
        F([50000, 2049.5]),
    ),
    "over the size": ({"x": np.full(70000, 35000, F)}, [*SIZE, node("div", "s f")], {}, F(0.5)),
    "float to integer": (
        {"x": F([100000, 4099])},
        [node("cast", "x", dtype="int32")],
        {},
        I32([100000, 4099]),
    ),
    "sorted": ({"x": F([[1, 1.0001]])}, [node("top_k", "x", "v y", k=1, axis=1)], {}, I32([[1]])),
    "compared": ({"x": F([1, 1.0001])}, [node("greater", "x w")], {"w": F(1)}, np.array([False, True])),
    "large pad": (
        {"x": F([1])},
        [node("relu", "x", "r"), node("pad", "r", before=[1], after=[0], value=-1e9)],
        {},
        F([-1e9, 1]),
    ),
    "int64 weight": ({"x": I64([1])}, [node("add", "x w")], {"w": I64([2**40])}, I64([2**40 + 1])),
    "int64 weight on int32": ({"x": I32([1])}, [node("add", "x w")], {"w": I64([2])}, I32([3])),
    "int64 indices": ({"x": I64([1, 0])}, [node("gather", "w x", axis=0)], {"w": F([3, 4])}, F([4, 3])),
    "one entry": ({"x": I32([0])}, [node("gather", "w x", axis=0)], {"w": F([3])}, F([3])),
    "computed divisor": (
        {"x": I32([6]), "z": I32([4])},
        [node("sub", "x z", "d"), node("div", "x d")],
        {},
        I32([3]),
    ),
    "float16 cast": (
        {"x": H([1]), "z": F([2])},
        [node("cast", "z", "h", dtype="float16"), node("add", "x h")],
        {},
        H([3]),
    ),
    "float16 weight": (
        {"x": F([1])},
        [node("cast", "x", "h", dtype="float16"), node("add", "h w")],
        {"w": H([2])},
        H([3]),
    ),
    "wrapped key": ({"x": F([1])}, [node("add", "x w")], {"_orig_mod.module.w": F([2])}, F([3])),
    "exact key first": ({"x": F([1])}, [node("add", "x w")], {"module.w": F([5]), "w": F([2])}, F([3])),
    "reserved key": ({"x": F([1])}, [node("add", "x __metadata__")], {"__metadata__": F([2])}, F([3])),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("inputs, nodes, weights, expected", VALUES.values(), ids=VALUES)
def test_values_in_fp16(inputs, nodes, weights, expected):
    graph = document(inputs, *nodes)
    bundle = trtbuild.build(graph, weights=weights or None)
    assert bundle.manifest.verification.status == "passed"
    source = read(bundle, precision="fp16")
    found = ReferenceExecutor(for_tensorrt(source.graph, source.options)).infer(inputs)["y"]
    np.testing.assert_array_equal(found, expected, strict=True)


TIE_WEIGHTS = {
    "w": F(RANDOM.normal(size=(64, 1000)) / 10),
    "t": F(0.3),
    "rows": F(RANDOM.normal(size=(1000, 4))),
}
TOP = node("top_k", "l", "v i", k=100, axis=1)
TIES = {
    "indices": [TOP],
    "gather": [TOP, node("gather", "rows i", axis=0)],
    "mask": [node("greater", "l t", "m"), node("cast", "m", dtype="float32")],
    "rounded": [node("cast", "l", "i", dtype="int32"), node("cast", "i", dtype="float32")],
}


@pytest.mark.parametrize("nodes", TIES.values(), ids=TIES)
def test_ties_may_tip_but_a_wrong_layer_fails(nodes, monkeypatch):
    graph = document({"x": [8, 64]}, node("matmul", "x w", "l"), *nodes, outputs=nodes[-1]["outputs"][-1:])
    assert trtbuild.build(graph, weights=TIE_WEIGHTS).manifest.verification.status == "passed"

    def negated(g, old, inputs):
        return [g.mul(g.op("matmul", *inputs), -1)] if old.op == "matmul" else None

    monkeypatch.setattr(graphs, "as_layers", lambda *given: rewrite(as_layers(*given), negated))
    with pytest.raises(trtbuild.VerificationError):
        trtbuild.build(graph, weights=TIE_WEIGHTS)


def test_a_graph_that_random_inputs_cannot_run_is_inconclusive():
    graph = document({"x": I32([500])}, node("sub", "x first", "i"), node("gather", "w i", axis=0))
    report = trtbuild.build(graph, weights={"first": I32(500), "w": F([1, 2])}).manifest.verification
    assert report.status == "inconclusive"
    assert "cannot use random inputs" in report.notes[-1]


@pytest.mark.parametrize(
    "x, op, message",
    [
        (I32([1]), node("pad", "x", before=[1], after=[0], value=3e10), "int32 cannot hold"),
        (I32([1]), node("pad", "x", before=[1], after=[0], value=1.5), "int32 cannot hold"),
        (F([1]), node("pad", "x", before=[1], after=[0], value=1e39), "float32 cannot hold"),
        ([4], node("top_k", "x", k=1, axis=0), "two or more axes"),
        ([], node("pad", "x", before=[], after=[]), "scalar has no axis"),
        ([1, 1], node("batch_norm", "x w w w w", epsilon=0.1), "variance 'w' has a negative"),
        ([1, 2], node("reshape", "x", shape=[2]), "max_batch=2 .* Write -1"),
    ],
)
def test_refusals(x, op, message):
    with pytest.raises(trtbuild.InputError, match=message):
        read(document({"x": x}, op), {"w": F([-1])}, max_batch=2)


def test_an_input_with_one_axis_has_no_implicit_batch():
    source = read(document({"x": [1, 4], "s": [1]}, node("mul", "x s")), max_batch=3)
    assert [x.profile.max for x in source.graph.inputs.values()] == [(3, 4), (1,)]


def detector(*shape):
    graph = json.loads((Path(__file__).parents[3] / "examples/shapes/detector.json").read_text())
    graph["inputs"][0]["shape"] = list(shape)
    return graph


@pytest.mark.parametrize(
    "shape, message",
    [
        ((1, 3, 156, 156), "Use 128 or 160"),
        ((1, 3, 1080, 1920), "Use 1056 or 1088"),
        ((4, 3, 160, 160), "max_batch=4"),
    ],
)
def test_a_detectors_declared_shape_is_checked(shape, message):
    with pytest.raises(trtbuild.InputError, match=message):
        read(detector(*shape), shapes.WEIGHTS)


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.module."])
def test_stride_with_a_squeeze_excite_branch_and_wrapped_weights(prefix):
    graph = detector(1, 3, 160, 160)
    graph["nodes"][9]["inputs"] = ["gated"]
    graph["nodes"] += [
        node("avg_pool", "x8", "pooled", kernel=[5, 5], strides=[5, 5]),
        node("conv", "pooled se", "gate"),
        node("mul", "gate x8", "gated"),
    ]
    weights = shapes.state_dict() | {"se": np.zeros((64, 64, 1, 1), F)}
    assert read(graph, {prefix + key: x for key, x in weights.items()}).letterbox.stride == 32


def test_a_rebuild_moves_its_size_into_a_new_range():
    bundle = trtbuild.build(shapes.WEIGHTS, size=160, min_size=96, max_size=320, nms="none", verify=False)
    for given, sides in [
        ({"min_size": 192}, [192, 192, 320]),
        ({"max_size": 128}, [96, 128, 128]),
        ({"min_size": 352}, [352, 352, 352]),
        ({"min_size": 64}, [64, 160, 320]),
    ]:
        options = read(bundle, **given).options
        assert [size[0] for size in (options.min_size, options.size, options.max_size)] == sides
