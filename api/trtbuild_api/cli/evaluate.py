"""`trtbuild eval`."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import trtbuild
from trtbuild.evaluation.gate import MAX_CLASS_DROP, Verdict, judge_reports
from trtbuild_api.cli import flags
from trtbuild_api.cli.progress import with_progress
from trtbuild_api.output import describe_device, one_line, say, tell

_HEADINGS = {"map50_95": "mAP50-95", "map50": "mAP50", "top1": "top-1", "top5": "top-5", "miou": "mIoU"}
_gate = functools.partial(typer.Option, rich_help_panel="Pass or fail")
_NOT_PASSED = 3  # 1 is an error, and 2 a mistyped command


def evaluate(
    bundle: flags.BundlePath,
    data: Annotated[
        Path,
        typer.Argument(help="A dataset's YAML, a YOLO-format folder, COCO JSON, or a folder for each class."),
    ],
    split: Annotated[str | None, typer.Option(help="Which split to score. Default: val.")] = None,
    images: Annotated[Path | None, typer.Option(help="The folder of COCO JSON's images.")] = None,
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
    as_json: flags.AsJson = False,
    size: flags.Size = None,
    device: flags.Device = "auto",
    conf: Annotated[float | None, flags.threshold(help="The lowest score.", show_default="0.001")] = None,
    iou: flags.Iou = None,
    max_det: flags.MaxDet = None,
    agnostic: flags.Agnostic = None,
    multi_label: Annotated[bool | None, flags.threshold(help="Let one box have several classes.")] = None,
    tile: flags.Tile = None,
    overlap: flags.Overlap = None,
    min_map: Annotated[
        float | None, _gate(min=0, max=1, help="Fail under this mAP50-95, top-1 or mIoU.")
    ] = None,
    against: Annotated[
        Path | None, _gate(metavar="BUNDLE", help="Fail if it is worse than this one. Sets --strict.")
    ] = None,
    max_drop: Annotated[
        float | None, _gate(min=0, max=1, help="How much worse it may be overall.", show_default="0")
    ] = None,
    max_class_drop: Annotated[
        float | None,
        _gate(min=0, max=1, help="How much worse any one class may be.", show_default=str(MAX_CLASS_DROP)),
    ] = None,
) -> None:
    """Measure accuracy on labelled images.

    It gives mAP, top-1 and top-5 for a classifier, or mIoU from PNG masks.
    """
    from trtbuild.evaluation import run

    about: dict[str, Any] = {}
    strict = strict or against is not None
    drops = {"max_drop": max_drop, "max_class_drop": max_class_drop}
    thresholds = {"conf": conf, "iou": iou, "max_det": max_det, "agnostic": agnostic}
    if against:
        run.check_comparable(bundle, against, conf)
    elif max_drop is not None or max_class_drop is not None:
        raise trtbuild.InputError(
            "--max-drop and --max-class-drop need a bundle to compare with: add --against."
        )
    warnings: list[str] = []

    def warn(warning: str) -> None:
        warnings.append(warning)
        tell(f"Warning: {warning}")

    @contextmanager
    def start(opened: trtbuild.Bundle, folder: str) -> Iterator[Any]:
        with trtbuild.load(opened, device) as model:
            runner = describe_device(model.device, model.manifest)
            about.update(
                device=model.device, ran_on=runner, task=model.manifest.task, padding=model.manifest.padding
            )
            tell(f"Running on {runner}\nScoring the images in {one_line(folder)}")
            yield functools.partial(model.predict, size=size)

    if plot:
        from trtbuild.core.plots import check_plot_path
        from trtbuild.evaluation.plot import save_plot  # imports matplotlib

        check_plot_path(plot)
    score = functools.partial(
        run.evaluate,
        data=data,
        start=start,
        thresholds=thresholds | {"multi_label": multi_label},
        tile=tile,
        overlap=overlap,
        split=split,
        images=images,
        strict=strict,
        comparing=against is not None,
        plots=bool(plot),
        warn=warn,
        track=with_progress,
    )
    baseline = score(against) if against else None
    report, verdict = score(bundle), None
    if baseline:
        report.notes += [f"For {against}: {note}" for note in baseline.notes if note not in report.notes]
    if baseline or min_map is not None:
        allowed = {name: value for name, value in drops.items() if value is not None}
        verdict = judge_reports(report, baseline, min_map, **allowed)
    for note in report.notes:
        tell(f"Note: {one_line(note)}")
    outcome = "Its labels count as missed" if strict else "It is not in the figures"
    for reason in report.skipped:
        tell(f"error: {one_line(reason)} {outcome}.")
    if as_json:
        remarks = {"strict": strict, "notes": warnings + report.notes, "skipped": report.skipped}
        if verdict:
            remarks["gate"] = {"passed": not verdict.failures, **dataclasses.asdict(verdict)}
        print(json.dumps(about | {"images": report.images, "metrics": report.metrics()} | remarks))
    else:
        say(f"{report.images} image(s) on {about['ran_on']}")
        if about["padding"]:
            say(f"Padded {about['padding']}")
        for kind, metric in report.metrics().items():
            _print_table(kind, metric)
        if verdict:
            _print_verdict(verdict)
    if plot:
        save_plot(report, plot)
    if report.skipped:
        raise typer.Exit(1)
    if verdict and verdict.failures:
        raise typer.Exit(_NOT_PASSED)


def _print_table(kind: str, metric: dict[str, Any]) -> None:
    keys = [key for key in metric if key != "classes"]
    rows = [[kind.replace("_", " "), *(_HEADINGS.get(key, key) for key in keys)]]
    for name, figures in [("all", metric), *((f"  {x['name']}", x) for x in metric["classes"])]:
        cells = (f"{figures[key]:.4f}" if key in _HEADINGS else str(figures[key]) for key in keys)
        rows.append([one_line(name), *cells])
    _print_rows(rows)


def _print_verdict(verdict: Verdict) -> None:
    if verdict.baseline is not None:
        changes = [("all", verdict.score, verdict.baseline)]
        changes += [(f"  {one_line(x.name)}", x.score, x.baseline) for x in verdict.classes]
        rows = [[name, f"{a:.4f}", f"{b:.4f}", f"{a - b:+.4f}"] for name, a, b in changes]
        figure = f"{verdict.metric.replace('_', ' ')} {_HEADINGS[verdict.figure]}"
        _print_rows([[figure, "this", "other", "change"], *rows])
    say("")
    for line in [f"Failed: {one_line(why)}" for why in verdict.failures] or ["Passed."]:
        say(line)


def _print_rows(rows: list[list[str]]) -> None:
    from rich.cells import cell_len, set_cell_size

    width = max(cell_len(row[0]) for row in rows)
    say("")
    for first, *rest in rows:
        say(set_cell_size(first, width) + "".join(f" {cell:>9}" for cell in rest))
