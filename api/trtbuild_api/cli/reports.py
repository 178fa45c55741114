"""The rows that `trtbuild inspect` and `trtbuild build` print, each a heading and its text, and the table of layers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trtbuild.core.bundle.manifest import Manifest, Patches
from trtbuild.core.files import in_units
from trtbuild.core.tasks import task_for
from trtbuild_api.output import one_line

if TYPE_CHECKING:
    from trtbuild.builder.tools.inspection import Analysis

_DETECTION_OPTIONS = {"nms", "conf", "iou", "max_det", "max_candidates"}


def table(analysis: "Analysis") -> Iterator[str]:
    lines = [["#", "Layer", "Op", "Output", "Multiply-adds", "Live bytes"]]
    if analysis.patches:
        lines[0] += ["Patched multiply-adds", "Patched live bytes"]
    for row in analysis.layers:
        tiled = analysis.patches and row.number <= analysis.patches.layers
        figures = row.multiply_adds, row.live_bytes, row.patched_multiply_adds, row.patched_live_bytes
        number, shape = f"{'*' if tiled else ''}{row.number}", "x".join(map(str, row.shape))
        words = [number, one_line(row.name), row.op, shape]
        lines.append(words + [f"{figure:,}" for figure in figures if figure is not None])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(f"{cell:{'<' if 1 <= i <= 3 else '>'}{widths[i]}}" for i, cell in enumerate(line))


def total_rows(analysis: "Analysis") -> Iterator[tuple[str, str]]:
    yield "Multiply-adds", f"{analysis.multiply_adds:,}"
    yield (
        "Peak memory",
        f"{in_units(analysis.peak_bytes)} of {analysis.precision} activations, "
        f"beside {in_units(analysis.input_output_bytes)} of inputs and outputs",
    )
    yield from patch_rows(analysis.patches)


def patch_rows(patches: Patches | None) -> Iterator[tuple[str, str]]:
    if patches:
        extra = patches.multiply_adds / patches.whole_multiply_adds - 1 if patches.whole_multiply_adds else 0
        yield (
            "Patches",
            f"{patches.grid[0]}x{patches.grid[1]} over layers 1 to {patches.layers} ({patches.last_layer}): "
            f"an estimated peak of {in_units(patches.peak_bytes)} instead of "
            f"{in_units(patches.whole_peak_bytes)}, for {extra:+.1%} multiply-adds",
        )


def quantization_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if (report := manifest.quantization) is None:
        return
    kind = "image" if manifest.letterbox else "sample"
    yield (
        "Quantised",
        f"{report.share:.1%} of the multiply-adds in {manifest.options.precision}, "
        f"calibrated on {report.calibration_images} {kind}(s)",
    )
    measured = "inconclusive" if report.agreement is None else f"{report.agreement:.3f}"
    yield (
        "Agreement",
        f"{measured} ({report.metric} against FP32, simulated on {report.held_out_images} held-out {kind}(s); "
        f"min_agreement {manifest.options.min_agreement})",
    )
    yield "Left in FP16", ", ".join(report.sensitive_layers) or "no layer for accuracy"
    yield "Always FP16", ", ".join(report.unsuited_layers)


def tuning_table(manifest: Manifest) -> Iterator[str]:
    if manifest.tuning:
        yield f"{'Variant':<22}{'ms':>9}{'Ratio':>7}  Outcome"
        for trial in manifest.tuning.trials:
            figures = f"{trial.milliseconds:9.3f}{trial.ratio:7.2f}" if trial.ratio else ""
            reason = f": {one_line(' '.join(trial.reason.split()))}" if trial.reason else ""
            yield f"{trial.name:<22}{figures:16}  {trial.outcome}{reason}".rstrip()


def tuning_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if report := manifest.tuning:
        gain = f"{report.ratio:.2f} of the time before" if report.ratio < 1 else "nothing was faster"
        yield "Tuned", f"on the {report.gpu}, with {', '.join(report.kept) or 'no variant'}: {gain}"


def verification_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    report = manifest.verification
    batches = f", at batch {', '.join(map(str, report.batches))}" if report.batches else ""
    how = f", with {report.samples} on {report.ran_on}{batches}" if report.ran_on else ""
    yield "Verification", report.status + how
    yield "Engine run", f"yes, on the {report.ran_on}" if report.engine_run else "no, not when it was built"
    if manifest.self_check:
        yield "Self-check", "runs on the first load on each kind of GPU"
    else:
        yield "Self-check", "none: the bundle keeps no answers"


def _detection_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    raw = manifest.options.nms == "none"
    shown = {"nms"} if raw else _DETECTION_OPTIONS - ({"max_candidates"} if manifest.plan_is_head else set())
    settings = manifest.options.model_dump(include=shown)
    yield "Detection", ", ".join(f"{name}={value}" for name, value in settings.items())
    if not raw:
        thresholds = "any, for each request" if manifest.head_outputs else "built in: it has no head plan"
        yield "Thresholds", thresholds
    if not raw and manifest.padding:
        yield "Padding", manifest.padding
    if manifest.objects_covered:
        yield "Crowds", f"the NMS in model.engine covers about {manifest.objects_covered} objects in an image"


def manifest_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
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
    if names := manifest.names:
        yield "Classes", f"{len(names)}: {', '.join(names[:10])}{', ...' * (len(names) > 10)}"
    if task_for(manifest).has_boxes:
        yield from _detection_rows(manifest)
    yield from quantization_rows(manifest)
    yield from patch_rows(manifest.patches)
    yield from tuning_rows(manifest)
    for name, file in manifest.files.items():
        yield "File", f"{name}, {file.bytes / 1e6:.1f} MB"
    yield from verification_rows(manifest)
    for check in report.checks:
        yield "Compared", f"{check.what}: {check.metric} {check.measured:.2g} (limit {check.limit:.2g})"
    yield from note_rows(manifest)


def note_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    for note in (*manifest.verification.notes, *manifest.assumptions, *manifest.notes):
        yield "Note", note
