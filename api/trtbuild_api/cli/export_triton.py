"""`trtbuild export-triton`."""

from pathlib import Path
from typing import Annotated

import typer

from trtbuild_api.cli.flags import BundlePath
from trtbuild_api.output import say, tell


def export_triton(
    bundle: BundlePath,
    repository: Annotated[
        Path, typer.Argument(metavar="DIR", help="The model repository. It is made if need be.")
    ],
    name: Annotated[str | None, typer.Option(help="The model's name.", show_default="the bundle's")] = None,
    version: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=2**31 - 1,
            metavar="N",
            help="The model's version. Give an existing one to add a plan for another kind of GPU.",
            show_default="the next",
        ),
    ] = None,
) -> None:
    """Add a bundle to a Triton model repository."""
    from trtbuild.builder.triton.repository import export_to_triton

    exported = export_to_triton(bundle, repository, bundle.resolve().stem if name is None else name, version)
    for note in exported.notes:
        tell(note)
    say(str(exported.plan))
