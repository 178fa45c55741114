"""What every export needs: a plan for TensorRT proper, its caveats, and class names that keep to one line."""

import itertools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trtbuild.core.bundle.manifest import Manifest

REVERIFY = "Rebuild it on the GPU, with verify on and calibration samples."


class Exported(NamedTuple):
    path: Path
    """Of the file that a user needs next."""
    notes: list[str]


def unloadable(manifest: Manifest, runtime: str) -> str:
    """Why `runtime` cannot load the plan on any GPU, or nothing."""
    if manifest.flavor == "rtx":
        return f"This plan loads only in TensorRT-RTX, and {runtime} runs TensorRT"
    if len(manifest.targets) != 1 or not re.fullmatch(r"sm[0-9]{2,3}", manifest.targets[0]):
        return "This bundle's manifest does not name one kind of GPU"
    return ""


def rebuild_advice(manifest: Manifest, path: Path, runtime: str) -> str:
    path = path.resolve()
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    outputs = (path.with_name(f"{path.stem}-{runtime.lower()}{suffix}.trt") for suffix in suffixes)
    output = next(output for output in outputs if not output.exists())
    flags = ["--flavor", "tensorrt"]
    if not manifest.is_onnx:  # what RTX built from plain layers would otherwise become Python plugins
        flags += ["--plugins", "off"]
    if manifest.requested.get("nms") == "efficient":
        flags += ["--nms", "native"]
    command = shlex.join(["trtbuild", "build", str(path), "-o", str(output), *flags])
    return (
        f"Rebuild it on the kind of GPU that {runtime} will use, with the TensorRT version that {runtime} has "
        f"there, and export the new bundle:\n  {command}"
    )


def caveats(manifest: Manifest, runtime: str, remedy: str = REVERIFY) -> Iterator[str]:
    report, (target,) = manifest.verification, manifest.targets
    yield f"{runtime} must have TensorRT {manifest.tensorrt_version}, and its GPU must be {target}."
    advice = " To check the model on its GPU, run `trtbuild bench` on the bundle there."
    yield f"{runtime} runs no self-check." + advice * bool(manifest.self_check)
    if report.status != "passed" or not report.engine_run:
        why = f"verification was {report.status}" if report.status != "passed" else "it has not run on a GPU"
        yield f"This plan is unverified: {why}. {remedy}"


def on_one_line(name: str) -> str:
    """For a file of labels, where a class is found by its line."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda found: ascii(found[0])[1:-1], name)
