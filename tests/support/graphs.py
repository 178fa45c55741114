"""Graph JSON in tests, and one check that runs a graph every way there is."""

import numpy as np

from tests.support.networks import assert_outputs_close, run_engine, run_reference
from trtbuild.builder.frontends.read import read_model
from trtbuild.builder.passes.pipeline import for_cpu, for_tensorrt
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.core.bundle.options import BuildOptions


def node(op, inputs, outputs="y", **attrs):
    return {"op": op, "inputs": inputs.split(), "outputs": outputs.split(), "attrs": attrs}


def document(inputs, *nodes, outputs=None):
    """`inputs` maps a name to an array, a shape, or an input's own fields."""
    entries = []
    for name, x in inputs.items():
        if isinstance(x, np.ndarray):
            x = {"shape": list(x.shape), "dtype": x.dtype.name}
        entries.append({"name": name} | (x if isinstance(x, dict) else {"shape": x}))
    return {"format": 1, "inputs": entries, "nodes": list(nodes), "outputs": outputs or nodes[-1]["outputs"]}


def read(graph, weights=None, **options):
    return read_model(graph, BuildOptions.parse({"precision": "fp32"} | options), weights)


def check_everywhere(run_network, graph, weights, *input_sets, expected=None, tolerance=1e-5, **options):
    """The reference, the CPU server and TensorRT agree, with `expected` if it is given. Returns the lowered graph."""
    source = read(graph, weights, **options)
    lowered = for_tensorrt(source.graph, source.options)
    truth = run_reference(source.graph, *input_sets)
    served = map(ReferenceExecutor(for_cpu(source.graph, source.options), fuse=True).infer, input_sets)
    uses_tf32 = run_network is run_engine and any("conv" in n.op for n in lowered.nodes)
    for wanted, *found, built in zip(
        expected or truth, truth, served, run_network(lowered, *input_sets), strict=True
    ):
        for outputs in found:
            assert_outputs_close(outputs, wanted, 1e-5)
        assert_outputs_close(built, wanted, max(tolerance, 1e-2 * uses_tf32))
    return lowered
