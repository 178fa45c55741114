"""How far each kind of arithmetic may stray from its reference."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    rms: float
    peak: float
    """Tensor errors, as shares of the reference tensor's spread."""
    score: float
    iou: float
    unmatched: float
    tie: float
    """Two values are nearly tied if they differ by less than this share of their size."""


TOLERANCES = {
    "fp32": Tolerance(rms=1e-3, peak=1e-2, score=0.002, iou=0.99, unmatched=0.01, tie=1e-5),
    "tf32": Tolerance(rms=1e-2, peak=0.5, score=0.02, iou=0.95, unmatched=0.05, tie=2e-3),
    "fp16": Tolerance(rms=3e-2, peak=1.0, score=0.02, iou=0.95, unmatched=0.05, tie=4e-3),
    # Against the quantised graph. FP16 tips some values over to the next 8-bit level, which tips more in the
    # next layer. `verify` raises these limits for a model whose own rounding noise is larger.
    "int8": Tolerance(rms=3e-2, peak=1.0, score=0.1, iou=0.9, unmatched=0.2, tie=4e-3),
    "fp8": Tolerance(rms=3e-2, peak=1.0, score=0.15, iou=0.9, unmatched=0.2, tie=4e-3),
}
