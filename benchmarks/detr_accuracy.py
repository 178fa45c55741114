"""mAP of a trained DETR on coco128val, beside transformers' own. It downloads the model.

`python -m benchmarks.detr_accuracy [IMAGES]`. All 128 take up to half an hour on a CPU.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import trtbuild
from benchmarks.accuracy import CONF, Difference
from benchmarks.common import data
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.builder.stages import prepare
from trtbuild.core.images.image import HostImage
from trtbuild.evaluation.dataset import ModelInfo
from trtbuild.evaluation.formats import read_dataset
from trtbuild.evaluation.scoring import Predict, score
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.runner import CpuRunner

MODEL = "facebook/detr-resnet-50"


def peer(folder: Path, bundle: trtbuild.Bundle) -> Predict:
    """transformers' processor, model and post-processing."""
    import torch
    import transformers

    model: Any = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    processor: Any = transformers.DetrImageProcessor.from_pretrained(folder)

    @torch.no_grad()
    def predict(images: list[HostImage]) -> list[trtbuild.Result]:
        (image,) = (x.pixels() for x in images)
        height, width = image.shape[:2]
        outputs = model(**processor(image.copy(), return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, CONF, [(height, width)])
        result = trtbuild.Result(
            boxes=found["boxes"].numpy().clip(0, [width, height] * 2),
            scores=found["scores"].numpy(),
            labels=found["labels"].numpy().astype(np.int32),
            class_names=bundle.manifest.names,
            width=width,
            height=height,
            device="cpu",
        )
        return [result]

    return predict


def ours(bundle: trtbuild.Bundle) -> Iterator[tuple[str, trtbuild.Model]]:
    yield "fp32 (ONNX Runtime)", trtbuild.load(bundle, "cpu")
    if gpus():
        yield f"fp16 (the engine on {gpus()[0].name})", trtbuild.load(bundle, "cuda")
        return
    source, toolchain, *_ = prepare(bundle, None, None, {})
    with source.define(toolchain, head=True) as net:
        network = ReadBack(read_network(net.trt, net.definition))
    yield (
        "fp16 (TensorRT's network on the CPU, no engine)",
        trtbuild.Model(CpuRunner(bundle.manifest, network.infer)),
    )


def measure(images: int = 128) -> Iterator[Difference]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    bundle = trtbuild.build(folder, conf=CONF, nms="kernel", verify=False)
    subject = ModelInfo("detect", bundle.manifest.names)
    dataset = read_dataset(data() / "coco128val", subject)
    dataset = replace(dataset, examples=dataset.examples[:images])
    expected = score(peer(folder, bundle), dataset, subject).scores["box"]
    for runner, model in ours(bundle):
        with model:
            found = score(model.predict, dataset, subject).scores["box"]
        yield Difference(f"mAP50-95, {runner}", found.map50_95, expected.map50_95)
        yield Difference(f"mAP50, {runner}", found.map50, expected.map50)


if __name__ == "__main__":
    for difference in measure(*map(int, sys.argv[1:])):
        print(difference, flush=True)
