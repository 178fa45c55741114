"""What a name's clients would notice of a move, apart from the weights: everything that decides a default answer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from trtbuild.core.bundle.manifest import Manifest, TensorInfo
from trtbuild_api.service.problems import clipped, printable
from trtbuild_api.service.schema_base import Aspect
from trtbuild_api.service.schemas import Change

_MOST_CLASSES_SHOWN, _LONGEST_MESSAGE = 3, 1000
_NO_SETTINGS = {
    "compared in words of their own": "task names inputs outputs head_plan",
    "where and how the plan runs": "format trtbuild_version flavor tensorrt_version targets plugins patches tuning "
    "batched_inputs batchable head_inputs head_outputs options.flavor options.target options.plugins options.nms "
    "options.patches options.patch_layers options.opt_batch options.tune",
    "records of the build": "requested defaults assumptions notes verification self_check files objects_covered "
    "options.verify",
    "part of the model, as its weights are": "quantization options.family head.boxes head.bins head.logits head.direct",
    "a later release's correction, which no build can decline": "head.keeps_empty_masks",
    "resolved into another field": "options.names options.size options.min_size options.max_size options.max_batch "
    "options.shapes options.input options.inputs options.outputs options.head options.fit options.channels "
    "options.divide_by options.mean options.std adapter.classes",
}
"""Every other field of the manifest is a setting, so a new one counts as a change until it is listed here."""
UNCOMPARED = frozenset(" ".join(_NO_SETTINGS.values()).split())
_ASPECTS: dict[Aspect, str] = {
    "thresholds": "options.conf options.iou options.max_det options.max_candidates "
    "options.agnostic options.multi_label",
    "preprocessing": "letterbox options.rect",
    "head": "head head_format adapter",
    "precision": "options.precision options.min_agreement",
}
_ASPECT_OF = {path: aspect for aspect, paths in _ASPECTS.items() for path in paths.split()}


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """Of two manifests, as they are stored."""
    return [
        Change(what=what, message=clipped(printable(message), _LONGEST_MESSAGE))
        for what, message in _differences(Manifest.model_validate(old), Manifest.model_validate(new))
    ]


def _differences(old: Manifest, new: Manifest) -> Iterator[tuple[Aspect, str]]:
    if old.task != new.task:
        yield "task", f"The task changes from {old.task} to {new.task}."
    if old.names != new.names:
        yield "classes", _class_change(old.names, new.names)
    sides: tuple[Aspect, ...] = ("inputs", "outputs")
    for side in sides:
        before, after = (", ".join(map(_tensor, getattr(manifest, side))) for manifest in (old, new))
        if before != after:
            yield side, f"The {side} change from {before} to {after}."
    if old.task != new.task:  # the settings of two tasks do not compare
        return
    changed = defaultdict[Aspect, list[str]](list)
    if old.head_plan and not new.head_plan:
        changed["thresholds"].append("Requests can no longer loosen the thresholds.")
    for path, was, will_be in _changed(_settings(old), _settings(new)):
        aspect = _ASPECT_OF.get(path) or _ASPECT_OF.get(path.partition(".")[0], "other")
        changed[aspect].append(f"{path.rpartition('.')[2]} changes from {_value(was)} to {_value(will_be)}.")
    for aspect, sentences in changed.items():
        yield aspect, " ".join(sentences)


def _settings(manifest: Manifest) -> dict[str, Any]:
    fields = manifest.model_dump(mode="json")
    fields["options"]["rect"] = bool(manifest.options.rect)  # it is `None` in older manifests
    return fields


def _changed(
    old: Mapping[str, Any], new: Mapping[str, Any], within: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if (path := within + key) in UNCOMPARED or before == after:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changed(before, after, f"{path}.")
        else:
            yield path, before, after


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "set"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _class_change(old: Sequence[str], new: Sequence[str]) -> str:
    moved = [
        f"label {label} from {_class(before)} to {_class(after)}"
        for label, (before, after) in enumerate(zip_longest(old, new))
        if before != after
    ]
    more = f", and {len(moved) - _MOST_CLASSES_SHOWN} more" * (len(moved) > _MOST_CLASSES_SHOWN)
    count = f" from {len(old)} to {len(new)}" * (len(old) != len(new))
    return f"The classes change{count}: {', '.join(moved[:_MOST_CLASSES_SHOWN])}{more}."


def _class(name: str | None) -> str:
    return "nothing" if name is None else repr(name)


def _tensor(info: TensorInfo) -> str:
    ranges = zip(info.min_shape, info.max_shape, strict=True)
    shape = "x".join(str(low) if low == high else f"{low}..{high}" for low, high in ranges)
    return f"{info.name!r} ({info.dtype} {shape or 'scalar'})"
