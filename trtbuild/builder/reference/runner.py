"""Run a bundle's graph on the CPU, with torch."""

from trtbuild.builder.ops import load_graph
from trtbuild.builder.passes.detection import up_to_head
from trtbuild.builder.passes.pipeline import for_cpu
from trtbuild.builder.passes.sizes import down_to_stride
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.core.bundle.files import Bundle
from trtbuild.runtime.runner import CpuRunner


def reference_runner(bundle: Bundle) -> CpuRunner:
    manifest = bundle.manifest
    graph = load_graph(bundle.source)
    if manifest.letterbox and manifest.options.rect:
        graph = down_to_stride(graph, manifest.letterbox.stride)
    graph = for_cpu(graph, manifest.options, manifest.quantization)
    return CpuRunner(
        manifest, ReferenceExecutor(up_to_head(graph) if manifest.head_outputs else graph, fuse=True).infer
    )
