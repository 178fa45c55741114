"""`trtbuild build`, whose flags are the fields of `BuildOptions`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

import trtbuild
from trtbuild import BuildOptions
from trtbuild.core.bundle.files import check_destination
from trtbuild_api.cli.flags import Weights
from trtbuild_api.cli.progress import show_progress
from trtbuild_api.cli.reports import (
    note_rows,
    patch_rows,
    quantization_rows,
    tuning_rows,
    tuning_table,
    verification_rows,
)
from trtbuild_api.output import say, tell

_MOST_CHOICES_WIDTH = 60
_SCHEMAS = BuildOptions.model_json_schema()["properties"]
_PANELS = {
    "Detection": ("conf", "iou", "max_det", "max_candidates", "agnostic", "multi_label", "nms"),
    "Preparing images for ONNX and PyTorch": ("fit", "channels", "divide_by", "mean", "std"),
}


def build(
    model: Annotated[
        Path,
        typer.Argument(
            help="A checkpoint, a state dict, graph JSON, ONNX, a Hugging Face or timm folder, a frozen "
            "TensorFlow graph, or a bundle."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The bundle's folder. Default: MODEL.trt here.")
    ] = None,
    weights: Weights = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(
            help="Images, or .npy or .npz tensors, to verify on and to calibrate: a folder, a zip or a file."
        ),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show TensorRT's log.")] = False,
    **options: Any,
) -> None:
    """Build an engine, verify it, and save it as a bundle.

    For example: trtbuild build best.pt -o best.trt --calibration photos/
    """
    if output is None:
        output = Path(f"{model.stem}.trt")
        if output.resolve() == model.resolve():
            raise trtbuild.InputError(
                f"Say where the new bundle goes with -o. To replace this one, use -o {model}."
            )
    check_destination(output)
    with show_progress(verbose=verbose):
        bundle = trtbuild.build(model, weights=weights, calibration=calibration or None, **options)
    bundle.save(output)
    manifest = bundle.manifest
    rows = *quantization_rows(manifest), *patch_rows(manifest.patches), *verification_rows(manifest)
    for line in tuning_table(manifest):
        tell(line)
    for heading, text in (*tuning_rows(manifest), *rows, *note_rows(manifest)):
        tell(f"{heading}: {text}")
    say(str(output))


def _panel(name: str) -> str:
    return next((panel for panel, names in _PANELS.items() if name in names), "Build options")


def _flag(name: str) -> inspect.Parameter:
    """Every flag defaults to `None`, so that `BuildOptions` alone holds the defaults and the checks."""
    field = BuildOptions.model_fields[name]
    choices = "|".join(_SCHEMAS[name].get("anyOf", [_SCHEMAS[name]])[0].get("enum", ())) or None
    shown = False if field.default is None else str(field.default).lower()
    text = field.description
    if choices and len(choices) > _MOST_CHOICES_WIDTH:  # a flag's own line cannot wrap
        text, choices = f"{text} One of {choices.replace('|', ', ')}.", "NAME"
    option = typer.Option(help=text, metavar=choices, show_default=shown, rich_help_panel=_panel(name))
    kind = bool if field.annotation in (bool, bool | None) else str
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


_parameters = [
    *list(inspect.signature(build).parameters.values())[:-1],
    *map(_flag, BuildOptions.model_fields),
]
build.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
build.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
