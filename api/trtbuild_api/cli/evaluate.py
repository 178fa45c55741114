"""`trtbuild eval`."""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

import trtbuild
from trtbuild.bundle.manifest import Manifest
from trtbuild_api.cli.output import AsJson, BundlePath, Device, describe_device, one_line, say, tell

if TYPE_CHECKING:
    from trtbuild.quality.evaluation.dataset import Subject

Item = TypeVar("Item")
_EVALUATION_CONF = 0.001
_HEADINGS = {"map50_95": "mAP50-95", "map50": "mAP50", "top1": "top-1", "top5": "top-5"}


def evaluate(
    bundle: BundlePath,
    data: Annotated[
        Path,
        typer.Argument(help="A dataset's YAML, a YOLO-format folder, COCO JSON, or a folder for each class."),
    ],
    split: Annotated[str | None, typer.Option(help="Which split to score. Default: val.")] = None,
    images: Annotated[Path | None, typer.Option(help="The folder of COCO JSON's pictures.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save precision-recall curves: PNG, SVG, PDF or JPEG.")
    ] = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict",
            help="Count as missed the labels that have no readable image, or a class the model lacks.",
        ),
    ] = False,
    as_json: AsJson = False,
    size: Annotated[str | None, typer.Option(help="Another input size, for a dynamic engine.")] = None,
    device: Device = "auto",
) -> None:
    """Measure accuracy on labelled pictures: mAP, or top-1 and top-5 for a classifier."""
    from trtbuild.quality.evaluation.formats import read_dataset
    from trtbuild.quality.evaluation.scoring import score

    opened = trtbuild.Bundle.open(bundle)
    manifest = opened.manifest
    subject = _subject(manifest, bundle)
    if plot:
        from trtbuild.quality.evaluation.plot import check_plot_path, save_plot  # imports matplotlib

        if subject.task == "classify":
            raise trtbuild.InputError(
                "--plot draws detections' precision, and this is a classifier. Leave it out."
            )
        check_plot_path(plot)
    dataset = read_dataset(data, subject, split=split, images=images, strict=strict)
    warnings = []
    if subject.task != "classify" and manifest.options.conf > _EVALUATION_CONF:
        warnings.append(
            f"The bundle drops detections that score {manifest.options.conf:g} or less, which lowers mAP. For "
            f"figures that compare with published ones, score this rebuild:\n  {_rebuild_command(bundle)}"
        )
    for warning in warnings:
        tell(f"Warning: {warning}")
    with trtbuild.load(opened, device) as model:
        runner = describe_device(model.device, model.manifest.options)
        folder = os.path.commonpath([example.picture.absolute().parent for example in dataset.examples])
        tell(f"Running on {runner}\nScoring the pictures in {one_line(folder)}")
        report = score(
            lambda pictures: model.predict(pictures, size=size),
            dataset,
            subject,
            batch=manifest.options.max_batch,
            track=_with_progress,
        )
    for note in report.notes:
        tell(f"Note: {one_line(note)}")
    for reason in report.skipped:
        tell(
            f"error: {one_line(reason)} {'Its labels count as missed' if strict else 'It is not in the figures'}."
        )
    if as_json:
        about = {"device": model.device, "ran_on": runner, "task": subject.task, "images": report.images}
        remarks = {"strict": strict, "notes": warnings + report.notes, "skipped": report.skipped}
        print(json.dumps(about | {"metrics": report.metrics()} | remarks))
    else:
        say(f"{report.images} image(s) on {runner}")
        for kind, metric in report.metrics().items():
            _print_table(kind, metric)
    if plot:
        save_plot(report, plot)
    if report.skipped:
        raise typer.Exit(1)


def _subject(manifest: Manifest, bundle: Path) -> "Subject":
    from trtbuild.quality.evaluation.dataset import Subject

    if manifest.letterbox is None:
        raise trtbuild.InputError(
            "This engine takes tensors, not pictures, so it has no accuracy to measure."
        )
    if manifest.task != "classify" and manifest.options.nms == "none":
        raise trtbuild.InputError(
            f"This engine has no NMS. Score this rebuild:\n  {_rebuild_command(bundle)} --nms auto"
        )
    keypoints = next((output.shape[2] for output in manifest.outputs if output.name == "keypoints"), 0)
    return Subject(manifest.task, manifest.names, keypoints)


def _rebuild_command(bundle: Path) -> str:
    source = bundle.resolve() if bundle.name in ("", "..") or str(bundle).startswith("-") else bundle
    rebuilt = source.with_name(f"{source.stem}-eval.trt")
    return shlex.join(["trtbuild", "build", str(source), "-o", str(rebuilt), "--conf", str(_EVALUATION_CONF)])


def _with_progress(items: Sequence[Item]) -> Iterator[Item]:
    """A bar on a terminal, and a line for each tenth elsewhere."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            yield from bar.track(items, description="Scoring")
        return
    for done, item in enumerate(items, 1):
        yield item
        if done * 10 // len(items) > (done - 1) * 10 // len(items):
            tell(f"{done} of {len(items)} images")


def _print_table(kind: str, metric: dict[str, Any]) -> None:
    from rich.cells import cell_len, set_cell_size

    keys = [key for key in metric if key != "classes"]
    rows = [[kind.replace("_", " "), *(_HEADINGS.get(key, key) for key in keys)]]
    for name, figures in [("all", metric), *((f"  {x['name']}", x) for x in metric["classes"])]:
        cells = (f"{figures[key]:.4f}" if key in _HEADINGS else str(figures[key]) for key in keys)
        rows.append([one_line(name), *cells])
    width = max(cell_len(row[0]) for row in rows)
    say("")
    for first, *rest in rows:
        say(set_cell_size(first, width) + "".join(f"{cell:>10}" for cell in rest))
