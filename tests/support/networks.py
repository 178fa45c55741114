"""Run a graph as TensorRT sees it."""

from contextlib import closing, contextmanager

import numpy as np

import trtbuild
from trtbuild.builder.compiler import compile_graph, graph_network, resolve_toolchain
from trtbuild.builder.compiler.plan import load_graph_plan
from trtbuild.builder.ops import load_graph
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.passes.sizes import down_to_stride
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.runtime.runner import CpuRunner


def run_read_back(graph, *input_sets):
    toolchain = resolve_toolchain(BuildOptions(flavor="rtx", target="sm89"))
    assert compile_graph(graph, toolchain)
    with graph_network(graph, toolchain) as net:
        return list(map(ReadBack(read_network(net.trt, net.definition)).infer, input_sets))


def run_engine(graph, *input_sets):
    toolchain = resolve_toolchain(BuildOptions())
    with closing(load_graph_plan(graph, compile_graph(graph, toolchain), toolchain)) as engine:
        return list(map(engine.infer, input_sets))


def run_reference(graph, *input_sets):
    return list(map(ReferenceExecutor(graph).infer, input_sets))


def assert_outputs_close(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name], array, rtol=tolerance, atol=tolerance, err_msg=name, strict=True
        )


def rtx_network(graph):
    return graph_network(graph, resolve_toolchain(BuildOptions(flavor="rtx", target="sm89")))


def network_of(bundle, every_size=False):
    manifest, graph = bundle.manifest, load_graph(bundle.source)
    graph = down_to_stride(graph, manifest.letterbox.stride) if every_size else graph
    return rtx_network(for_tensorrt(graph, manifest.options, manifest.quantization))


def without_head_plan(manifest):
    """For running the self-contained plan's network in the head plan's place."""
    files = {name: file for name, file in manifest.files.items() if name != "head.engine"}
    return manifest.model_copy(update={"files": files, "head_outputs": None})


@contextmanager
def read_back_model(bundle):
    """A `Model` that runs the bundle's TensorRT network, read back."""
    with network_of(bundle, bundle.manifest.options.rect) as net:
        network = ReadBack(read_network(net.trt, net.definition))
        yield trtbuild.Model(CpuRunner(without_head_plan(bundle.manifest), network.infer))
