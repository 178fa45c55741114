"""Run a graph as TensorRT sees it."""

from contextlib import closing, contextmanager

import numpy as np

import trtbuild
from trtbuild.builder.compiler import compile_graph, open_network, resolve_toolchain, toolkit
from trtbuild.builder.ops import load_graph
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.runtime.pipeline import Pipeline
from trtbuild.runtime.tensorrt.engine import EngineExecutor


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
