"""Verify a build of a graph against its FP32 graph, run by torch."""

import functools
import math
from collections.abc import Mapping

from trtbuild.bundle.files import Bundle
from trtbuild.compiler import Toolchain
from trtbuild.frontends.resolve import Source
from trtbuild.graph import Graph
from trtbuild.quality.verification.compare import Run
from trtbuild.quality.verification.draws import index_limits
from trtbuild.quality.verification.given import image_layout
from trtbuild.quality.verification.pictures import PictureExaminer
from trtbuild.quality.verification.run import Examiner, Subject, verify
from trtbuild.quality.verification.tensors import TensorExaminer
from trtbuild.quality.verification.ties import tie_slack
from trtbuild.reference.executor import ReferenceExecutor
from trtbuild.reference.network.record import NetworkRecord
from trtbuild.vision.samples import Samples


def verify_graph(
    bundle: Bundle,
    source: Source,
    rewritten: Graph,
    toolchain: Toolchain,
    network: NetworkRecord | None,
    taps: Mapping[str, str],
    samples: Samples | None,
) -> Bundle:
    manifest, graph = bundle.manifest, source.graph

    def stand_in() -> Run:
        return ReferenceExecutor(rewritten.with_taps()).infer

    examiner: Examiner
    if samples and source.letterbox:
        examiner = PictureExaminer(manifest, graph, source.letterbox, samples)
    else:
        examiner = TensorExaminer(
            manifest,
            ReferenceExecutor(graph).infer,
            samples,
            stand_in,
            several_ranges=any(map(image_layout, manifest.inputs)),
            entries=index_limits(graph),
            slack=functools.partial(tie_slack, graph),
        )
    sizes = [math.prod(y.profile.max) for node in rewritten.nodes for y in node.outputs]
    subject = Subject(toolchain, network, taps, sizes, stand_in, rewritten)
    return verify(
        bundle, subject, examiner, f"the {'quantised' if manifest.quantization else 'FP32'} reference"
    )
