"""What a build does about INT8 and FP8: check the request, find the scales, and say what came of it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtbuild.bundle.files import Bundle, is_bundle, read_manifest
from trtbuild.bundle.manifest import Manifest, Quantization
from trtbuild.bundle.options import DEFAULT_MIN_AGREEMENT, BuildOptions
from trtbuild.errors import InputError
from trtbuild.frontends.read import ModelInput
from trtbuild.frontends.resolve import Source

_ENOUGH_RESULTS = 200


def resolve_budget(
    model: ModelInput, source: Source, given: BuildOptions, calibration: Any
) -> tuple[float | None, Quantization | None]:
    """`min_agreement`, and the scales of the bundle being rebuilt if there are no images to find new ones."""
    precision = source.options.precision
    if not source.options.is_quantized:
        if given.min_agreement is not None:
            raise InputError(
                f"min_agreement is for int8 and fp8, and precision is {precision}. Leave it out."
            )
        return None, None
    if source.letterbox is None:
        raise InputError(
            f"precision={precision} is calibrated on images, and this graph has no Detect, so it takes none. "
            "Use precision=fp16."
        )
    minimum = DEFAULT_MIN_AGREEMENT if source.options.min_agreement is None else source.options.min_agreement
    if calibration is not None:
        return minimum, None
    old = rebuilt_manifest(model)
    if old is None or old.quantization is None or old.options.precision != precision:
        raise InputError(
            f"precision={precision} needs calibration: a folder or a zip of images like those that the engine "
            "will see. 32 or more is best, and they need no labels."
        )
    if minimum != old.options.min_agreement:
        raise InputError(
            f"The bundle's scales are for min_agreement={old.options.min_agreement}. "
            "To change it, give calibration images."
        )
    return minimum, old.quantization


def rebuilt_manifest(model: ModelInput) -> Manifest | None:
    if isinstance(model, str | os.PathLike) and is_bundle(Path(model)):
        return read_manifest(Path(model))
    return model.manifest if isinstance(model, Bundle) else None


def caveats(quantization: Quantization, options: BuildOptions) -> Iterator[str]:
    results = f"{quantization.held_out_results} result(s) in {quantization.held_out_images} held-out image(s)"
    if quantization.agreement is None:
        yield (
            "Agreement is inconclusive: the FP32 model found nothing in the held-out images, so "
            "min_agreement was not checked. Give calibration images of your objects."
        )
    elif quantization.held_out_results < _ENOUGH_RESULTS:
        yield f"Agreement rests on {results}, so it is rough. More calibration images make it firmer."
    if options.size != quantization.size:
        height, width = quantization.size
        yield f"The scales and the agreement are from a build of size {height}x{width}."
