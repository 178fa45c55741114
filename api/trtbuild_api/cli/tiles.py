"""The flags for tiles, which `predict` and `eval` share."""

from typing import Annotated

import typer

_PANEL = "Large images"
Tile = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Also run on tiles of this size, such as 640.", rich_help_panel=_PANEL),
]
Overlap = Annotated[
    float | None,
    typer.Option(
        help="The share of a tile that the next one repeats.", show_default="0.2", rich_help_panel=_PANEL
    ),
]
