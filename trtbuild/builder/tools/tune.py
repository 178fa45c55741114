"""`tune`: make a bundle faster on this GPU."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from trtbuild.builder.stages import TUNING_MINUTES, Prepared, build_untuned, prepare, samples_for
from trtbuild.builder.tuning import Variant, search
from trtbuild.core.bundle.files import Bundle
from trtbuild.core.errors import InputError, VerificationError
from trtbuild.runtime.tensorrt.flavors import check_loadable, each_warning_once

if TYPE_CHECKING:
    from trtbuild.builder.samples import Calibration


@each_warning_once()
def tune(
    bundle: Bundle | str | os.PathLike[str],
    *,
    calibration: "Calibration | None" = None,
    minutes: float = TUNING_MINUTES,
    allow: Sequence[Literal["int8", "fp8"]] = (),
    min_agreement: float | None = None,
) -> Bundle:
    """Try variants of a bundle on this GPU, and return the fastest that verifies on `calibration`. Nothing is saved.

    `allow` adds 8-bit variants, which must agree with FP32 to `min_agreement`. The manifest's `tuning` has the table.
    """
    deadline, allowed = time.monotonic() + 60 * minutes, [allow] if isinstance(allow, str) else allow
    if not minutes > 0:
        raise InputError(f"minutes must be above 0, not {minutes}.")
    if others := set(allowed) - {"int8", "fp8"}:
        raise InputError(f"allow takes int8 and fp8, not {others.pop()!r}.")
    if min_agreement is not None and not allowed:
        raise InputError("min_agreement is for 8-bit variants. Allow int8 or fp8, or leave it out.")
    if allowed and calibration is None:
        raise InputError(f"{allowed[0]} needs calibration: images like those that the engine will see.")
    present = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    manifest = present.manifest
    target = "portable" if manifest.targets[1:] else manifest.targets[0]
    options: dict[str, Any] = {"flavor": manifest.flavor, "target": target, "tune": True}
    # Without the samples, so that an 8-bit bundle keeps its scales.
    plain = prepare(present, None, None, options)
    assert plain.toolchain.gpu
    check_loadable(manifest, plain.toolchain.gpu)
    samples = samples_for(plain.source, calibration)
    eight_bit = {
        name: prepare(
            present, None, calibration, options | {"precision": name, "min_agreement": min_agreement}
        )
        for name in allowed
    }
    builds = {name: partial(_quantised, prepared, name) for name, prepared in eight_bit.items()}
    rebuilt = Variant.plain(*build_untuned(plain._replace(samples=samples)), plain.toolchain)
    return search(present, rebuilt, samples, deadline, builds)


def _quantised(prepared: Prepared, name: str, leader: Variant) -> Variant:
    assert prepared.samples
    source = prepared.source.calibrated(prepared.samples)
    if source.quantization and source.quantization.agreement is None:
        raise VerificationError("The model finds nothing in the images, so agreement cannot be measured.")
    toolchain = replace(prepared.toolchain, deadline=leader.toolchain.deadline)
    bundle, source = build_untuned(prepared._replace(source=source, toolchain=toolchain))
    return Variant.plain(bundle, source, toolchain, name)
