"""What a build does about INT8 and FP8: check the request, find the scales, and say what came of it."""

from collections.abc import Iterator

from trtbuild.core.bundle.manifest import Manifest, Quantization
from trtbuild.core.bundle.options import DEFAULT_MIN_AGREEMENT, BuildOptions
from trtbuild.core.errors import InputError

_ENOUGH_RESULTS = 200


def resolve_budget(
    options: BuildOptions, old: Manifest | None, has_calibration: bool
) -> tuple[float | None, Quantization | None]:
    """`min_agreement`, and the scales of the bundle being rebuilt if there are no images to find new ones."""
    precision = options.precision
    if not options.is_quantized:
        if options.min_agreement is not None:
            raise InputError(
                f"min_agreement is for int8 and fp8, and precision is {precision}. Leave it out."
            )
        return None, None
    minimum = DEFAULT_MIN_AGREEMENT if options.min_agreement is None else options.min_agreement
    if has_calibration:
        return minimum, None
    if old is None or old.quantization is None or old.options.precision != precision:
        raise InputError(
            f"precision={precision} needs calibration: a folder or a zip of images, or of tensors, like those that "
            "the engine will see. 32 or more is best, and they need no labels."
        )
    if minimum != old.options.min_agreement:
        raise InputError(
            f"The bundle's scales are for min_agreement={old.options.min_agreement}. "
            "To change it, give calibration images."
        )
    return minimum, old.quantization


def caveats(quantization: Quantization, options: BuildOptions) -> Iterator[str]:
    results = (
        f"{quantization.held_out_results} result(s) in {quantization.held_out_images} held-out sample(s)"
    )
    if quantization.agreement is None:
        yield (
            "Agreement is inconclusive: the FP32 model found nothing in the held-out images, so "
            "min_agreement was not checked. Give calibration images of your objects."
        )
    elif quantization.held_out_results < _ENOUGH_RESULTS:
        yield f"Agreement rests on {results}, so it is rough. More calibration samples make it firmer."
    if quantization.size and options.size != quantization.size:
        height, width = quantization.size
        yield f"The scales and the agreement are from a build of size {height}x{width}."
