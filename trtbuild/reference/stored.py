"""Run what a bundle stores, without a GPU."""

from trtbuild.bundle.files import Bundle
from trtbuild.reference.onnx import require_extra
from trtbuild.runtime.tensors import Executor


def cpu_executor(bundle: Bundle) -> Executor:
    """Each kind imports only its own library: ONNX Runtime, or torch."""
    manifest = bundle.manifest
    if manifest.is_onnx:
        require_extra()
        from trtbuild.reference.onnx.session import OnnxExecutor

        return OnnxExecutor.for_bundle(bundle)
    from trtbuild.ops import load_graph
    from trtbuild.passes.pipeline import for_cpu
    from trtbuild.reference.executor import ReferenceExecutor

    graph = for_cpu(load_graph(bundle.source), manifest.options, manifest.quantization)
    return ReferenceExecutor(graph, fuse=True)
