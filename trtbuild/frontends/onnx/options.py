"""What each build option means for an ONNX model."""

from typing import Any

from trtbuild.bundle.options import BuildOptions
from trtbuild.errors import InputError
from trtbuild.frontends.resolve import refuse

APPLIED = (
    "precision", "size", "min_size", "max_size", "max_batch", "opt_batch", "shapes", "plugins", "flavor",
    "target", "verify",
)  # fmt: skip
REFUSED = {
    (
        "conf",
        "iou",
        "max_det",
        "max_candidates",
        "agnostic",
        "multi_label",
        "nms",
        "names",
        "family",
        "head",
    ): (
        "only for checkpoints. An ONNX engine returns the file's own tensors: for detections, build from the .pt."
    ),
    ("input", "inputs", "outputs"): (
        "an ONNX engine has the file's own inputs and outputs. To cut a model, use onnx.utils.extract_model."
    ),
    (
        "patches",
        "patch_layers",
    ): "an ONNX model goes to TensorRT's parser whole, so it cannot run in patches.",
    ("min_agreement",): "an ONNX model is not calibrated here.",
}


def refuse_inapplicable(options: BuildOptions, weights: Any) -> None:
    for names, reason in REFUSED.items():
        refuse(options, names, reason)
    if weights is not None:
        raise InputError("weights goes with graph JSON. An ONNX model holds its own: leave it out.")
