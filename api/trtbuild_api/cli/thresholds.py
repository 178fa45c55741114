"""The flags for a request's thresholds, which `predict` and `eval` share."""

from typing import Annotated

import typer

PANEL = "Thresholds (default: as built)"
Iou = Annotated[
    float | None,
    typer.Option(help="Suppress a box that overlaps a better one above this.", rich_help_panel=PANEL),
]
MaxDet = Annotated[int | None, typer.Option(help="Most detections for one image.", rich_help_panel=PANEL)]
Agnostic = Annotated[bool | None, typer.Option(help="Suppress across classes.", rich_help_panel=PANEL)]
