"""`trtbuild export-triton`, `export-ultralytics` and `export-deepstream`."""

from pathlib import Path
from typing import Annotated

import typer

from trtbuild_api.cli.flags import BundlePath
from trtbuild_api.cli.progress import show_progress
from trtbuild_api.output import say, tell

Images = Annotated[list[Path] | None, typer.Option(help="Images to verify a new plan on.")]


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
    from trtbuild.builder.exports.triton.repository import export_to_triton

    exported = export_to_triton(bundle, repository, bundle.resolve().stem if name is None else name, version)
    _report(*exported)


def export_ultralytics(
    bundle: BundlePath,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file, such as best.engine.")],
    calibration: Images = None,
) -> None:
    """Write an engine that Ultralytics' YOLO() loads."""
    from trtbuild.builder.exports.writing import export_to_ultralytics

    with show_progress(verbose=False):
        exported = export_to_ultralytics(bundle, file, calibration or ())
    _report(*exported)


def export_deepstream(
    bundle: BundlePath,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go. It is made if need be.")],
    calibration: Images = None,
) -> None:
    """Write a plan, config and labels for DeepStream."""
    from trtbuild.builder.exports.writing import export_to_deepstream

    with show_progress(verbose=False):
        exported = export_to_deepstream(bundle, folder, calibration or ())
    _report(*exported)


def _report(path: Path, notes: list[str]) -> None:
    for note in notes:
        tell(note)
    say(str(path))
