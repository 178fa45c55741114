"""`trtbuild inspect`."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from trtbuild_api.cli.flags import AsJson, Weights
from trtbuild_api.cli.reports import manifest_rows, table, total_rows
from trtbuild_api.output import one_line, say

_to_try = partial(typer.Option, rich_help_panel="Options to try")


def inspect(
    model: Annotated[Path, typer.Argument(help="A bundle's folder or zip, a checkpoint, or a graph.")],
    as_json: AsJson = False,
    layers: Annotated[bool, typer.Option(help="Show the table of layers.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Plot memory by layer into this image file.")] = None,
    weights: Weights = None,
    patches: Annotated[str | None, _to_try(help="A grid, as 4x4.")] = None,
    patch_layers: Annotated[str | None, _to_try(help="How many layers run in patches.")] = None,
    size: Annotated[str | None, _to_try(help="640, or 384x640.")] = None,
    shapes: Annotated[str | None, _to_try(help="Input shapes, as x:1x224x224x3.")] = None,
    precision: Annotated[str | None, _to_try(help="fp32 or fp16.")] = None,
) -> None:
    """Show what is in a bundle, and what each layer costs.

    It checks the hashes, and lists each layer's shape, multiply-adds and memory.
    """
    from trtbuild.builder.tools.inspection import inspect_model

    options = {"patches": patches, "patch_layers": patch_layers, "size": size, "shapes": shapes}
    manifest, tried, analysis, notes = inspect_model(model, weights, options | {"precision": precision}, plot)
    if as_json:
        fields = manifest.model_dump(mode="json") if manifest else {}
        fields["analysis"] = analysis and analysis.model_dump(exclude=None if layers else {"layers"})
        print(json.dumps(fields, indent=2))
        return
    built = list(manifest_rows(manifest)) if manifest else []
    if manifest:
        _show(built)
        say("")
    if manifest and tried:
        _show([("Analysis", f"Not of this engine, but of a rebuild with the given {', '.join(tried)}")])
    if analysis and layers:
        say("\n".join([*table(analysis), ""]))
    totals = [*total_rows(analysis), *(("Note", x) for x in notes)] if analysis else [("Layers", notes[0])]
    _show(row for row in totals if tried or row not in built)


def _show(rows: Iterable[tuple[str, str]]) -> None:
    for heading, text in rows:
        say(f"{heading:<13} {one_line(text)}")
