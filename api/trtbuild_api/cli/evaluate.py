"""`trtbuild eval`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import trtbuild
from trtbuild import facade
from trtbuild_api.cli.output import AsJson, BundlePath, Device, describe_device, one_line, say, tell

Item = TypeVar("Item")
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
    about: dict[str, Any] = {}
    warnings: list[str] = []

    def warn(warning: str) -> None:
        warnings.append(warning)
        tell(f"Warning: {warning}")

    @contextmanager
    def start(opened: trtbuild.Bundle, folder: str) -> Iterator[Any]:
        with trtbuild.load(opened, device) as model:
            runner = describe_device(model.device, model.manifest.options)
            about.update(device=model.device, ran_on=runner, task=model.manifest.task)
            tell(f"Running on {runner}\nScoring the pictures in {one_line(folder)}")
            yield lambda pictures: model.predict(pictures, size=size)

    if plot:
        facade.check_plot_path(plot)
    report = facade.evaluate(
        bundle,
        data,
        start,
        split=split,
        images=images,
        strict=strict,
        plots=bool(plot),
        warn=warn,
        track=_with_progress,
    )
    for note in report.notes:
        tell(f"Note: {one_line(note)}")
    for reason in report.skipped:
        tell(
            f"error: {one_line(reason)} {'Its labels count as missed' if strict else 'It is not in the figures'}."
        )
    if as_json:
        remarks = {"strict": strict, "notes": warnings + report.notes, "skipped": report.skipped}
        print(json.dumps(about | {"images": report.images, "metrics": report.metrics()} | remarks))
    else:
        say(f"{report.images} image(s) on {about['ran_on']}")
        for kind, metric in report.metrics().items():
            _print_table(kind, metric)
    if plot:
        facade.save_plot(report, plot)
    if report.skipped:
        raise typer.Exit(1)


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
