"""transformers' models that take an image. The library gets a cleaned config and tensors, and no path."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from torch.nn import functional
from transformers.models.auto import modeling_auto

from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.pytorch.files import Tensors
from trtbuild.builder.frontends.pytorch.loading import Loaded, as_torch, refuse_misfit
from trtbuild.builder.frontends.pytorch.processors import read_processor
from trtbuild.builder.frontends.pytorch.references import plain_arguments, plain_name
from trtbuild.core.errors import InputError

# detr scores by a softmax with a class for no object, and rtdetr by a sigmoid for each class.
DETECTORS = {
    "detr": "detr", "table-transformer": "detr", "yolos": "detr",
    "conditional_detr": "rtdetr", "d_fine": "rtdetr", "dab-detr": "rtdetr", "deformable_detr": "rtdetr",
    "deimv2": "rtdetr", "lw_detr": "rtdetr", "rf_detr": "rtdetr", "rt_detr": "rtdetr", "rt_detr_v2": "rtdetr",
}  # fmt: skip
_BACKBONES: Mapping[str, Any] = {
    **modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
    "clip": "CLIPModel",
    "clip_vision_model": ("CLIPVisionModel", "CLIPVisionModelWithProjection"),
    "siglip": "SiglipModel",
}
_KINDS: dict[str, tuple[Mapping[str, Any], str]] = {
    "classifier": (modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, "logits"),
    "semantic": (modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES, "logits"),
    "depth": (modeling_auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES, "predicted_depth"),
    "embedding": (_BACKBONES, "pooler_output"),
}
"""For each head format: its classes by model type, and the output to take."""
_REFUSED = {
    "auto_map": "names code of its own, which is never run. If you trust it, load the model in Python and build that",
    "quantization_config": "is for quantised weights. Give the FP32, FP16 or BF16 model",
}
# They choose kernels, which can come from the hub, or other files.
_DROPPED = (
    "attn_implementation", "experts_implementation", "fusion_config", "kernel_config", "name_or_path",
    "transformers_weights", "use_pretrained_backbone",
)  # fmt: skip
# They give boxes as shares of what a mask leaves. The others see no mask, and give shares of all their input.
_MASKED = (
    "conditional_detr",
    "dab-detr",
    "deformable_detr",
    "detr",
    "lw_detr",
    "rf_detr",
    "table-transformer",
)


class _Outputs(torch.nn.Module):
    """Pads to `canvas`, if the processor does. That is after normalising, which a fill of bytes cannot imitate."""

    def __init__(self, model: Any, outputs: tuple[str, ...], canvas: tuple[int, int] | None) -> None:
        super().__init__()
        self.model, self.outputs, self.canvas = model, outputs, canvas

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = {"pixel_values": images}
        if self.canvas:
            margins = (0, self.canvas[1] - images.shape[3], 0, self.canvas[0] - images.shape[2])
            inputs["pixel_values"], mask = (
                functional.pad(x, margins) for x in (images, torch.ones_like(images[:, 0]))
            )
            if self.model.config.model_type in _MASKED:
                inputs["pixel_mask"] = mask.long()
        with _open_sizes(self.model):
            found = dict(getattr(self.model, "get_image_features", self.model)(**inputs, return_dict=True))
        if self.outputs == ("pooler_output",):
            return (_vector(self.model, found),)
        if self.canvas and "pred_boxes" in found and "pixel_mask" not in inputs:
            shares = torch.stack([mask[:, 0].mean(1), mask[:, :, 0].mean(1)] * 2, dim=1)
            found["pred_boxes"] = found["pred_boxes"] / shares[:, None]
        return tuple(found[name] for name in self.outputs)


class _TorchWithOpenSizes:
    """torch, but for two functions that would fix the sizes of Deformable DETR's maps in the export."""

    as_tensor = staticmethod(torch.tensor)

    @staticmethod
    def linspace(start: Any, _end: Any, steps: Any, **keywords: Any) -> Any:
        """That model's steps are all 1."""
        return torch.arange(steps, **keywords) + start

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


# For each model whose code would fix a size in the export: a name in its module, and what stands in for it.
_OPEN_SIZES = {"depth_anything": ("int", torch.sym_int), "deformable_detr": ("torch", _TorchWithOpenSizes())}


def _open_sizes(model: Any) -> AbstractContextManager[object]:
    if (patch := _OPEN_SIZES.get(model.config.model_type)) is None:
        return nullcontext()
    return mock.patch(f"{type(model).__module__}.{patch[0]}", patch[1])


