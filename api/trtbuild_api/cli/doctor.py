"""`trtbuild doctor`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import typer

from trtbuild import TrtbuildError
from trtbuild.bundle.options import Flavor
from trtbuild_api.cli.output import say


class Finding(NamedTuple):
    state: str
    """ok, absent (optional, and trtbuild works without it), or FAILED."""
    what: str
    detail: str


def doctor() -> None:
    """Show the driver, GPUs, TensorRT flavours and plugins, then build and run a tiny engine."""
    failures: set[str] = set()
    for what, check in (
        ("GPU", _gpus),
        ("driver", _driver),
        ("tensorrt", partial(_flavor, "tensorrt")),
        ("rtx", partial(_flavor, "rtx")),
        ("plugins", _efficient_nms),
        ("torch", _torch),
        ("ONNX", _onnx),
        ("build", _tiny_build),
    ):
        for state, subject, detail in _findings(what, check):
            say(f"{state:<7} {subject:<17} {'For the reason above.' if detail in failures else detail}")
            if state == "FAILED":
                failures.add(detail)
    if failures:
        raise typer.Exit(1)


def _findings(what: str, check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except (TrtbuildError, ImportError, OSError) as error:
        yield Finding("FAILED", what, str(error))


def _gpus() -> Iterator[Finding]:
    from trtbuild.gpu import gpus

    for gpu in gpus():
        yield Finding("ok", f"GPU {gpu.index}", f"{gpu.name}, {gpu.target}")


def _driver() -> Iterator[Finding]:
    from trtbuild.gpu import describe_driver, has_driver, select_gpu

    if not has_driver():
        advice = "To serve on a GPU, install NVIDIA's driver; in Docker, its container toolkit too."
        yield Finding("absent", "driver", f"Engines build, and the CPU reference serves. {advice}")
        return
    select_gpu("cuda")
    yield Finding("ok", "driver", describe_driver())


def _flavor(flavor: Flavor) -> Iterator[Finding]:
    from trtbuild.compiler import installed_flavors, toolkit
    from trtbuild.compiler.flavors import INSTALL_HINTS

    uses = {
        "tensorrt": "plugins, H100-class GPUs, and plans for trtexec, Triton or DeepStream",
        "rtx": "building without a GPU",
    }
    if flavor in installed_flavors():
        yield Finding("ok", flavor, toolkit(flavor).version)
    else:
        yield Finding("absent", flavor, f"Needed for {uses[flavor]}: {INSTALL_HINTS[flavor]}")


def _efficient_nms() -> Iterator[Finding]:
    from trtbuild.compiler import installed_flavors, toolkit
    from trtbuild.compiler.targets import EFFICIENT_NMS

    if "tensorrt" in installed_flavors() and toolkit("tensorrt").plugin_creator(EFFICIENT_NMS):
        yield Finding("ok", EFFICIENT_NMS, "registered")
    else:
        yield Finding(
            "absent",
            EFFICIENT_NMS,
            "It comes with tensorrt. Native NMS is used instead, with the same outputs.",
        )


def _onnx() -> Iterator[Finding]:
    from importlib import metadata

    try:
        yield Finding("ok", "ONNX", ", ".join(f"{n} {metadata.version(n)}" for n in ("onnx", "onnxruntime")))
    except metadata.PackageNotFoundError:
        yield Finding("absent", "ONNX", "Only needed for ONNX models: pip install 'trtbuild[onnx]'")


def _torch() -> Iterator[Finding]:
    import importlib.util

    import torch

    from trtbuild.gpu import gpus

    no_cuda = gpus() and not torch.cuda.is_available()
    caveat = ", which cannot use the GPU. Only buffers=torch and CUDA tensors need that." if no_cuda else ""
    yield Finding("ok", "torch", f"{torch.__version__}{caveat}")
    if importlib.util.find_spec("pycuda"):
        yield Finding("ok", "pycuda", "installed")
    else:
        yield Finding("absent", "pycuda", "Only needed for buffers=pycuda: pip install pycuda")


def _tiny_build() -> Iterator[Finding]:
    from trtbuild.quality.selftest import build_and_run

    toolchain, size, error = build_and_run()
    yield Finding(
        "ok",
        "build",
        f"{toolchain.kit.flavor} made a plan of {size:,} bytes for {', '.join(toolchain.targets)}",
    )
    if toolchain.gpu is None or error is None:
        yield Finding(
            "absent",
            "run",
            "No GPU here can run the plan. On an H100 or another GPU that RTX lacks, install tensorrt.",
        )
    else:
        yield Finding(
            "ok" if error < 1e-2 else "FAILED",
            "run",
            f"on {toolchain.gpu.name}, within {error:.1g} of the reference",
        )
