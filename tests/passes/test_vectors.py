"""The golden vectors, computed by TensorFlow, MNN, ncnn, OpenCV and numpy."""

import json

import numpy as np
import pytest

from tests.conftest import DATA
from tests.support.graphs import check_everywhere, document, node
from tests.support.kernels import run_operator
from trtbuild.builder.ops.plugins.records import plugin_operator
from trtbuild_plugins.ops import OPERATORS

INDEX = DATA / "operators/cases.json"
CASES = json.loads(INDEX.read_text()) if INDEX.exists() else []


def vectors(wanted):
    chosen = [pytest.param(case, id=case["file"]) for case in CASES if wanted(case["op"])]
    absent = pytest.param(None, marks=pytest.mark.skip(reason="no test data: set TRTBUILD_TEST_DATA"))
    return pytest.mark.parametrize("case", chosen or [absent])


def unpack(case):
    arrays = dict(sorted(np.load(INDEX.with_name(case["file"])).items()))
    inputs, outputs = ({k: v for k, v in arrays.items() if k.startswith(side)} for side in ("in", "out"))
    return inputs, {k: v for k, v in arrays.items() if k.endswith(("filter", "bias"))}, outputs


def chunks(case):
    """Each chunk's inputs and expected outputs."""
    z = np.load(INDEX.with_name(case["file"]))
    cuts = np.cumsum(case["attrs"]["chunks"])[:-1]
    counts, means = [z["in1"], *z["len_after_chunk"]], [z["in2"], *z["avg_after_chunk"]]
    np.testing.assert_array_equal(counts[-1], z["out1"])
    for i, (x, y) in enumerate(zip(np.split(z["in0"], cuts), np.split(z["out0"], cuts), strict=True)):
        yield {"x": x, "count": counts[i], "mean": means[i]}, {"y": y, "n": counts[i + 1], "m": means[i + 1]}


@vectors(lambda op: op not in ("Chain", "PoolingModuleNoProj"))
def test_vector(case, run_network):
    inputs, weights, outputs = unpack(case)
    graph = document(
        inputs, node(case["op"], " ".join([*inputs, *weights]), " ".join(outputs), **case["attrs"])
    )
    lowered = check_everywhere(run_network, graph, weights or None, inputs, expected=[outputs])
    if case["op"] in ("Shape", "Rank", "Size", "PriorBox"):
        assert lowered.nodes == []


@vectors(lambda op: op == "PoolingModuleNoProj")
def test_streaming_vector(case, run_network):
    inputs, outputs = zip(*chunks(case), strict=True)
    channels, longest = inputs[0]["x"].shape[1], max(case["attrs"]["chunks"])
    frames = {"shape": [longest, channels], "min_shape": [1, channels]}
    graph = document(inputs[0] | {"x": frames}, node(case["op"], "x count mean", "y n m"))
    check_everywhere(run_network, graph, None, *inputs, expected=outputs)


@vectors(lambda op: op in OPERATORS)
def test_kernel_vector(case, kernel_backend):
    inputs, weights, outputs = unpack(case)
    operator = plugin_operator(case["op"], case["attrs"])
    for given, expected in chunks(case) if "chunks" in case["attrs"] else [(inputs | weights, outputs)]:
        for actual, wanted in zip(
            run_operator(kernel_backend, operator, list(given.values())), expected.values(), strict=True
        ):
            np.testing.assert_allclose(actual, wanted, atol=1e-5, rtol=1e-5, strict=True)


def chain_nodes(layer):
    name, op, (x, *others), attrs = layer["name"], layer["op"], layer["inputs"], dict(layer["attrs"])
    if op == "Add":
        return [node("add", f"{x} {others[0]}", name)]
    if "Conv" in op:
        activation = attrs.pop("activation")
        biased = name if activation == "none" else f"{name}+"
        nodes = [
            node(op, f"{x} {name}_filter", f"{name}*", **attrs),
            node("add", f"{name}* {name}_bias", biased),
        ]
        return nodes if activation == "none" else [*nodes, node(activation, biased, name)]
    if op == "Upsample":
        inner = node("upsample", f"{name}<", f"{name}>", factors=[attrs["factor"]] * 2)
    else:
        window = {
            "kernel": attrs["ksize"][1:3],
            "strides": attrs["strides"][1:3],
            "pads": "same" if attrs["padding"] == "SAME" else [0] * 4,
        }
        inner = node({"MaxPool": "max_pool", "AvgPool": "avg_pool"}[op], f"{name}<", f"{name}>", **window)
    return [
        node("transpose", x, f"{name}<", order=[0, 3, 1, 2]),
        inner,
        node("transpose", f"{name}>", name, order=[0, 2, 3, 1]),
    ]


@vectors(lambda op: op == "Chain")
def test_chain_has_one_transpose_at_each_end(case, run_network):
    inputs, weights, outputs = unpack(case)
    layers = case["attrs"]["layers"]
    image = {layers[0]["inputs"][0]: inputs["in0"]}
    graph = document(image, *(made for layer in layers for made in chain_nodes(layer)))
    lowered = check_everywhere(
        run_network, graph, weights, image, expected=[{layers[-1]["name"]: outputs["out0"]}]
    )
    ops = [n.op for n in lowered.nodes]
    assert [index for index, op in enumerate(ops) if op == "transpose"] == [0, len(ops) - 1]
