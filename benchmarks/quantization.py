"""What INT8 and FP8 cost YOLOv8n in accuracy, simulated on the CPU, from its checkpoint and from ONNX."""

import dataclasses
import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import trtbuild
from benchmarks.common import Ratio, data, photos, weights
from benchmarks.onnx_route import export_onnx
from trtbuild.core.average_precision import Scores, box_map
from trtbuild.core.images.boxes import pairwise_iou
from trtbuild.evaluation.dataset import ModelInfo
from trtbuild.evaluation.formats import read_dataset
from trtbuild.evaluation.scoring import score

_CALIBRATION_IMAGES = 32
_FOR_MAP: dict[str, Any] = {"conf": 0.001, "multi_label": True, "rect": False}


def measure() -> Iterator[Ratio]:
    calibration, scored = photos()[:_CALIBRATION_IMAGES], photos()[_CALIBRATION_IMAGES:]
    exact = predictions(trtbuild.build(weights(), precision="fp32", verify=False, **_FOR_MAP), scored)
    exact_scores, peaks = scores(exact, scored), {}
    exact_map = 100 * exact_scores.map50_95
    for precision in ("int8", "fp8"):
        bundle, cpu_seconds, peaks[precision] = _in_own_process(weights(), precision, calibration)
        report, has_targets = bundle.manifest.quantization, precision == "int8"
        assert report
        assert report.agreement
        print(f"  {precision} leaves in FP16: {', '.join(report.sensitive_layers) or 'no sensitive layer'}")
        found = predictions(bundle, scored)
        found_scores = scores(found, scored)
        print(f"  {precision} {describe_noise(found_scores, exact_scores)}")
        ours, theirs = matched_scores(found, exact)
        for what, unit, figure, against, at_most, at_least in (
            (
                "mAP50-95, against FP32",
                "points",
                100 * found_scores.map50_95,
                exact_map,
                None,
                1 - 0.5 / exact_map,
            ),
            ("multiply-adds in 8 bits", "%", 100 * report.share, 100, None, 0.85),
            ("mean score when matched", "", ours, theirs, 1 + 0.02 / theirs, 1 - 0.02 / theirs),
            ("agreement, against min_agreement", "", report.agreement, 0.97, None, 1),
            ("agreement on the scored images", "", agreement(found, exact), 1, None, None),
            ("verified build, against 3 minutes", "CPU s", cpu_seconds, 180, 1, None),
        ):
            goals = [goal and round(goal, 4) for goal in (at_most, at_least)] if has_targets else []
            yield Ratio(f"{precision} (simulated) {what}", unit, figure, against, *goals)
        if has_targets:
            with tempfile.TemporaryDirectory() as folder:
                file = export_onnx(weights(), folder, dynamic=True, simplify=False)
                yield from from_onnx(file, exact_map - 100 * found_scores.map50_95)
    _, cpu_seconds, peak = _in_own_process(weights(), "int8", photos())
    yield Ratio("int8 peak memory, 128 images against 32", "MiB", peak, peaks["int8"], at_most=1.1)
    yield Ratio("int8 verified build on 128 images, against 3 minutes", "CPU s", cpu_seconds, 180)


def from_onnx(file: Path, checkpoint_loss: float) -> Iterator[Ratio]:
    calibration, scored = photos()[:_CALIBRATION_IMAGES], photos()[_CALIBRATION_IMAGES:]
    bundle, cpu_seconds, peak = _in_own_process(file, "int8", calibration)
    report = bundle.manifest.quantization
    assert report
    print(f"  From ONNX: {report.model_dump(exclude={'scales', 'unsuited_layers'})}")
    print(f"  Verification: {bundle.manifest.verification.status}, {cpu_seconds:.0f} CPU s, {peak:.0f} MiB")
    fp32 = trtbuild.build(file, precision="fp32", verify=False, **_FOR_MAP)
    found, exact = (predictions(each, scored) for each in (bundle, fp32))
    ours, theirs = scores(found, scored), scores(exact, scored)
    print(
        f"  mAP50-95 is {100 * ours.map50_95:.2f} for {100 * theirs.map50_95:.2f}: {describe_noise(ours, theirs)}"
    )
    yield Ratio("int8 from ONNX (simulated) mean score when matched", "", *matched_scores(found, exact))
    yield Ratio("int8 from ONNX (simulated) agreement on the scored images", "", agreement(found, exact), 1)
    least = 100 * theirs.map50_95 - checkpoint_loss - 0.3
    what = "int8 from ONNX (simulated) mAP50-95, against its FP32 less the checkpoint's loss and 0.3"
    yield Ratio(what, "points", 100 * ours.map50_95, least, at_least=1)


def _build(model: Path, precision: Any, images: Sequence[Path]) -> tuple[trtbuild.Bundle, float, float]:
    bundle = trtbuild.build(model, precision=precision, calibration=images, **_FOR_MAP)
    return bundle, time.process_time(), _peak_mib()


def _peak_mib() -> float:
    """Unlike `ru_maxrss`, this does not start from the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _in_own_process(
    model: Path, precision: str, images: Sequence[Path]
) -> tuple[trtbuild.Bundle, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_build, model, precision, images).result()


def predictions(bundle: trtbuild.Bundle, images: Sequence[Path]) -> list[trtbuild.Result]:
    with trtbuild.load(bundle, "cpu") as model:
        return model.predict(images)


def scores(results: Sequence[trtbuild.Result], images: Sequence[Path]) -> Scores:
    subject, found = ModelInfo("detect", results[0].class_names), iter(results)
    dataset = read_dataset(data() / "coco128val", subject)
    examples = {example.image: example for example in dataset.examples}
    chosen = dataclasses.replace(dataset, examples=[examples[image] for image in images])
    report = score(lambda _: [next(found)], chosen, subject)
    assert not report.skipped, report.skipped
    return report.scores["box"]


def describe_noise(ours: Scores, theirs: Scores) -> str:
    """A class with one object can move the mean by a third of a point."""
    losses = np.sort([100 * (theirs.classes[n].ap50_95 - own.ap50_95) for n, own in ours.classes.items()])
    error, worst = losses.std(ddof=1) / len(losses) ** 0.5, losses[-2:].sum() / len(losses)
    return f"loss has a standard error of {error:.2f} over the classes, and {worst:.2f} is from the worst two"


def agreement(found: Sequence[trtbuild.Result], exact: Sequence[trtbuild.Result]) -> float:
    truth, kept = [r.filter(conf=0.25) for r in exact], [r.filter(conf=0.05) for r in found]
    return box_map(
        [(r.boxes, r.labels) for r in truth], [(r.boxes, r.scores, r.labels) for r in kept]
    ).map50_95


def matched_scores(found: Sequence[trtbuild.Result], exact: Sequence[trtbuild.Result]) -> tuple[float, float]:
    """Mean scores of the pairs: each FP32 detection above 0.25, and its class's closest box above IoU 0.5."""
    pairs = []
    for ours, theirs in zip(found, (result.filter(conf=0.25) for result in exact), strict=True):
        ious = pairwise_iou(theirs.boxes, ours.boxes) * (theirs.labels[:, None] == ours.labels)
        for row, their_score in zip(ious, theirs.scores, strict=True):
            if row.max(initial=0) > 0.5:
                pairs.append((ours.scores[row.argmax()], their_score))
    ours_mean, theirs_mean = np.mean(pairs, axis=0).tolist()
    return ours_mean, theirs_mean
