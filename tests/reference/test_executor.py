"""The fused convolutions that serve on the CPU."""

import numpy as np
import torch

from tests.support.graphs import document, node, read
from trtbuild.builder.passes.pipeline import for_cpu
from trtbuild.builder.reference.executor import ReferenceExecutor


def test_weights_are_packed_once_for_the_shape_and_threads_in_use(monkeypatch, request):
    random = np.random.default_rng(0)
    graph = document({"x": [-1, 8, 8, 4]}, node("Conv2D", "x filter", strides=[1, 1, 1, 1], padding="SAME"))
    source = read(graph, {"filter": random.normal(size=(3, 3, 4, 8)).astype(np.float32)}, max_batch=2)
    plain, fused = (ReferenceExecutor(for_cpu(source.graph, source.options), fuse=x) for x in (False, True))
    packs, pack = [], torch.ops.mkldnn._reorder_convolution_weight

    def counted(*arguments):
        packs.append((arguments[-1][0], torch.get_num_threads()))
        return pack(*arguments)

    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_convolution_weight", counted)
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    for batch, threads in [(1, 1), (1, 1), (2, 1), (2, 2), (2, 2)]:
        torch.set_num_threads(threads)
        inputs = {"x": random.normal(size=(batch, 8, 8, 4)).astype(np.float32)}
        np.testing.assert_allclose(fused.infer(inputs)["y"], plain.infer(inputs)["y"], atol=1e-5)
    assert packs == [(1, 1), (2, 1), (2, 2)]
