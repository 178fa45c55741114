"""Run a graph as TensorRT sees it."""

from contextlib import closing, contextmanager

import numpy as np

import trtbuild
from trtbuild.bundle.options import BuildOptions
from trtbuild.compiler import compile_graph, open_network, resolve_toolchain, toolkit
from trtbuild.ops import load_graph
from trtbuild.passes.pipeline import for_tensorrt
from trtbuild.reference.executor import ReferenceExecutor
from trtbuild.reference.network.readback import ReadBack
from trtbuild.reference.network.record import read_network
from trtbuild.runtime.engine import EngineExecutor
from trtbuild.runtime.pipeline import Pipeline


def run_read_back(graph, *input_sets):
    toolchain = resolve_toolchain(BuildOptions(flavor="rtx", target="sm89"))
    assert compile_graph(graph, toolchain)
    with open_network(graph, toolchain.kit) as net:
        return list(map(ReadBack(read_network(net.trt, net.definition)).infer, input_sets))


def run_engine(graph, *input_sets):
    toolchain = resolve_toolchain(BuildOptions())
    with closing(EngineExecutor.for_graph(graph, compile_graph(graph, toolchain), toolchain)) as engine:
        return list(map(engine.infer, input_sets))


def run_reference(graph, *input_sets):
    return list(map(ReferenceExecutor(graph).infer, input_sets))


def assert_outputs_close(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name], array, rtol=tolerance, atol=tolerance, err_msg=name, strict=True
        )


@contextmanager
def network_of(bundle):
    with open_network(
        for_tensorrt(load_graph(bundle.source), bundle.manifest.options, bundle.manifest.quantization),
        toolkit("rtx"),
    ) as net:
        yield net


@contextmanager
def read_back_model(bundle):
    """A `Model` whose executor is the bundle's TensorRT network, read back."""
    with network_of(bundle) as net:
        executor = ReadBack(read_network(net.trt, net.definition))
        executor.device = "read back"
        yield trtbuild.Model(Pipeline(bundle.manifest, executor))
