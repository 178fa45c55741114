"""mAP of yolov8n.pt on coco128val, against Ultralytics' predictions scored by the same evaluator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import trtbuild
from benchmarks.common import data, weights
from trtbuild.builder.ops import load_graph
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.passes.sizes import down_to_stride
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.core.images.image import HostImage
from trtbuild.evaluation.dataset import ModelInfo
from trtbuild.evaluation.formats import read_dataset
from trtbuild.evaluation.scoring import Predict, score
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.runner import CpuRunner

CONF, IOU = 0.001, 0.7  # with one class for each anchor, which is all that Ultralytics' `predict` offers
TOLERANCE = 0.002


@dataclass(frozen=True)
class Difference:
    what: str
    ours: float
    peer: float

    @property
    def met(self) -> bool:
        return abs(self.ours - self.peer) <= TOLERANCE

    def __str__(self) -> str:
        verdict = f"within {TOLERANCE}: {'met' if self.met else 'MISSED'}"
        return (
            f"{self.what}: {self.ours:.4f} against {self.peer:.4f} = {self.ours - self.peer:+.4f} ({verdict})"
        )


def peer() -> tuple[Predict, ModelInfo]:
    from ultralytics import YOLO

    model = YOLO(weights())
    names = list(model.names.values())

    def predict(images: list[HostImage]) -> list[trtbuild.Result]:
        (image,) = (x.pixels() for x in images)
        bgr = np.ascontiguousarray(image[..., ::-1])
        (found,) = model.predict(bgr, conf=CONF, iou=IOU, verbose=False, device="cpu")
        rows = found.boxes.data.numpy()
        result = trtbuild.Result(
            boxes=rows[:, :4],
            scores=rows[:, 4],
            labels=rows[:, 5].astype(np.int32),
            class_names=names,
            width=image.shape[1],
            height=image.shape[0],
            device="cpu",
        )
        return [result]

    return predict, ModelInfo("detect", names)


def ours(precision: Any) -> tuple[trtbuild.Model, str]:
    """The model, and what runs it."""
    bundle = trtbuild.build(weights(), precision=precision, conf=CONF, iou=IOU, verify=False)
    if gpus():
        return trtbuild.load(bundle, "cuda"), f"the engine on {gpus()[0].name}"
    assert bundle.manifest.letterbox
    source = down_to_stride(load_graph(bundle.source), bundle.manifest.letterbox.stride)
    graph = for_tensorrt(source, bundle.manifest.options)
    return (
        trtbuild.Model(
            CpuRunner(
                bundle.manifest.model_copy(update={"head_outputs": None}), ReferenceExecutor(graph).infer
            )
        ),
        "the rewritten graph on the CPU, no engine",
    )


def measure() -> Iterator[Difference]:
    predict, subject = peer()
    dataset = read_dataset(data() / "coco128val", subject)
    expected = score(predict, dataset, subject).scores["box"]
    for precision in ("fp32", "fp16"):
        model, runner = ours(precision)
        with model:
            found = score(model.predict, dataset, subject).scores["box"]
        yield Difference(f"{precision} mAP50-95 ({runner})", found.map50_95, expected.map50_95)
        yield Difference(f"{precision} mAP50 ({runner})", found.map50, expected.map50)
