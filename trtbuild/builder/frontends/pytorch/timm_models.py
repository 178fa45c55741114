"""timm's classifiers and backbones, from a folder's config or from an architecture's name."""

import math
from collections.abc import Mapping
from typing import Any, cast

import timm
from timm.data import create_transform, resolve_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

from trtbuild.builder.architectures.module import unwrappings
from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.pytorch.comparison import Processor
from trtbuild.builder.frontends.pytorch.files import Tensors
from trtbuild.builder.frontends.pytorch.loading import Loaded, load_weights
from trtbuild.builder.frontends.pytorch.references import plain_arguments, plain_name
from trtbuild.builder.passes.sizes import Size
from trtbuild.core.errors import InputError
from trtbuild.core.heads.format import IMAGENET

_CROP_SHARE = 0.875
_FITS = {"center": "crop", "squash": "stretch"}


def model_names() -> list[str]:
    return list(timm.list_models())


def has_model(name: str) -> bool:
    return bool(timm.is_model(name))


def from_config(config: Mapping[str, Any], tensors: Tensors, size: Size | None, embeds: bool) -> Loaded:
    name = plain_name(config.get("architecture"), "The architecture in config.json")
    arguments = plain_arguments(config.get("model_args"), "model_args in config.json")
    settings = config.get("pretrained_cfg") or config  # early configs are flat
    names = config.get("label_names") or settings.get("label_names") or settings.get("labels")
    if id2label := config.get("id2label"):  # saved by transformers' wrapper
        names = [id2label[str(index)] for index in range(len(id2label))]
    unwrapped = {key.removeprefix("timm_model."): x for key, x in tensors.items()}
    loaded = from_name(name, unwrapped, size, embeds, arguments, settings, names)
    if config.get("problem_type") == "multi_label_classification":
        return loaded._replace(description=loaded.description.model_copy(update={"sigmoid": True}))
    return loaded


def from_name(
    name: str,
    tensors: Tensors,
    size: Size | None,
    embeds: bool = False,
    arguments: Mapping[str, Any] = {},
    own: Mapping[str, Any] = {},
    names: Any = None,
) -> Loaded:
    """A folder's config gives the rest: the constructor's `arguments`, its `own` settings and the classes' `names`."""
    if not has_model(name):
        raise InputError(
            f"timm {timm.__version__} has no architecture {name!r}. Check the name, or upgrade timm."
        )
    usual: Any = timm.get_pretrained_cfg(name)
    settings = {**(usual.to_dict() if usual else {}), **own}
    trained_size = tuple(settings.get("input_size", (3, 224, 224))[1:])
    classes = _classes(settings.get("classifier"), tensors) or 0
    built = size or trained_size
    if settings.get("fixed_input_size") and not (usual and built == usual.input_size[1:]):
        arguments = {"img_size": built, **arguments}
    arguments = {**arguments, "num_classes": classes, "pretrained": False, "exportable": True}
    module = timm.create_model(name, **arguments)
    load_weights(module, tensors, f"timm's {name}")
    if embeds and classes:
        cast(Any, module).reset_classifier(classes := 0)
    assumptions = []
    if not own:
        assumptions.append(
            f"A state dict does not say how it takes images. They are prepared as for timm's {name}."
            f"{settings.get('tag', '')}. If training differed, set fit, mean and std."
        )
    elif classes and not names and (subset := infer_imagenet_subset({"num_classes": classes})):
        info = ImageNetInfo(subset)
        names = [info.index_to_description(index) for index in range(classes)]
        assumptions.append(
            f"The config has no class names. As timm does, {classes} are taken for ImageNet's."
        )
    description = Description(
        kind="classifier" if classes else "embedding",
        preparation=_preparation(settings, built),
        names=names if classes else None,
        size=trained_size,
        assumptions=tuple(assumptions),
    )
    shaped = {"input_size": (3, *built), "crop_pct": settings.get("crop_pct") or _CROP_SHARE}
    steps = create_transform(**resolve_data_config(shaped, pretrained_cfg=settings))
    return Loaded(
        module,
        ("logits" if classes else "embedding",),
        description,
        Processor("timm's transform", (built[0], built[1]), steps),
    )


def _classes(classifier: Any, tensors: Tensors) -> int | None:
    layer = classifier[0] if isinstance(classifier, list | tuple) else classifier
    return next((len(x[key]) for x in unwrappings(tensors) if (key := f"{layer}.weight") in x), None)


def _preparation(settings: Mapping[str, Any], size: tuple[int, ...]) -> dict[str, Any]:
    if (mode := settings.get("crop_mode") or "center") not in _FITS:
        raise InputError(f"The config's crop_mode is {mode!r:.40}, and trtbuild has {' and '.join(_FITS)}.")
    share = settings.get("crop_pct") or _CROP_SHARE
    return {
        "fit": "cover" if mode == "center" and size[0] != size[1] else _FITS[mode],
        "zoom": [math.floor(side / share) / side for side in size],
        "interpolation": settings.get("interpolation", "bicubic"),
        "mean": settings.get("mean", IMAGENET["mean"]),
        "deviation": settings.get("std", IMAGENET["deviation"]),
    }
