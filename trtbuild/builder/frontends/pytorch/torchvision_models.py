"""torchvision's classifiers, from an architecture's name."""

from typing import Any

import torchvision.models

from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.pytorch.comparison import Processor
from trtbuild.builder.frontends.pytorch.files import Tensors
from trtbuild.builder.frontends.pytorch.loading import Loaded, load_weights, unwrapped
from trtbuild.builder.passes.sizes import Size
from trtbuild.core.errors import InputError

# Their published weights, and so whatever was fine-tuned from them, normalise the input again inside the model.
_RENORMALISING = ("googlenet", "inception_v3")


def model_names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def has_model(name: str) -> bool:
    return name in model_names()


def from_name(name: str, tensors: Tensors, size: Size | None, embeds: bool) -> Loaded:
    if embeds:
        raise InputError(
            "head=embedding: give torchvision's module in Python, with its last layer an Identity."
        )
    arguments: dict[str, Any] = {}
    if name in _RENORMALISING:
        has_auxiliary = any("aux" in key.lower() for key in tensors)
        arguments = {"transform_input": True, "init_weights": False, "aux_logits": has_auxiliary}
    elif size and name.startswith("vit_"):
        arguments = {"image_size": size[0]}
    module = torchvision.models.get_model(name, weights=None, **arguments)
    last, usual = [(key, x) for key, x in module.state_dict().items() if key.endswith("weight")][-1]
    if (classes := len(unwrapped(tensors, module).get(last, usual))) != len(usual):
        module = torchvision.models.get_model(name, weights=None, num_classes=classes, **arguments)
    load_weights(module, tensors, f"torchvision's {name}")
    published = torchvision.models.get_model_weights(name).DEFAULT
    steps, side = published.transforms(), published.transforms().crop_size[0]
    assumption = (
        f"A state dict does not say how it takes images. They are prepared as for torchvision's {published}"
        f"{', with transform_input' * (name in _RENORMALISING)}. If training differed, set fit, mean and std."
    )
    preparation = {
        "fit": "crop",
        "zoom": [steps.resize_size[0] / side] * 2,
        "interpolation": steps.interpolation.value,
        "mean": steps.mean,
        "deviation": steps.std,
    }
    description = Description(
        kind="classifier", preparation=preparation, size=(side, side), assumptions=(assumption,)
    )
    return Loaded(
        module, ("logits",), description, Processor(f"torchvision's {published}", (side, side), steps)
    )
