"""`trtbuild predict`."""

import json
import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import trtbuild
from trtbuild.core.tasks import task_for, task_of_result
from trtbuild.core.tasks.task import Task
from trtbuild.runtime.video.addresses import names_video
from trtbuild.runtime.video.sources import RECONNECT_SECONDS
from trtbuild_api.cli import flags
from trtbuild_api.output import describe_device, one_line, say, tell

_saved = partial(typer.Option, metavar="DIR", rich_help_panel="Files to write")


def predict(
    bundle: flags.BundlePath,
    images: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Images, folders of them, videos, stream URLs or cameras."),
    ],
    as_json: flags.AsJson = False,
    track: Annotated[bool, typer.Option("--track", help="Give each object in a video an id.")] = False,
    reconnect: Annotated[
        float, typer.Option(min=0, help="How long to keep trying a camera that is down. inf never gives up.")
    ] = RECONNECT_SECONDS,
    save: Annotated[Path | None, _saved(help="Drawn images and videos.")] = None,
    save_crops: Annotated[Path | None, _saved(help="A JPEG of each box, by class.")] = None,
    save_yolo: Annotated[Path | None, _saved(help="A YOLO label file for each image.")] = None,
    save_coco: Annotated[Path | None, _saved(metavar="FILE", help="COCO JSON for all the images.")] = None,
    size: flags.Size = None,
    device: flags.Device = "auto",
    conf: Annotated[float | None, flags.threshold(help="Keep what scores above this.")] = None,
    iou: flags.Iou = None,
    max_det: flags.MaxDet = None,
    classes: Annotated[
        list[str] | None,
        flags.threshold(help="Names or labels to keep. Split them by commas, or repeat this."),
    ] = None,
    agnostic: flags.Agnostic = None,
    tile: flags.Tile = None,
    overlap: flags.Overlap = None,
    secondary: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="A model to run on each detection's crop.")
    ] = None,
    secondary_classes: Annotated[
        list[str] | None, typer.Option(help="Run it only on these names or labels.")
    ] = None,
) -> None:
    """Run a bundle on images, videos or cameras.

    A source that cannot be read is reported, and the others still run.
    """
    from trtbuild.core.images.decode import open_image
    from trtbuild.core.images.listing import files_under
    from trtbuild_api.cli.saving import CocoFile, Jpegs, YoloLabels
    from trtbuild_api.cli.video import predict_videos

    videos = [source for source in images if names_video(source)]
    others = [Path(source) for source in images if source not in videos]
    for folder in filter(Path.is_dir, others):
        if left := [x for x in files_under(folder) if x.is_file() and names_video(x)]:
            tell(
                f"Note: {one_line(folder)} has {len(left)} video(s), which are left out. "
                f"To run one, name it: {one_line(left[0])}"
            )
    paths = _image_files(others, save_crops)
    if taken := [x for x in (save, save_crops, save_yolo) if x and x.is_file()]:
        raise trtbuild.InputError(f"{taken[0]} is a file. Give a folder to save into.")
    wants_boxes = save_crops or save_yolo or save_coco
    if videos and wants_boxes:
        raise trtbuild.InputError(
            "--save-crops, --save-yolo and --save-coco are for images. For a video, use --json or --save."
        )
    if track and not videos:
        raise trtbuild.InputError("--track is for videos, URLs and cameras. Leave it out for images.")
    with (
        trtbuild.load(bundle, device) as model,
        trtbuild.load(secondary, device) if secondary else nullcontext() as second,
    ):
        manifest, succeeded = model.manifest, True
        if wants_boxes and not task_for(manifest).has_boxes:
            raise trtbuild.InputError(
                f"--save-crops, --save-yolo and --save-coco need boxes, and this model is for {manifest.task}."
            )
        wanted: dict[str, Any] = {"conf": conf, "iou": iou, "max_det": max_det, "agnostic": agnostic}
        wanted |= {"size": size, "classes": _classes(classes, manifest.names) if classes else None}
        wanted |= {} if tile is None and overlap is None else {"tile": tile, "overlap": overlap}
        wanted |= {
            "secondary": second,
            "secondary_classes": secondary_classes and _classes(secondary_classes, manifest.names),
        }
        labels = YoloLabels(save_yolo, dict(paths), manifest.names) if save_yolo else None
        coco = CocoFile(save_coco, dict(paths), manifest.names) if save_coco else None
        jpegs, records = Jpegs([path for path, _ in paths]), []
        tell(f"Running on {describe_device(model.device, manifest)}")
        for path, _ in paths:
            try:
                image = open_image(path)
            except trtbuild.InputError as error:
                tell(f"error: {one_line(error)}")
                succeeded = False
                continue
            (result,) = model.predict([image], **wanted)
            for note in result.notes:
                tell(f"Note: {one_line(path)}: {note}")
            if as_json:
                records.append({"image": str(path), **result.to_dict()})
            else:
                _print(path, result, task_for(manifest))
            if save:
                jpegs.save(save, path.stem, result.draw(image))
            if save_crops:
                jpegs.save_crops(save_crops, path.stem, result, image)
            if labels:
                labels.save(path, result)
            if coco:
                coco.add(path, result)
        if coco:
            coco.save()
        if as_json and paths:
            print(json.dumps({"device": model.device, "results": records}))
        if videos:
            succeeded &= predict_videos(
                model, videos, reconnect, track=track, as_json=as_json, save=save, **wanted
            )
    if not succeeded:
        raise typer.Exit(1)


def _image_files(given: list[Path], crops: Path | None) -> list[tuple[Path, Path]]:
    """Each with its path below the folder that was given, or its name."""
    from trtbuild.core.images.listing import image_files
    from trtbuild_api.cli.saving import without_outputs

    found: list[tuple[Path, Path]] = []
    for path in given:
        files = without_outputs(listed := image_files(path), crops) if path.is_dir() else (listed := [path])
        if left := len(listed) - len(files):
            tell(f"Note: {one_line(path)} has {left} file(s) that an earlier run saved, which are left out.")
        found += [(x, x.relative_to(path) if x != path else Path(x.name or "image")) for x in files]
    if given and not found:
        raise trtbuild.InputError(f"There are no images in {', '.join(map(str, given))}.")
    return found


def _classes(given: list[str], names: tuple[str, ...]) -> list[str]:
    """A class name may itself hold a comma."""
    return [name for text in given for name in ([text] if text in names else map(str.strip, text.split(",")))]


def _print(path: Path, result: "trtbuild.Result", task: Task) -> None:
    rows = [f"  {name:<16} {score:.3f}" for name, score in zip(result.names, result.scores, strict=True)]
    if not task.has_boxes:
        gist = next(iter(result.names), "no class") if task.ranks_classes else task.summary(result)
        for line in [f"{path}: {gist}", *rows[: task.shown_rows]]:
            say(one_line(line))
        return
    say(f"{one_line(path)}: {len(result)} detection(s)")
    for index, row in enumerate(rows):
        turn = "" if result.angles is None else f"  turned {math.degrees(result.angles[index]):.1f} degrees"
        second = result.secondary[index] if result.secondary else None
        best = "" if second is None else f"  {task_of_result(second).summary(second)}".rstrip()
        say(
            f"{one_line(row)}  {' '.join(f'{side:7.1f}' for side in result.boxes[index])}{turn}{one_line(best)}"
        )
