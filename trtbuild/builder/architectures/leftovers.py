"""What pruning, profiling and quantisation-aware training leave in a model, beside what it computes."""

import numpy as np

from trtbuild.builder.architectures.module import Module

_COUNTERS = ("total_ops", "total_params")  # thop's
_QUANTISERS = ("input_quantizer", "weight_quantizer", "output_quantizer", "_fake_quant", "_post_process")
_QUANTISED = ("Conv2d", "ConvTranspose2d", "Linear", "MaxPool2d", "AdaptiveAvgPool2d")


def apply_masks(root: Module) -> None:
    """`torch.nn.utils.prune` keeps each pruned tensor whole, beside its mask."""
    for tensors in (module.tensors for module in root.walk()):
        for name in [key.removesuffix("_mask") for key in tensors if key.endswith("_mask")]:
            whole = tensors.get(f"{name}_orig")
            if whole is not None and whole.shape == tensors[f"{name}_mask"].shape:
                with np.errstate(all="ignore"):  # what is not finite is reported by name later
                    tensors[name] = tensors.pop(f"{name}_orig") * tensors.pop(f"{name}_mask")


def drop_counters(root: Module) -> None:
    for module in root.walk():
        module.tensors = {name: x for name, x in module.tensors.items() if name not in _COUNTERS}


def drop_quantisers(root: Module) -> bool:
    """Those of ModelOpt, pytorch-quantization and `torch.ao`. Returns whether there were any."""
    found = False
    for module in list(root.walk()):
        for name, child in list(module.children.items()):
            # One that also scales its input has had the weights changed to match, so it cannot go.
            if name.endswith(_QUANTISERS) and "_pre_quant_scale" not in child.tensors:
                found = True
                del module.children[name]
        if module.kind.removeprefix("Quant") in _QUANTISED:
            module.kind = module.kind.removeprefix("Quant")
    return found
