"""Verify a build of a graph against its FP32 graph, run by torch."""

import functools
import math

from trtbuild.builder.graph import Graph
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.builder.samples import Samples
from trtbuild.builder.verification.given import image_layout
from trtbuild.builder.verification.images import ImageVerifier
from trtbuild.builder.verification.random_inputs import index_limits
from trtbuild.builder.verification.run import EngineUnderTest, RectVerifier, Verifier
from trtbuild.builder.verification.tensors import TensorVerifier
from trtbuild.builder.verification.ties import tie_slack
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.runtime.selfcheck.compare import Run


def graph_under_test(
    manifest: Manifest, graph: Graph, rewritten: Graph, samples: Samples | None
) -> EngineUnderTest:
    def stand_in() -> Run:
        return ReferenceExecutor(rewritten.with_taps()).infer

    verifier: Verifier
    rect = None
    if samples and manifest.letterbox:
        verifier = images = ImageVerifier(manifest, graph, manifest.letterbox, samples)
        if manifest.options.rect:
            rect = RectVerifier(functools.partial(images.compare, rect=True), images.rect_probes)
    else:
        verifier = TensorVerifier(
            manifest,
            ReferenceExecutor(graph).infer,
            samples,
            stand_in,
            several_ranges=any(map(image_layout, manifest.inputs)),
            entries=index_limits(graph),
            slack=functools.partial(tie_slack, graph),
        )
    sizes = [math.prod(y.profile.max) for node in rewritten.nodes for y in node.outputs]
    reference = f"the {'quantised' if manifest.quantization else 'FP32'} reference"
    return EngineUnderTest(reference, verifier, sizes, stand_in, rewritten, rect=rect)
