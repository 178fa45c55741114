"""How one of transformers' image processors prepares an image, as the fields of a `Preprocess`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from transformers.models.auto import image_processing_auto

from trtbuild.builder.frontends.pytorch.files import PROCESSOR
from trtbuild.builder.frontends.pytorch.references import plain_name
from trtbuild.builder.passes.sizes import Size
from trtbuild.builder.samples import synthetic_images
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.images.preprocessing import preprocessed

_KNOWN: Any = image_processing_auto
_CONVNEXT_STRETCHES_FROM = 384
_MOST_LEVELS = 2  # of 255: the mean difference between two libraries' resizing is well under this


def read_processor(
    family: str, stored: Mapping[str, Any] | None
) -> tuple[dict[str, Any], Size, tuple[str, ...]]:
    """The fields, the input's size, and what was assumed."""
    processor = _processor(family, stored or {})
    fields, size = _geometry(processor)
    fields |= _colours(processor)
    assumptions = []
    if stored is None:
        assumptions.append(
            f"The folder has no {PROCESSOR}, so images are prepared with {type(processor).__name__}'s defaults."
        )
    if "fit" not in fields:
        assumptions.append(
            "transformers gives each image an input of its own proportions. An engine's input has a set size, "
            "so by default images are stretched to it. Set size to the proportions of your images."
        )
        # These models expect a mask with any padding. Padded without one, DETR loses a third of its mAP.
        fields |= {"fit": "stretch", "fill": round(255 * float(np.mean(fields["mean"])))}
    elif (levels := _difference(processor, fields, size)) > _MOST_LEVELS:
        assumptions.append(
            f"{type(processor).__name__} has a step that trtbuild lacks: on a test image, their pixels differ by "
            f"{levels:.0f} of 255 on average. Set fit, mean and std, or prepare images yourself and use infer."
        )
    return fields, size, tuple(assumptions)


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
    """There is no `fit` if the processor keeps each image's proportions."""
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
    if share or size.get("height"):
        return fields | {"fit": "stretch"}, whole
    side = short or size.get("longest_edge")
    return fields, (size.get("max_height") or side, size.get("max_width") or side)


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


def _difference(processor: Any, fields: Mapping[str, Any], size: Size) -> float:
    preprocess = Preprocess.model_validate(
        {"size": size, "stride": 1, "layout": "NCHW", "divide_by": 255, **fields}
    )
    image = synthetic_images()[0]
    ours = preprocessed([image], preprocess)[0]
    theirs = processor(Image.fromarray(image), return_tensors="np")["pixel_values"]
    if theirs.shape != ours.shape:
        return 255
    return float(np.abs(theirs - ours).mean() * np.mean(preprocess.deviation) * 255)
