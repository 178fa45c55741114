"""Verify a build of a graph against its FP32 graph, run by torch."""

import functools
import math

from trtbuild.bundle.manifest import Manifest
from trtbuild.graph import Graph
from trtbuild.quality.verification.compare import Run
from trtbuild.quality.verification.draws import index_limits
from trtbuild.quality.verification.given import image_layout
from trtbuild.quality.verification.pictures import PictureExaminer
from trtbuild.quality.verification.run import Examiner, Subject
from trtbuild.quality.verification.tensors import TensorExaminer
from trtbuild.quality.verification.ties import tie_slack
from trtbuild.reference.executor import ReferenceExecutor
from trtbuild.vision.samples import Samples


def graph_subject(manifest: Manifest, graph: Graph, rewritten: Graph, samples: Samples | None) -> Subject:
    def stand_in() -> Run:
        return ReferenceExecutor(rewritten.with_taps()).infer

    examiner: Examiner
    if samples and manifest.letterbox:
        examiner = PictureExaminer(manifest, graph, manifest.letterbox, samples)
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
    reference = f"the {'quantised' if manifest.quantization else 'FP32'} reference"
    return Subject(reference, examiner, sizes, stand_in, rewritten)
