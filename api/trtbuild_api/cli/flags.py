"""The arguments and flags that several commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

threshold = partial(typer.Option, rich_help_panel="Thresholds (default: as built)")
_tiles = partial(typer.Option, rich_help_panel="Large images")
BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder or zip.")]
Device = Annotated[str, typer.Option(envvar="TRTBUILD_DEVICE", help="auto, cuda, cuda:N or cpu.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Size = Annotated[str | None, typer.Option(help="Another input size, for a dynamic engine.")]
Weights = Annotated[Path | None, typer.Option(help="The tensors for graph JSON.")]
Iou = Annotated[float | None, threshold(help="Suppress a box that overlaps a better one above this.")]
MaxDet = Annotated[int | None, threshold(help="Most detections for one image.")]
Agnostic = Annotated[bool | None, threshold(help="Suppress across classes.")]
Tile = Annotated[str | None, _tiles(metavar="SIZE", help="Also run on tiles of this size, such as 640.")]
Overlap = Annotated[
    float | None, _tiles(help="The share of a tile that the next one repeats.", show_default="0.2")
]
