"""`evaluate`: a bundle's accuracy on a dataset."""

import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from trtbuild.bundle.files import Bundle
from trtbuild.bundle.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.quality.evaluation.dataset import Example, Subject
from trtbuild.quality.evaluation.formats import read_dataset
from trtbuild.quality.evaluation.scoring import Predict, Report, score
from trtbuild.tasks import task_for
from trtbuild.tasks.pose import Pose

_EVALUATION_CONF = 0.001


def evaluate(
    path: Path,
    data: Path,
    start: Callable[[Bundle, str], AbstractContextManager[Predict]],
    *,
    split: str | None = None,
    images: Path | None = None,
    strict: bool = False,
    plots: bool = False,
    warn: Callable[[str], None] = lambda _: None,
    track: Callable[[Sequence[Example]], Iterable[Example]] = iter,
) -> Report:
    """`start` loads the bundle, once every label has been checked. It is told the folder of the images."""
    bundle = Bundle.open(path)
    subject, options = _subject(bundle.manifest, path), bundle.manifest.options
    if plots and not subject.detector:
        raise InputError("--plot draws detections' precision, and this is a classifier. Leave it out.")
    dataset = read_dataset(data, subject, split=split, images=images, strict=strict)
    if subject.detector and options.conf > _EVALUATION_CONF:
        warn(
            f"The bundle drops detections that score {options.conf:g} or less, which lowers mAP. For "
            f"figures that compare with published ones, score this rebuild:\n  {_rebuild_command(path)}"
        )
    folder = os.path.commonpath([example.picture.absolute().parent for example in dataset.examples])
    with start(bundle, folder) as predict:
        return score(predict, dataset, subject, batch=options.max_batch, track=track)


def _subject(manifest: Manifest, bundle: Path) -> Subject:
    task = task_for(manifest)
    if not (task.has_boxes or task.ranks_classes):
        takes = f"is for {manifest.task}" if manifest.letterbox else "takes tensors, not pictures"
        raise InputError(f"This engine {takes}, so it has no accuracy to measure.")
    if not task.gives_results(manifest):
        raise InputError(
            f"This engine has no NMS. Score this rebuild:\n  {_rebuild_command(bundle)} --nms auto"
        )
    points = manifest.head.extra_shape[0] if manifest.head and manifest.head.extra == Pose.extra else 0
    return Subject(task.name, manifest.names, points)


def _rebuild_command(bundle: Path) -> str:
    source = bundle.resolve() if bundle.name in ("", "..") or str(bundle).startswith("-") else bundle
    rebuilt = source.with_name(f"{source.stem}-eval.trt")
    return shlex.join(["trtbuild", "build", str(source), "-o", str(rebuilt), "--conf", str(_EVALUATION_CONF)])
