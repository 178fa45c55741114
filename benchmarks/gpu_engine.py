"""The bare FP16 engine, against the same TensorRT's build of Ultralytics' ONNX, which has no NMS."""

import functools
import statistics
import tempfile
from collections.abc import Iterator

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, photos, seconds, weights
from benchmarks.onnx_route import build_plan, export_onnx
from trtbuild.compiler import resolve_toolchain
from trtbuild.graph import Graph
from trtbuild.ops import OPS
from trtbuild.runtime.engine import EngineExecutor
from trtbuild.vision.decode import read_image
from trtbuild.vision.letterbox import letterbox


def measure() -> Iterator[Ratio]:
    toolchain = resolve_toolchain(trtbuild.BuildOptions())
    kit, gpu = toolchain.kit, toolchain.gpu
    assert gpu is not None
    with tempfile.TemporaryDirectory() as folder, gpu.current():
        plan = build_plan(export_onnx(weights(), folder, half=True), kit.trt, kit.logger, for_this_gpu=True)
    signature = Graph(OPS)
    signature.input("images", "float32", (1, 3, 640, 640))
    signature.outputs["output0"] = Graph(OPS).input("output0", "float32", (1, 84, 8400))
    engines = [EngineExecutor.for_graph(signature, plan, toolchain)]
    for nms in ("none", "auto"):
        bundle = trtbuild.build(weights(), nms=nms, verify=False)
        engines.append(EngineExecutor(bundle.plan, kit, gpu, bundle.manifest.inputs, bundle.manifest.outputs))
    assert bundle.manifest.letterbox is not None
    batch, _ = letterbox([read_image(photos()[0])], bundle.manifest.letterbox)
    for engine in engines:
        engine.infer({"images": batch})
    timers = [functools.partial(engine.time_engine, [batch.shape], 100) for engine in engines]
    peer, like_for_like, with_nms = (1e3 * median for median in medians_in_turn(*timers, rounds=9))
    yield Ratio("ours without NMS", "ms", like_for_like, peer, at_most=1)
    yield Ratio("ours with NMS", "ms", with_nms, peer)

    picture = read_image(photos()[0])
    with trtbuild.load(bundle, "cuda") as model:
        end_to_end, bare = medians_in_turn(
            lambda: 1e3 * statistics.median(seconds(lambda: model.predict(picture)) for _ in range(100)),
            lambda: 1e3 * timers[-1](),
            rounds=5,
        )
    yield Ratio("decoded image to detections, to the bare engine", "ms", end_to_end, bare, at_most=1.3)
