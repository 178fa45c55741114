"""`evaluate`: a bundle's accuracy on a dataset."""

import functools
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trtbuild.core.bundle.files import Bundle, read_manifest
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import InputError
from trtbuild.core.tasks import task_for
from trtbuild.core.tasks.pose import Pose
from trtbuild.core.tasks.results import Result
from trtbuild.evaluation.dataset import Example, ModelInfo, some
from trtbuild.evaluation.formats import read_dataset
from trtbuild.evaluation.scoring import Report, score
from trtbuild.runtime.request import Request

_EVALUATION_CONF = 0.001


def evaluate(
    path: Path,
    data: Path,
    start: Callable[[Bundle, str], AbstractContextManager[Callable[..., Sequence[Result]]]],
    *,
    split: str | None = None,
    images: Path | None = None,
    strict: bool = False,
    comparing: bool = False,
    plots: bool = False,
    thresholds: Mapping[str, Any] | None = None,
    tile: Any = None,
    overlap: float | None = None,
    warn: Callable[[str], None] = lambda _: None,
    track: Callable[[Sequence[Example]], Iterable[Example]] = iter,
) -> Report:
    """`start` loads the bundle, once every label has been checked. It is told the folder of the images.

    It gives a function that takes images, thresholds and tiles as `Model.predict` does. `comparing` adds what
    `judge` needs of each side: a model can rank its detections well, and yet score them all under its `conf`.
    """
    bundle = Bundle.open(path)
    model_info, options = _model_info(bundle.manifest, path), bundle.manifest.options
    if plots and not model_info.detector:
        raise InputError(
            f"--plot draws detections' precision, and this is for {model_info.task}. Leave it out."
        )
    given = {name: value for name, value in (thresholds or {}).items() if value is not None}
    if given and not model_info.detector:
        raise InputError(f"{', '.join(given)}: only for detectors, and this is for {model_info.task}.")
    if bundle.manifest.head_outputs:
        given.setdefault("conf", _lowest_conf(bundle.manifest))
    if Request.of(bundle.manifest, None, tile, overlap, **given).tiling:  # before the labels are read
        given |= {"tile": tile, "overlap": overlap}
    dataset = read_dataset(data, model_info, split=split, images=images, strict=strict)
    if model_info.detector and "conf" not in given and options.conf > _EVALUATION_CONF:
        warn(
            f"The bundle has no head plan, and drops detections that score {options.conf:g} or less, which lowers "
            f"mAP. For figures that compare with published ones, score this rebuild:\n  {_rebuild_command(path)}"
        )
    folder = os.path.commonpath([example.image.absolute().parent for example in dataset.examples])
    with start(bundle, folder) as predict:
        batch = options.max_batch if tile is None else 1  # one large image's tiles fill the batches
        predict, conf = functools.partial(predict, **given), options.conf if comparing else None
        report = score(predict, dataset, model_info, batch=batch, served_conf=conf, track=track)
    if comparing:
        scored = {x["label"] for metric in report.metrics().values() for x in metric["classes"]}
        if absent := [repr(name) for label, name in enumerate(model_info.names) if label not in scored]:
            report.notes.append(f"The data has no labels of {some(absent)}, so a loss there would not show.")
    return report


def check_comparable(path: Path, other: Path, conf: float | None) -> None:
    """Refuse two bundles whose figures would not mean the same."""
    own, theirs = read_manifest(path), read_manifest(other)
    if own.task != theirs.task:
        raise InputError(
            f"{path} is for {own.task}, and {other} for {theirs.task}. Compare models of one task."
        )
    if conf is None and (high := shared_conf(own, theirs)):
        limited = path if _lowest_conf(own) == high else other
        raise InputError(
            f"{limited} drops detections that score {high:g} or less, and the other bundle does not, so their "
            f"mAP would not compare. Add --conf {high:g}, or use this rebuild:\n  {_rebuild_command(limited)}"
        )


def shared_conf(own: Manifest, theirs: Manifest) -> float | None:
    """The lowest `conf` that both can run at, if they would otherwise be scored at different ones."""
    low, high = sorted(map(_lowest_conf, (own, theirs)))
    return high if task_for(own).has_boxes and low < high > _EVALUATION_CONF else None


def _lowest_conf(manifest: Manifest) -> float:
    return min(manifest.options.conf, _EVALUATION_CONF) if manifest.head_outputs else manifest.options.conf


def _model_info(manifest: Manifest, bundle: Path) -> ModelInfo:
    task = task_for(manifest)
    if not task.metric:
        takes = f"is for {manifest.task}" if manifest.letterbox else "takes tensors, not images"
        raise InputError(f"This engine {takes}, so it has no accuracy to measure.")
    if not task.gives_results(manifest):
        raise InputError(f"This engine has no NMS. Score this rebuild:\n  {_rebuild_command(bundle)}")
    points = manifest.head.extra_shape[0] if manifest.head and manifest.head.extra == Pose.extra else 0
    return ModelInfo(task.name, manifest.names, points)


def _rebuild_command(bundle: Path) -> str:
    source = bundle.resolve() if bundle.name in ("", "..") or str(bundle).startswith("-") else bundle
    rebuilt = source.with_name(f"{source.stem}-eval.trt")
    return shlex.join(["trtbuild", "build", str(source), "-o", str(rebuilt), "--nms", "auto"])
