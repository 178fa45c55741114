"""YOLOv8n in FP16, against the same TensorRT's build of Ultralytics' ONNX, which has no NMS."""

import functools
import statistics
import tempfile
from collections.abc import Iterator

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, photos, seconds, weights
from benchmarks.gpu_report.machine import is_simulated
from benchmarks.onnx_route import build_plan, export_onnx
from trtbuild.builder.compiler import Toolchain, resolve_toolchain
from trtbuild.builder.compiler.plan import load_graph_plan
from trtbuild.builder.graph import Graph
from trtbuild.builder.ops import OPS
from trtbuild.core.images.decode import read_image
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.tensorrt.engine import Engine
from trtbuild.runtime.tensorrt.runner import TensorRtRunner
from trtbuild.runtime.tensorrt.slot import ExecutionSlot


def onnx_route(toolchain: Toolchain, side: int) -> Engine:
    kit, gpu = toolchain.kit, toolchain.gpu
    assert gpu is not None
    with tempfile.TemporaryDirectory() as folder, gpu.current():
        onnx = export_onnx(weights(), folder, half=True, imgsz=side)
        plan = build_plan(onnx, kit.trt, kit.logger, for_this_gpu=not is_simulated())
    signature, anchors = Graph(OPS), sum((side // stride) ** 2 for stride in (8, 16, 32))
    signature.input("images", "float32", (1, 3, side, side))
    signature.outputs["output0"] = Graph(OPS).input("output0", "float32", (1, 84, anchors))
    return load_graph_plan(signature, plan, toolchain)


def measure() -> Iterator[Ratio]:
    # A rehearsal only shows that it runs.
    side, runs, rounds = (64, 2, 1) if is_simulated() else (640, 200, 7)
    toolchain = resolve_toolchain(trtbuild.BuildOptions())
    kit, gpu = toolchain.kit, toolchain.gpu
    assert gpu is not None
    bundle, raw = (trtbuild.build(weights(), size=side, nms=nms, verify=False) for nms in ("auto", "none"))
    runner, preprocess = TensorRtRunner(bundle, gpu), bundle.manifest.letterbox
    assert preprocess is not None
    images = [read_image(path) for path in photos()[:runs]]
    batch, _ = preprocessed(images[:1], preprocess)
    engines = [onnx_route(toolchain, side)]
    engines += [Engine(x.plan, kit, gpu, x.manifest.inputs, x.manifest.outputs) for x in (raw, bundle)]
    for engine in engines:
        engine.infer({"images": batch})
    timers = [functools.partial(engine.time_engine, [batch.shape], runs) for engine in engines]
    peer, like_for_like, with_nms = (1e3 * median for median in medians_in_turn(*timers, rounds=rounds))
    yield Ratio("ours without NMS", "ms", like_for_like, peer, at_most=1)
    yield Ratio("the self-contained plan, with NMS", "ms", with_nms, peer)

    def time_selection(slot: ExecutionSlot) -> float:
        """GPU seconds, on the last call's tensors. In one graph, so that the host's launches do not count."""
        call = runner.call_of(slot)
        select = call.selection(binding := call.prepare(preprocess, 1)[0], 1)

        def repeated() -> None:
            for _ in range(runs):
                select()

        (launch := slot.captured(binding, "selection", repeated))()
        return slot.stream.time(launch, 1) / runs

    selections = []
    with trtbuild.Model(runner) as model:
        for image in images:
            model.predict([image])
            selections.append(runner.engine.on_a_slot(time_selection))
    yield Ratio(
        "selection at conf=0.25, median, to its budget",
        "us",
        1e6 * statistics.median(selections),
        25,
        at_most=1,
    )
    yield Ratio("selection at conf=0.25, slowest image, to its budget", "us", 1e6 * max(selections), 25)

    frames = images * (1 if is_simulated() else 8)
    with trtbuild.load(bundle, "cuda") as model:
        alone, streamed, bare = medians_in_turn(
            lambda: statistics.median(seconds(functools.partial(model.predict, x)) for x in images),
            lambda: seconds(lambda: model.predict(iter(frames))) / len(frames),
            timers[0],
            rounds=rounds,
        )
    yield Ratio(
        "decoded image to detections, to the bare ONNX route", "ms", 1e3 * alone, 1e3 * bare, at_most=1.2
    )
    yield Ratio(
        "a stream of images, to the bare ONNX route", "images/s", 1 / streamed, 1 / bare, at_least=0.9
    )
