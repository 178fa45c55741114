"""What one request keeps of an image's detections. The built values are the defaults."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.tensors import MAX_TOP_K
from trtbuild.core.errors import InputError
from trtbuild.core.tasks import task_for
from trtbuild.core.tasks.results import Result, labels_of

MOST_DETECTIONS = MAX_TOP_K
"""The largest `max_det` of a detector, for a request as for a build."""
_USUAL_IOU = BuildOptions.model_fields["iou"].default


@dataclass(frozen=True)
class Thresholds:
    """The checked settings of one request's selection and NMS."""

    conf: float
    iou: float
    max_det: int
    labels: tuple[int, ...] | None = None
    """`None` is every class."""
    agnostic: bool = False
    multi_label: bool = False

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        *,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        classes: Iterable[int | str] | int | str | None = None,
        agnostic: bool | None = None,
        multi_label: bool | None = None,
    ) -> Self:
        """Raises `InputError` for a value that is out of range, or that this bundle cannot honour."""
        task, options = task_for(manifest), manifest.options
        asked = {
            "conf": conf,
            "iou": iou,
            "max_det": max_det,
            "agnostic": agnostic,
            "multi_label": multi_label,
        }
        given = {name: _checked(name, value) for name, value in asked.items() if value is not None}
        if not task.gives_results(manifest) and (given or classes is not None):
            raise InputError("This engine returns raw tensors, so it takes no thresholds or classes.")
        if not (task.has_boxes or task.ranks_classes) and (given or classes is not None):
            raise InputError(
                f"{', '.join(given) or 'classes'}: not for this model, whose task is {task.name}."
            )
        if not task.has_boxes:
            built = cls(0.0, 1.0, len(manifest.names))
            if others := [name for name in given if name not in ("conf", "max_det")]:
                raise InputError(
                    f"{', '.join(others)}: only for detectors. A classifier takes conf, max_det and classes."
                )
        else:
            built = cls(
                options.conf, options.iou, options.max_det, None, options.agnostic, options.multi_label
            )
            if given.get("max_det", 1) > MOST_DETECTIONS:
                raise InputError(f"max_det is at most {MOST_DETECTIONS}, not {max_det}.")
            if manifest.head and manifest.head.end_to_end:
                given = _for_end_to_end(given, manifest)
            if manifest.head_outputs is None:
                _refuse_unless_filtering(given, built)
        labels = None if classes is None else tuple(sorted(set(labels_of(classes, manifest.names))))
        return replace(built, labels=labels, **given)

    def applied(self, result: Result) -> Result:
        """Filter a finished result by conf, classes and max_det. The selection kernel's results need none."""
        kept = result.scores > self.conf if self.conf else np.ones(len(result), bool)
        if self.labels is not None:
            kept &= np.isin(result.labels, self.labels)
        rows = np.flatnonzero(kept)[: self.max_det]
        return result if len(rows) == len(result) else result._taken(rows)


def _checked(name: str, value: Any) -> Any:
    is_switch = isinstance(value, bool | np.bool_)
    is_number = isinstance(value, numbers.Real) and not is_switch
    kind: type
    if name in ("conf", "iou"):
        kind, fits, wanted = float, is_number and 0 <= value <= 1, "a number from 0 to 1"
    elif name == "max_det":
        kind, fits, wanted = int, is_number and value >= 1 and value % 1 == 0, "a whole number from 1"
    else:
        kind, fits, wanted = bool, is_switch, "true or false"
    if not fits:
        raise InputError(f"{name} must be {wanted}, not {value!r:.80}.")
    return kind(value)


def _for_end_to_end(given: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """As in a build: the usual `iou` has no effect, and `agnostic` means one class for each anchor."""
    if given.get("iou", 1) not in (1, _USUAL_IOU):
        raise InputError("iou: this head is end to end and has no NMS. A build with head=one2many has.")
    implied = {}
    if "agnostic" in given:
        implied["multi_label"] = manifest.requested.get("multi_label") or not given["agnostic"]
    return implied | given | {"iou": 1.0}


def _refuse_unless_filtering(given: dict[str, Any], built: Thresholds) -> None:
    allowed = {
        "conf": given.get("conf", 1) >= built.conf,
        "max_det": given.get("max_det", 1) <= built.max_det,
    }
    if fixed := [name for name in given if not allowed.get(name, given[name] == getattr(built, name))]:
        raise InputError(
            f"This bundle has no head plan, so {' and '.join(f'{x}={getattr(built, x)}' for x in fixed)} "
            f"{'are' if fixed[1:] else 'is'} built in. A request can only raise conf, lower max_det and choose "
            "classes. To allow the rest, rebuild it: trtbuild build BUNDLE --nms auto -o NEW"
        )
