"""Run a model over a dataset, and score what it finds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from trtbuild.core.average_precision import Objects, Overlap, Scores, average_precision
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import FIRST_FRAME, open_image
from trtbuild.core.images.image import HostImage
from trtbuild.core.tasks.detect import Detect
from trtbuild.core.tasks.results import Result
from trtbuild.evaluation.dataset import Dataset, Example, ModelInfo, some
from trtbuild.evaluation.objects import NOTHING, missed_objects, true_objects
from trtbuild.evaluation.semantic import count_pixels

Predict = Callable[[list[HostImage]], Sequence[Result]]


@dataclass
class Report:
    names: Sequence[str]
    images: int = 0
    scores: dict[str, Scores] = field(default_factory=dict)
    """By what was compared: `box`, and then `mask`, `keypoint` or `rotated_box`."""
    ranks: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """For a classifier, by true label: the place that it got in each of its images, from 1 to infinity."""
    pixels: list[Any] = field(default_factory=list)
    """For a semantic model: each image's `count_pixels`."""
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Why each image that could not be scored was not."""
    served: "Report | None" = None
    """The scores of only those detections that are above `served_conf`."""

    def metrics(self) -> dict[str, Any]:
        """Each metric's overall figures, with its `classes`."""
        if self.ranks:
            overall = _accuracy([rank for ranks in self.ranks.values() for rank in ranks])
            classes = [self._named(label) | _accuracy(ranks) for label, ranks in sorted(self.ranks.items())]
            return {"accuracy": overall | {"classes": classes}}
        if self.pixels:
            return {"semantic": self._intersections(*np.sum(self.pixels, axis=0))}
        return {kind: self._precision(scores) for kind, scores in self.scores.items()}

    def _precision(self, scores: Scores) -> dict[str, Any]:
        classes = [
            self._named(label) | {"objects": x.objects, "map50_95": x.ap50_95, "map50": x.ap50}
            for label, x in scores.classes.items()
        ]
        overall = {"objects": scores.objects, "map50_95": scores.map50_95, "map50": scores.map50}
        return overall | {"classes": classes}

    def _intersections(self, true: Any, given: Any, right: Any) -> dict[str, Any]:
        """Over the classes that are in a mask or in an answer."""
        if not true.any():
            raise InputError("Every pixel of the masks is one to ignore.")
        union = true + given - right
        classes = [
            self._named(label) | {"pixels": int(true[label]), "miou": float(right[label] / union[label])}
            for label in np.flatnonzero(union).tolist()
        ]
        return {"pixels": int(true.sum()), "miou": fmean(x["miou"] for x in classes), "classes": classes}

    def _named(self, label: int) -> dict[str, Any]:
        return {"label": label, "name": self.names[label]}


def _accuracy(ranks: list[float]) -> dict[str, Any]:
    return {"images": len(ranks)} | {f"top{k}": sum(rank <= k for rank in ranks) / len(ranks) for k in (1, 5)}


def score(
    predict: Predict,
    dataset: Dataset,
    model_info: ModelInfo,
    *,
    batch: int = 1,
    served_conf: float | None = None,
    track: Callable[[Sequence[Example]], Iterable[Example]] = iter,
) -> Report:
    """`track` wraps the examples, for a progress bar. No image or bitmap outlives its batch."""
    report = Report(dataset.names, notes=list(dataset.notes))
    task = model_info.detector
    kind, overlap = _comparison(task, dataset, model_info, report) if task else ("", "")
    truth, found, served, unscored = [], [], [], set(map(id, dataset.examples))
    noted: dict[str, list[str]] = defaultdict(list)
    for example, result in _results(predict, track(dataset.examples), batch, report):
        if example.mask:
            try:
                report.pixels.append(count_pixels(example, result.semantic_mask, dataset))
            except InputError as error:
                report.skipped.append(str(error))
                continue
        elif task is None:
            label = example.annotations[0].label
            ranking = np.argsort(-np.asarray(result.probabilities), stable=True).tolist()
            report.ranks[label].append(ranking.index(label) + 1 if label < len(ranking) else math.inf)
        else:
            try:
                truth.append(true_objects(example, result.height, result.width, overlap))
            except InputError as error:
                report.skipped.append(str(error))
                continue
            found.append(_objects(task, result, overlap))
            if served_conf is not None:
                served.append(_objects(task, result.filter(conf=served_conf), overlap))
        unscored.remove(id(example))
        for note in result.notes:
            noted[note].append(example.image.name)
        report.images += 1
    if not report.images:
        raise InputError(f"No image could be scored. {report.skipped[0]}")
    if partial := noted.pop(FIRST_FRAME, None):
        report.notes.append(f"Only the first frame or page is scored in {some(partial, 3)}.")
    report.notes += [f"In {some(names, 3)}: {note}" for note, names in noted.items()]
    missed = [*dataset.orphans, *(x for x in dataset.examples if id(x) in unscored)] if dataset.strict else []
    for example in missed:
        if example.mask:
            report.pixels.append(count_pixels(example, None, dataset))
        elif task is None:
            report.ranks[example.annotations[0].label].append(math.inf)
        else:
            truth.append(missed_objects(example, overlap))
            found.append(NOTHING)
            served.append(NOTHING)
    if truth:
        comparisons: dict[str, Overlap] = {"box": "bbox", kind: overlap}
        report.scores = {name: average_precision(truth, found, by) for name, by in comparisons.items()}
        if served_conf is not None:
            report.served = Report(dataset.names, scores={kind: average_precision(truth, served, overlap)})
    return report


def _objects(task: Detect, result: Result, overlap: Overlap) -> Objects:
    return Objects(labels=result.labels, scores=result.scores, **task.scored(result, overlap))


def _comparison(task: Detect, dataset: Dataset, model_info: ModelInfo, report: Report) -> tuple[str, Overlap]:
    """The task's own metric, if the labels allow it."""
    objects = [x for example in dataset.examples for x in example.annotations if not x.crowd]
    if not (lack := task.labels_lack([x for x in objects if x.label < len(model_info.names)])):
        return task.metric, task.overlap
    report.notes.append(f"{lack}, so only upright boxes are scored.")
    return "box", "bbox"


def _results(
    predict: Predict, examples: Iterable[Example], batch: int, report: Report
) -> Iterator[tuple[Example, Result]]:
    def readable() -> Iterator[tuple[Example, HostImage]]:
        for example in examples:
            try:
                yield example, open_image(example.image)
            except InputError as error:
                report.skipped.append(str(error))

    waiting = readable()
    while chunk := list(itertools.islice(waiting, batch)):
        yield from zip((x for x, _ in chunk), predict([image for _, image in chunk]), strict=True)
