"""Where FP16 first goes wrong: TensorRT's network runs on the CPU twice, with and without its rounding."""

from collections.abc import Iterable

import torch

from trtbuild.builder.reference.network.readback import EvaluationError, ReadBack, evaluable_part
from trtbuild.builder.reference.network.record import Layer, NetworkRecord, UnknownLayerError
from trtbuild.runtime.selfcheck.compare import Outputs
from trtbuild.runtime.selfcheck.tolerances import TOLERANCES

_PRODUCTS = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")
_NONE = (
    "No layer diverges when TensorRT's network is rounded to FP16 on the CPU, so either many small errors add up, "
    "or the fault is not rounding."
)


def first_divergence(network: NetworkRecord, cases: Iterable[Outputs]) -> str:
    """A sentence for an error. Layers that cannot be evaluated, such as a plugin's, are left out."""
    try:
        run = ReadBack(evaluable_part(network))
        for inputs in cases:
            steps = zip(run.trace(inputs), run.trace(inputs, rounds=False), strict=True)
            for (layer, rounded), (_, exact) in steps:
                faults = (_fault(layer, *pair) for pair in zip(rounded, exact, strict=True))
                if fault := next(filter(None, faults), None):
                    return f"The first layer that diverges in FP16 is {layer.name} ({layer.kind.lower()}): {fault}."
    except (UnknownLayerError, EvaluationError) as error:
        return f"The layer that diverges could not be found: {error}."
    return _NONE


def _fault(layer: Layer, rounded: torch.Tensor, exact: torch.Tensor) -> str | None:
    if not exact.is_floating_point() or not exact.numel() or rounded.shape != exact.shape:
        return None
    finite = exact.isfinite()
    if layer.kind in _PRODUCTS and not finite.all():
        return "its weights or its input are beyond FP16's range"
    found, truth = rounded.float()[finite], exact[finite]
    if not found.isfinite().all():
        return f"it overflows, with values up to {float(truth.abs().max()):.3g}"
    if not truth.numel():
        return None
    spread = max(float(truth.std(correction=0)), 0.05 * float(truth.abs().max()), 1e-6)
    error, limit = float((found - truth).square().mean().sqrt()) / spread, TOLERANCES["fp16"].rms
    return f"RMS error / spread is {error:.3g}, over {limit:g}" if error > limit else None
