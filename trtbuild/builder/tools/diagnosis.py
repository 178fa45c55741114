"""What this machine has and lacks, ending with the smallest real build and run."""

import importlib.util
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib import metadata
from typing import NamedTuple

import numpy as np

from trtbuild.builder.compiler import compile_graph, installed_flavors, resolve_toolchain, toolkit
from trtbuild.builder.compiler.plan import load_graph_plan
from trtbuild.builder.compiler.targets import EFFICIENT_NMS
from trtbuild.builder.graph import Graph
from trtbuild.builder.ops import OPS
from trtbuild.core.bundle.options import BuildOptions, Flavor
from trtbuild.core.errors import TrtbuildError
from trtbuild.runtime.device.gpu import describe_driver, gpus, has_driver, select_gpu
from trtbuild.runtime.tensorrt.flavors import INSTALL_HINTS


class Finding(NamedTuple):
    state: str
    """ok, absent (optional, and trtbuild works without it), or FAILED."""
    what: str
    detail: str


def diagnose() -> Iterator[Finding]:
    for what, check in (
        ("GPU", _gpus),
        ("driver", _driver),
        ("tensorrt", partial(_flavor, "tensorrt")),
        ("rtx", partial(_flavor, "rtx")),
        ("plugins", _efficient_nms),
        ("torch", _torch),
        ("ONNX", _onnx),
        ("video", _video),
        ("build", _tiny_build),
    ):
        try:
            yield from check()
        except (TrtbuildError, ImportError, OSError) as error:
            yield Finding("FAILED", what, str(error))


def _gpus() -> Iterator[Finding]:
    for gpu in gpus():
        yield Finding("ok", f"GPU {gpu.index}", f"{gpu.name}, {gpu.target}")


def _driver() -> Iterator[Finding]:
    if not has_driver():
        advice = "To serve on a GPU, install NVIDIA's driver; in Docker, its container toolkit too."
        yield Finding("absent", "driver", f"Engines build, and the CPU reference serves. {advice}")
        return
    select_gpu("cuda")
    yield Finding("ok", "driver", describe_driver())


def _flavor(flavor: Flavor) -> Iterator[Finding]:
    uses = {
        "tensorrt": "plugins, H100-class GPUs, and plans for trtexec, Triton or DeepStream",
        "rtx": "building without a GPU",
    }
    if flavor in installed_flavors():
        yield Finding("ok", flavor, toolkit(flavor).version)
    else:
        yield Finding("absent", flavor, f"Needed for {uses[flavor]}: {INSTALL_HINTS[flavor]}")


def _efficient_nms() -> Iterator[Finding]:
    if "tensorrt" in installed_flavors() and toolkit("tensorrt").plugin_creator(EFFICIENT_NMS):
        yield Finding("ok", EFFICIENT_NMS, "registered")
    else:
        yield Finding(
            "absent",
            EFFICIENT_NMS,
            "It comes with tensorrt. Native NMS is used instead, with the same outputs.",
        )


def _onnx() -> Iterator[Finding]:
    try:
        yield Finding("ok", "ONNX", ", ".join(f"{n} {metadata.version(n)}" for n in ("onnx", "onnxruntime")))
    except metadata.PackageNotFoundError:
        yield Finding("absent", "ONNX", "Only needed for ONNX models: pip install 'trtbuild[onnx]'")


def _video() -> Iterator[Finding]:
    if not importlib.util.find_spec("av"):
        yield Finding("absent", "video", "Only needed for videos and cameras: pip install 'trtbuild[video]'")
        return
    from trtbuild.runtime.video.nvdec import why_not_nvdec

    yield Finding("ok", "video", f"PyAV {metadata.version('av')}")
    for gpu in gpus():
        if reason := why_not_nvdec(gpu):
            yield Finding("absent", f"NVDEC {gpu.index}", f"A test video is decoded on the CPU: {reason}.")
        else:
            yield Finding("ok", f"NVDEC {gpu.index}", "It decodes H.264 as the CPU does.")


def _torch() -> Iterator[Finding]:
    import torch

    no_cuda = gpus() and not torch.cuda.is_available()
    caveat = ", which cannot use the GPU. Only buffers=torch and CUDA tensors need that." if no_cuda else ""
    yield Finding("ok", "torch", f"{torch.__version__}{caveat}")
    if importlib.util.find_spec("pycuda"):
        yield Finding("ok", "pycuda", "installed")
    else:
        yield Finding("absent", "pycuda", "Only needed for buffers=pycuda: pip install pycuda")


def _tiny_build() -> Iterator[Finding]:
    # Here, so that a torch or an OpenCV that does not import is a finding.
    from trtbuild.builder.reference.executor import ReferenceExecutor

    random = np.random.default_rng(0)
    g = Graph(OPS)
    x = g.input("x", "float32", (1, 8, 16, 16))
    g.outputs["y"] = g.op("silu", g.op("conv", x, g.constant(random.normal(0, 0.1, (8, 8, 3, 3)), "float32")))
    toolchain = resolve_toolchain(BuildOptions())
    plan = compile_graph(g, toolchain)
    targets = ", ".join(toolchain.targets)
    yield Finding("ok", "build", f"{toolchain.kit.flavor} made a plan of {len(plan):,} bytes for {targets}")
    if toolchain.gpu is None:
        advice = "On an H100 or another GPU that RTX lacks, install tensorrt."
        yield Finding("absent", "run", f"No GPU here can run the plan. {advice}")
        return
    inputs = {"x": random.random(x.shape, np.float32)}
    with closing(load_graph_plan(g, plan, toolchain)) as engine:
        error = np.abs(engine.infer(inputs)["y"] - ReferenceExecutor(g).infer(inputs)["y"]).max()
    state = "ok" if error < 1e-2 else "FAILED"
    yield Finding(state, "run", f"on {toolchain.gpu.name}, within {error:.1g} of the reference")