def _vector(model: Any, found: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The projection or the pooled output. Without either, the class token or the mean of the last map."""
    if (pooled := found.get("image_embeds", found.get("pooler_output"))) is not None:
        return pooled.flatten(1)
    if (last := found["last_hidden_state"]).ndim == 4:
        return last.mean((2, 3))
    return last[:, 0] if any("cls_token" in name for name, _ in model.named_parameters()) else last.mean(1)


def from_config(
    stored: Mapping[str, Any], processor: Mapping[str, Any] | None, tensors: Tensors, embeds: bool
) -> Loaded:
    family = plain_name(stored.get("model_type"), "The model_type in config.json")
    settings = _cleaned(stored)
    kind, architecture = _architecture(family, stored, embeds)
    with _offline_and_quiet():
        config: Any = transformers.CONFIG_MAPPING[family].from_dict(settings)
        model, report = architecture.from_pretrained(
            None,
            config=config,
            state_dict=as_torch(tensors),
            dtype=torch.float32,
            attn_implementation="eager",
            ignore_mismatched_sizes=True,  # so that they are listed below
            output_loading_info=True,
        )
        name, missing = type(model).__name__, sorted(report["missing_keys"])
        if kind == "embedding" and missing and all(key.startswith("pooler.") for key in missing):
            model.pooler, missing = None, []  # it was never trained
        refuse_misfit(
            name,
            [f"{key} is missing" for key in missing]
            + [f"{key} is {list(a)}, not {list(b)}" for key, a, b in sorted(report["mismatched_keys"])],
        )
        described, own = read_processor(family, processor)
    if unused := sorted(key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked")):
        described["assumptions"] += (
            f"{name} has no use for {len(unused)} of the tensors, such as {unused[0][:120]}.",
        )
    outputs = ("logits", "pred_boxes") if family in DETECTORS else (_KINDS[kind][1],)
    names = tuple(str(config.id2label.get(index, index)) for index in range(config.num_labels))
    if kind == "depth":
        described["preparation"]["upsampling"] = "bicubic"
    description = Description(
        kind=kind,
        names=names if "logits" in outputs else None,
        sigmoid=config.problem_type == "multi_label_classification" or config.num_labels == 1,
        **described,
    )
    return Loaded(_Outputs(model, outputs, description.canvas), outputs, description, own)


def _architecture(family: str, stored: Mapping[str, Any], embeds: bool) -> tuple[str, Any]:
    """Its head format and its class. `embeds` takes the backbone of a model that has a head."""
    saved_as = str(next(iter(stored.get("architectures") or ()), ""))
    if family in DETECTORS and family in transformers.CONFIG_MAPPING and "Segmentation" not in saved_as:
        return DETECTORS[family], transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING[
            transformers.CONFIG_MAPPING[family]
        ]
    found = {}
    for kind, (table, _) in _KINDS.items():
        known = table.get(family, ())
        choices = [known] if isinstance(known, str) else list(known)
        if saved_as in choices or (
            choices and (not saved_as or (kind == "classifier" and "ForImageClassification" in saved_as))
        ):
            found[kind] = saved_as if saved_as in choices else choices[0]
    if embeds and "embedding" not in found and family in _BACKBONES:
        found["embedding"] = (
            _BACKBONES[family] if isinstance(_BACKBONES[family], str) else _BACKBONES[family][0]
        )
    if kind := "embedding" if embeds and "embedding" in found else next(iter(found), ""):
        return kind, getattr(transformers, found[kind])
    raise InputError(
        f"This is {saved_as[:80] or 'a model'} of type {family}. From a folder, trtbuild builds the image "
        f"classifiers, backbones, semantic and depth models of transformers {transformers.__version__}, and its "
        f"{', '.join(DETECTORS)} detectors. {'For its backbone, set head=embedding. ' * (family in _BACKBONES)}"
        'Load any other in Python: trtbuild.build(module, shapes="pixel_values:1x3x224x224").'
    )


def _cleaned(settings: Any) -> Any:
    """At every depth, because a backbone has a config of its own."""
    if isinstance(settings, list):
        return list(map(_cleaned, settings))
    if not isinstance(settings, Mapping):
        return settings
    for key, reason in _REFUSED.items():
        if settings.get(key):
            raise InputError(f"config.json has {key}, so it {reason}.")
    kept = {
        key: value if key in ("id2label", "label2id") else _cleaned(value)
        for key, value in settings.items()
        if not key.startswith("_") and key not in _DROPPED
    }
    for key in {"model_args", "backbone_kwargs"} & kept.keys():
        plain_arguments(kept[key], f"{key} in config.json")
    if kept.get("backbone_config"):
        kept.pop("backbone", None)
    for key in ("architecture", "backbone"):
        if kept.get(key) is not None:
            plain_name(kept[key], f"The {key} in config.json")
    if kept.get("backbone") and (arguments := kept.get("backbone_kwargs")):
        # Given these, transformers would ask the hub whether the name is one of its repositories.
        del kept["backbone_kwargs"]
        kept["backbone_config"] = {
            "model_type": "timm_backbone",
            "backbone": kept.pop("backbone"),
            **{key: arguments[key] for key in ("out_indices", "output_stride") if key in arguments},
        }
    return kept


@contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Some configs have a hub repository as a default. What the library would log is reported by the caller."""
    hub, logs = huggingface_hub.constants, transformers.utils.logging
    offline, verbosity = hub.HF_HUB_OFFLINE, logs.get_verbosity()
    hook = logs.set_tqdm_hook(
        lambda bar, arguments, keywords: bar(*arguments, **keywords | {"disable": True})
    )
    hub.HF_HUB_OFFLINE = True
    logs.set_verbosity(logs.ERROR)
    try:
        yield
    finally:
        hub.HF_HUB_OFFLINE = offline
        logs.set_verbosity(verbosity)
        logs.set_tqdm_hook(hook)
