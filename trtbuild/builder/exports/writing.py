"""Export a bundle to files. Nothing that is there already is replaced, and a failure leaves nothing."""

import logging
from collections.abc import Sequence
from pathlib import Path

from trtbuild.builder.exports import EXPORTS
from trtbuild.builder.exports.common import Exported, rebuild_advice
from trtbuild.builder.exports.deepstream import CONFIG, LABELS, PLAN
from trtbuild.builder.exports.export import Export
from trtbuild.builder.exports.rebuild import build_export
from trtbuild.builder.stages import prepare, samples_for
from trtbuild.core.bundle.files import Bundle
from trtbuild.core.errors import InputError
from trtbuild.core.files import check_new, write_new
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.tensorrt.flavors import each_warning_once

_log = logging.getLogger("trtbuild.build")


def export_to_ultralytics(path: Path, file: Path, images: Sequence[Path] = ()) -> Exported:
    if file.suffix != ".engine":
        raise InputError(f"YOLO() knows an engine by its suffix, so {file} must end in .engine.")
    return _export(EXPORTS["ultralytics"], path, [file], images)


def export_to_deepstream(path: Path, folder: Path, images: Sequence[Path] = ()) -> Exported:
    return _export(EXPORTS["deepstream"], path, [folder / name for name in (PLAN, LABELS, CONFIG)], images)


@each_warning_once()
def _export(export: Export, path: Path, destinations: list[Path], images: Sequence[Path]) -> Exported:
    """`destinations` are in the order of the export's files. `images` verify a rebuild, and change no 8-bit scale."""
    bundle = Bundle.open(path)
    original, advice = bundle.manifest, rebuild_advice(bundle.manifest, path, export.runtime)
    export.check(original, advice)
    if destinations[0].resolve().is_relative_to(path.resolve()):
        raise InputError(f"{destinations[0]} is inside the bundle. Choose another path.")
    check_new(destinations)  # before the slow part
    if export.plan_in(bundle) is None:
        if (target := original.targets[0]) not in (gpu.target for gpu in gpus()):
            raise InputError(
                f"{export.runtime} needs other outputs, so the export builds a plan for {target}, and no GPU here "
                f"is one. Export it on such a GPU, or choose another. {advice}"
            )
        prepared = prepare(bundle, None, None, export.rebuild_options(original))
        if images:
            prepared = prepared._replace(samples=samples_for(prepared.source, list(images)))
        bundle = build_export(prepared, export)
    elif images:
        _log.warning(
            "--calibration had no effect: the bundle's own plan is exported, so nothing is verified."
        )
    plan = export.plan_in(bundle)
    assert plan is not None
    write_new(dict(zip(destinations, export.files(bundle.manifest, plan).values(), strict=True)))
    return Exported(destinations[-1], export.notes(original, bundle.manifest))
