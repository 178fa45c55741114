"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

THRESHOLDS, _TILES = "Thresholds (default: as built)", "Large images"
BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder or zip.")]
Device = Annotated[str, typer.Option(envvar="TRTBUILD_DEVICE", help="auto, cuda, cuda:N or cpu.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Size = Annotated[str | None, typer.Option(help="Another input size, for a dynamic engine.")]
Weights = Annotated[Path | None, typer.Option(help="The tensors for graph JSON.")]
Iou = Annotated[
    float | None,
    typer.Option(help="Suppress a box that overlaps a better one above this.", rich_help_panel=THRESHOLDS),
]
MaxDet = Annotated[
    int | None, typer.Option(help="Most detections for one image.", rich_help_panel=THRESHOLDS)
]
Agnostic = Annotated[bool | None, typer.Option(help="Suppress across classes.", rich_help_panel=THRESHOLDS)]
Tile = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Also run on tiles of this size, such as 640.", rich_help_panel=_TILES),
]
Overlap = Annotated[
    float | None,
    typer.Option(
        help="The share of a tile that the next one repeats.", show_default="0.2", rich_help_panel=_TILES
    ),
]
