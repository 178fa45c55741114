"""`trtbuild export-triton`."""

from pathlib import Path
from typing import Annotated

import typer

from trtbuild_api.cli.output import BundlePath, say, tell


def export_triton(
    bundle: BundlePath,
    repository: Annotated[Path, typer.Argument(metavar="DIR", help="The model repository, new or not.")],
    name: Annotated[str | None, typer.Option(help="The model's name.", show_default="the bundle's")] = None,
    version: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=2**31 - 1,
            metavar="N",
            help="Name one that exists to add a plan for another kind of GPU.",
            show_default="the next",
        ),
    ] = None,
) -> None:
    """Add a bundle to a model repository of Triton Inference Server."""
    from trtbuild.facade import export_to_triton

    exported = export_to_triton(bundle, repository, bundle.resolve().stem if name is None else name, version)
    for note in exported.notes:
        tell(note)
    say(str(exported.plan))
