"""`trtbuild inspect`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from trtbuild import facade
from trtbuild.facade import Manifest, task_for
from trtbuild_api.cli.layers import patch_rows, table, total_rows
from trtbuild_api.cli.output import AsJson, one_line, say

_DETECTION_OPTIONS = {"nms", "conf", "iou", "max_det", "max_candidates"}
_TRY = "Options to try"


def inspect(
    model: Annotated[Path, typer.Argument(help="A bundle's folder or zip, a checkpoint, or a graph.")],
    as_json: AsJson = False,
    layers: Annotated[bool, typer.Option(help="Show the table of layers.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Plot memory by layer into this image file.")] = None,
    weights: Annotated[Path | None, typer.Option(help="The tensors for graph JSON.")] = None,
    patches: Annotated[str | None, typer.Option(help="A grid, as 4x4.", rich_help_panel=_TRY)] = None,
    patch_layers: Annotated[
        str | None, typer.Option(help="How many layers run in patches.", rich_help_panel=_TRY)
    ] = None,
    size: Annotated[str | None, typer.Option(help="640, or 384x640.", rich_help_panel=_TRY)] = None,
    shapes: Annotated[
        str | None, typer.Option(help="Input shapes, as x:1x224x224x3.", rich_help_panel=_TRY)
    ] = None,
    precision: Annotated[str | None, typer.Option(help="fp32 or fp16.", rich_help_panel=_TRY)] = None,
) -> None:
    """Show what is in a bundle, and what each layer costs.

    It checks the hashes, and lists each layer's shape, multiply-adds and memory.
    """
    options = {"patches": patches, "patch_layers": patch_layers, "size": size, "shapes": shapes}
    manifest, tried, analysis, notes = facade.inspect_model(
        model, weights, options | {"precision": precision}, plot
    )
    if as_json:
        fields = manifest.model_dump(mode="json") if manifest else {}
        fields["analysis"] = analysis and analysis.model_dump(exclude=None if layers else {"layers"})
        print(json.dumps(fields, indent=2))
        return
    built = list(_rows(manifest)) if manifest else []
    if manifest:
        _show(built)
        say("")
    if manifest and tried:
        _show([("Analysis", f"Not of this engine, but of a rebuild with the given {', '.join(tried)}")])
    if analysis and layers:
        say("\n".join([*table(analysis), ""]))
    totals = [*total_rows(analysis), *(("Note", x) for x in notes)] if analysis else [("Layers", notes[0])]
    _show(row for row in totals if tried or row not in built)


def _show(rows: Iterable[tuple[str, str]]) -> None:
    for heading, text in rows:
        say(f"{heading:<13} {one_line(text)}")


def quantization_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if (report := manifest.quantization) is None:
        return
    yield (
        "Quantised",
        f"{report.share:.1%} of the multiply-adds in {manifest.options.precision}, "
        f"calibrated on {report.calibration_images} image(s)",
    )
    measured = "inconclusive" if report.agreement is None else f"{report.agreement:.3f}"
    yield (
        "Agreement",
        f"{measured} ({report.metric} against FP32, simulated on {report.held_out_images} held-out image(s); "
        f"min_agreement {manifest.options.min_agreement})",
    )
    yield "Left in FP16", ", ".join(report.sensitive_layers) or "no layer for accuracy"
    yield "Always FP16", ", ".join(report.unsuited_layers)


def verification_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    report = manifest.verification
    batches = f", at batch {', '.join(map(str, report.batches))}" if report.batches else ""
    yield (
        "Verification",
        report.status + (f", with {report.samples} on {report.ran_on}{batches}" if report.ran_on else ""),
    )
    yield "Engine run", f"yes, on the {report.ran_on}" if report.engine_run else "no, not when it was built"
    yield (
        "Self-check",
        "runs on the first load on each kind of GPU"
        if manifest.self_check
        else "none: the bundle keeps no answers",
    )


def _detection_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    raw = manifest.options.nms == "none"
    shown = {"nms"} if raw else _DETECTION_OPTIONS - ({"max_candidates"} if manifest.plan_is_head else set())
    settings = manifest.options.model_dump(include=shown)
    yield "Detection", ", ".join(f"{name}={value}" for name, value in settings.items())
    if not raw:
        yield (
            "Thresholds",
            "any, for each request" if manifest.head_outputs else "built in: it has no head plan",
        )
    if manifest.objects_covered:
        yield "Crowds", f"the NMS in model.engine covers about {manifest.objects_covered} objects in an image"


def _rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    report = manifest.verification
    yield "Engine", f"{manifest.task}, {manifest.options.precision}, for {', '.join(manifest.targets)}"
    yield "Built with", f"{manifest.flavor} {manifest.tensorrt_version}, trtbuild {manifest.trtbuild_version}"
    yield "Plugins", ", ".join(manifest.plugins) or "none"
    for heading, tensors in (("Input", manifest.inputs), ("Output", manifest.outputs)):
        for tensor in tensors:
            sides = (
                str(a) if a == b else f"{a}..{b}"
                for a, b in zip(tensor.min_shape, tensor.max_shape, strict=True)
            )
            yield heading, f"{tensor.name} {tensor.dtype} [{', '.join(sides)}]"
    if manifest.names:
        yield (
            "Classes",
            f"{len(manifest.names)}: {', '.join(manifest.names[:10])}{', ...' * (len(manifest.names) > 10)}",
        )
    if task_for(manifest).has_boxes:
        yield from _detection_rows(manifest)
    yield from quantization_rows(manifest)
    yield from patch_rows(manifest.patches)
    for name, file in manifest.files.items():
        yield "File", f"{name}, {file.bytes / 1e6:.1f} MB"
    yield from verification_rows(manifest)
    for check in report.checks:
        yield "Compared", f"{check.what}: {check.metric} {check.measured:.2g} (limit {check.limit:.2g})"
    for note in (*report.notes, *manifest.assumptions, *manifest.notes):
        yield "Note", note
