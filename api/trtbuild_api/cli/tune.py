"""`trtbuild tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import trtbuild
from trtbuild.builder.stages import TUNING_MINUTES
from trtbuild.core.bundle.files import check_destination
from trtbuild.core.bundle.options import DEFAULT_MIN_AGREEMENT
from trtbuild_api.cli.flags import BundlePath
from trtbuild_api.cli.progress import show_progress
from trtbuild_api.cli.reports import (
    note_rows,
    quantization_rows,
    tuning_rows,
    tuning_table,
    verification_rows,
)
from trtbuild_api.output import say, tell


def tune(
    bundle: BundlePath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The tuned bundle's folder. Default: BUNDLE itself.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(help="Images, or .npy or .npz tensors, to verify on: a folder, a zip or a file."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="Try no more variants after this long.")] = TUNING_MINUTES,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="int8|fp8", help="Also try this precision. Give it twice for both."),
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(help="How well 8 bits must agree with FP32.", show_default=str(DEFAULT_MIN_AGREEMENT)),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show TensorRT's log.")] = False,
) -> None:
    """Make a bundle faster on this GPU.

    It builds variants, times them against the present plan, and keeps the fastest that verifies.
    For example: trtbuild tune best.trt --calibration photos/
    """
    if output is None and bundle.is_file():
        raise trtbuild.InputError(
            f"{bundle} is not a bundle's folder. Say where the tuned bundle goes with -o."
        )
    opened, output = trtbuild.Bundle.open(bundle), check_destination(output or bundle)
    precisions: Any = allow or ()
    with show_progress(verbose=verbose):
        tuned = trtbuild.tune(
            opened,
            calibration=calibration or None,
            minutes=minutes,
            allow=precisions,
            min_agreement=min_agreement,
        )
    manifest = tuned.manifest
    for line in tuning_table(manifest):
        say(line)
    tuned.save(output)
    for rows in (tuning_rows, quantization_rows, verification_rows, note_rows):
        for heading, text in rows(manifest):
            tell(f"{heading}: {text}")
