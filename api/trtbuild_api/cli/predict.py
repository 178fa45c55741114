"""`trtbuild predict`."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import trtbuild
from trtbuild import facade
from trtbuild_api.cli.output import AsJson, BundlePath, Device, describe_device, one_line, say, tell
from trtbuild_api.cli.thresholds import PANEL, Agnostic, Iou, MaxDet


def predict(
    bundle: BundlePath,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Pictures, or folders of them.")],
    as_json: AsJson = False,
    save: Annotated[Path | None, typer.Option(help="A folder for the drawn pictures.")] = None,
    size: Annotated[str | None, typer.Option(help="Another input size, for a dynamic engine.")] = None,
    device: Device = "auto",
    conf: Annotated[
        float | None, typer.Option(help="Keep what scores above this.", rich_help_panel=PANEL)
    ] = None,
    iou: Iou = None,
    max_det: MaxDet = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            help="Names or labels to keep. Split them by commas, or repeat this.", rich_help_panel=PANEL
        ),
    ] = None,
    agnostic: Agnostic = None,
) -> None:
    """Run a bundle on pictures. One that cannot be read is reported, and the others still run."""
    paths = [file for path in images for file in (facade.image_files(path) if path.is_dir() else [path])]
    if not paths:
        raise trtbuild.InputError(f"There are no pictures in {', '.join(map(str, images))}.")
    taken = {Path(os.path.realpath(path)) for path in paths}  # `resolve` raises on a loop of links
    records: list[dict[str, Any]] = []
    failed = False
    with trtbuild.load(bundle, device) as model:
        manifest = model.manifest
        wanted: dict[str, Any] = {"conf": conf, "iou": iou, "max_det": max_det, "agnostic": agnostic}
        wanted["classes"] = _classes(classes, manifest.names) if classes else None
        tell(f"Running on {describe_device(model.device, manifest.options, onnx=manifest.is_onnx)}")
        for path in paths:
            try:
                picture = facade.read_image(path)
            except trtbuild.InputError as error:
                tell(f"error: {one_line(error)}")
                failed = True
                continue
            (result,) = model.predict([picture], size=size, **wanted)
            for note in result.notes:
                tell(f"Note: {one_line(path)}: {note}")
            if as_json:
                records.append({"image": str(path), **result.to_dict()})
            else:
                _print(path, result, facade.task_for(manifest))
            if save:
                facade.write_file(
                    _unused_path(save, path.stem, taken), facade.encode_jpeg(result.draw(picture))
                )
    if as_json:
        print(json.dumps({"device": model.device, "results": records}))
    if failed:
        raise typer.Exit(1)


def _classes(given: list[str], names: tuple[str, ...]) -> list[str]:
    """A class name may itself hold a comma."""
    return [name for text in given for name in ([text] if text in names else map(str.strip, text.split(",")))]


def _print(path: Path, result: "trtbuild.Result", task: "facade.Task") -> None:
    rows = [f"  {name:<16} {score:.3f}" for name, score in zip(result.names, result.scores, strict=True)]
    if task.ranks_classes:
        for line in [f"{path}: {result.names[0] if len(result) else 'no class'}", *rows[: task.shown_rows]]:
            say(one_line(line))
        return
    say(f"{one_line(path)}: {len(result)} detection(s)")
    for index, row in enumerate(rows):
        turn = "" if result.angles is None else f"  turned {math.degrees(result.angles[index]):.1f} degrees"
        say(f"{one_line(row)}  {' '.join(f'{side:7.1f}' for side in result.boxes[index])}{turn}")


def _unused_path(folder: Path, stem: str, taken: set[Path]) -> Path:
    """A drawing never replaces an input, or another drawing from this run."""
    path, count = folder / f"{stem}.jpg", 1
    while path.resolve() in taken:
        count += 1
        path = folder / f"{stem}-{count}.jpg"
    taken.add(path.resolve())
    return path
