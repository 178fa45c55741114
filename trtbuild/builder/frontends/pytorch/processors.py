"""How one of transformers' image processors prepares an image, as the fields of a `Preprocess`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from transformers.models.auto import image_processing_auto

from trtbuild.builder.frontends.pytorch.comparison import Processor
from trtbuild.builder.frontends.pytorch.files import PROCESSOR
from trtbuild.builder.frontends.pytorch.references import plain_name
from trtbuild.builder.passes.sizes import Size
from trtbuild.core.errors import InputError

_KNOWN: Any = image_processing_auto
_CONVNEXT_STRETCHES_FROM = 384
_THRESHOLDS = {"threshold": "conf", "top_k": "max_det"}
_YOLOS_STEP = 16
_LONGEST = 4  # times the shorter side, for a processor that sets no limit
_LONGEST_OF_DPT = 2  # attention's memory grows with the fourth power of this


def read_processor(family: str, stored: Mapping[str, Any] | None) -> tuple[dict[str, Any], Processor]:
    """The fields of a `Description` that it decides, and the processor itself, without its padding."""
    processor = _processor(family, stored or {})
    name, (fields, size) = type(processor).__name__, _geometry(processor)
    fields |= _colours(processor) | {"floor_crop": True, "antialias": not name.startswith("RfDetr")}
    assumptions = [f"The folder has no {PROCESSOR}, so images are prepared with {name}'s defaults."] * (
        stored is None
    )
    if fields["fit"] == "proportional":  # for a user who sets fit=pad
        fields["fill"] = round(255 * float(np.clip(np.mean(fields["mean"]), 0, 1)))
    pad = processor.pad_size if getattr(processor, "do_pad", False) else None
    unpadded = {"do_pad": False} if pad else {}
    described = {
        "preparation": fields,
        "size": size,
        "canvas": pad and (pad["height"], pad["width"]),
        "thresholds": _thresholds(processor),
        "assumptions": tuple(assumptions),
    }
    largest = (fields["edges"][1],) * 2 if "edges" in fields else size
    return described, Processor(
        name, largest, lambda x: processor(x, return_tensors="np", **unpadded)["pixel_values"][0]
    )


def _thresholds(processor: Any) -> dict[str, Any]:
    finish = getattr(processor, "post_process_object_detection", None)
    own = inspect.signature(finish).parameters if finish else {}
    return {
        ours: own[x].default for x, ours in _THRESHOLDS.items() if x in own and own[x].default is not None
    }


def _processor(family: str, stored: Mapping[str, Any]) -> Any:
    name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    name = name or next(iter(_KNOWN.IMAGE_PROCESSOR_MAPPING_NAMES.get(family, {}).values()), None)
    if not name:
        raise InputError(
            f"Nothing says how a {family} model takes images. Add its {PROCESSOR} to the folder."
        )
    name = plain_name(name, f"The image_processor_type in {PROCESSOR}")
    name = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    if "ImageProcessor" not in name or "Auto" in name or "Timm" in name or stored.get("auto_map"):
        raise InputError(
            f"{PROCESSOR} names {name}, or code of its own. Only transformers' processors are read."
        )
    if (known := _KNOWN.get_image_processor_class_from_name(name)) is None:
        raise InputError(f"{PROCESSOR} names {name}, which transformers does not have. Upgrade it.")
    return known.from_dict(dict(stored))


def _geometry(processor: Any) -> tuple[dict[str, Any], Size]:
    size, resample = processor.size, processor.resample
    method = Image.Resampling(resample).name if isinstance(resample, int) else resample.name
    fields: dict[str, Any] = {"interpolation": method.lower()}
    short, share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    if type(processor).__name__.startswith("Levit") and short:
        share = 224 / 256
    whole = (size.get("height") or short, size.get("width") or short)
    if getattr(processor, "do_center_crop", False):
        crop = processor.crop_size["height"], processor.crop_size["width"]
        zoom = [max(int(side / (share or 1)) / kept, 1) for side, kept in zip(whole, crop, strict=True)]
        return fields | {"fit": "crop" if short else "stretch", "zoom": zoom}, crop
    if share and short and short < _CONVNEXT_STRETCHES_FROM:
        return fields | {"fit": "crop", "zoom": [int(short / share) / short] * 2}, whole
    if getattr(processor, "keep_aspect_ratio", False) and whole[0] == whole[1]:
        edges = whole[0], _LONGEST_OF_DPT * whole[0], processor.ensure_multiple_of
        return fields | {"fit": "proportional", "edges": edges, "least_scaling": True}, whole
    if share or size.get("height"):
        return fields | {"fit": "stretch"}, whole
    fields["fit"], long = "proportional", size.get("longest_edge")
    if not (side := short or long):
        return fields, (size["max_height"], size["max_width"])
    step = _YOLOS_STEP if type(processor).__name__.startswith("Yolos") else 1
    return fields | {"edges": (side, long or _LONGEST * side, step)}, (side, side)


def _colours(processor: Any) -> dict[str, Any]:
    """As (pixel / 255 - mean) / deviation, whatever the processor's own factor."""
    gain = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean = np.add(mean, 1) if getattr(processor, "rescale_offset", False) else mean
    if getattr(processor, "include_top", False):  # EfficientNet divides twice
        deviation = np.multiply(deviation, processor.image_std)
    return {
        "channels": "BGR" if getattr(processor, "do_flip_channel_order", False) else "RGB",
        "mean": (np.broadcast_to(mean, 3) / gain).round(9).tolist(),
        "deviation": (np.broadcast_to(deviation, 3) / gain).round(9).tolist(),
    }
