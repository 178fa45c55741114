"""Decide which TensorRT builds the plan, and for which GPUs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError
from trtbuild.runtime.device.gpu import Gpu, check_driver, gpus
from trtbuild.runtime.tensorrt.flavors import INSTALL_HINTS, Toolkit, installed_flavors, toolkit

EFFICIENT_NMS = "EfficientNMS_TRT"
_FIRST_WITH_FP8 = 89
_JETSON = ("sm87", "sm101", "sm110")  # Orin and Thor: JetPack has no hardware compatibility


@dataclass(frozen=True)
class Toolchain:
    kit: Toolkit
    targets: tuple[str, ...]
    gpu: Gpu | None
    """The local GPU, if it can run the plan."""
    portable: bool = False
    """The targets are RTX's own default set."""
    one_stream: bool = False
    """Branches that run side by side cannot share memory, which is what patches are for."""
    settings: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Attributes of TensorRT's builder config, which tuning varies."""
    deadline: float = math.inf
    """By `time.monotonic`. A build that passes it fails at its next step."""

    @property
    def may_run_tf32(self) -> bool:
        """On any GPU that the plan is for."""
        return self.kit.flavor == "rtx" and self.targets != ("sm75",)

    @property
    def suits_other_models(self) -> bool:
        """Whether `tensorrt` can make the plan suit every GPU of its compute capability, as RTX's always do."""
        return (
            self.kit.flavor == "tensorrt" and self.kit.release >= (10, 9) and self.targets[0] not in _JETSON
        )

    def resolve_nms(self, options: BuildOptions) -> str:
        available = options.plugins != "off" and self.kit.plugin_creator(EFFICIENT_NMS) is not None
        if options.nms == "efficient" and not available:
            raise InputError(
                f"nms=efficient needs the {EFFICIENT_NMS} plugin, which {self.kit.flavor} {self.kit.version} "
                "lacks. Use nms=native, which has the same outputs."
            )
        return ("efficient" if available else "native") if options.nms == "auto" else options.nms


def rtx_targets(kit: Toolkit) -> list[str]:
    names = [name.lower() for name in kit.trt.ComputeCapability.__members__ if name.startswith("SM")]
    return sorted(names, key=lambda name: int(name[2:]))


def _rtx_runs_on(kit: Toolkit, target: str) -> bool:
    offered = rtx_targets(kit)
    # Hopper is in no release's support matrix, but before 1.7 it was not refused, and it works.
    tolerated = target == "sm90" and kit.release < (1, 7)
    return target in offered or int(target[2:]) > int(offered[-1][2:]) or tolerated


def resolve_toolchain(options: BuildOptions) -> Toolchain:
    if options.tune and not gpus():
        raise InputError("Tuning times plans on a GPU, and there is none. Tune where the bundle will serve.")
    toolchain = _for_options(options)
    if options.tune and not toolchain.gpu:
        raise InputError(
            f"Tuning times plans on a GPU, and none here runs one for {', '.join(toolchain.targets)}. "
            f"Tune where the bundle will serve, or build it for the {gpus()[0].name}."
        )
    return toolchain


def _for_options(options: BuildOptions) -> Toolchain:
    toolchain = replace(_for_any_precision(options), one_stream=options.patches not in (None, (1, 1)))
    if toolchain.gpu:
        check_driver()
    if options.precision != "fp8":
        return toolchain
    targets = tuple(name for name in toolchain.targets if int(name[2:]) >= _FIRST_WITH_FP8)
    if not targets:
        lacking = f"the {toolchain.gpu.name} ({toolchain.gpu.target})" if toolchain.gpu else options.target
        raise InputError(
            f"precision=fp8 needs sm{_FIRST_WITH_FP8} or later, and {lacking} has no FP8. "
            "Use precision=int8, or target=portable to build for the GPUs that have it."
        )
    gpu = toolchain.gpu if toolchain.gpu and toolchain.gpu.target in targets else None
    return replace(toolchain, targets=targets, gpu=gpu, portable=False)


def _for_any_precision(options: BuildOptions) -> Toolchain:
    gpu = next(iter(gpus()), None)
    flavor, target = options.flavor, options.target
    gpu = next((other for other in gpus() if other.target == target), gpu)
    for_this_gpu = gpu is not None and target in ("auto", "current", gpu.target)
    if flavor == "auto":
        flavor = "tensorrt" if for_this_gpu and "tensorrt" in installed_flavors() else "rtx"
    if gpu is None and (flavor == "tensorrt" or target == "current"):
        asked = "flavor=tensorrt" if flavor == "tensorrt" else "target=current"
        raise InputError(
            f"{asked} needs a GPU, and there is none. flavor=rtx with target=auto builds without one."
        )
    if gpu is not None and for_this_gpu:
        if flavor == "rtx" and not _rtx_runs_on(toolkit("rtx"), gpu.target):
            # It would build without complaint, and then refuse its own plan.
            raise InputError(
                f"TensorRT-RTX {toolkit('rtx').version} does not run on the {gpu.name} ({gpu.target}). Use "
                f"flavor=tensorrt, or target=portable to build for other GPUs. Run: {INSTALL_HINTS['tensorrt']}"
            )
        return Toolchain(toolkit(flavor), (gpu.target,), gpu)
    if gpu is not None and flavor == "tensorrt":
        raise InputError(
            f"flavor=tensorrt builds only for its own GPU, {gpu.target}. For {target}, use flavor=rtx."
        )

    kit = toolkit("rtx")
    offered = rtx_targets(kit)
    if target in ("auto", "portable"):
        portable = tuple(name for name in offered if name != "sm75")
        return Toolchain(kit, portable, gpu if gpu and gpu.target in portable else None, portable=True)
    if target not in offered:
        raise InputError(
            f"TensorRT-RTX cannot build for {target} from here; it offers {', '.join(offered)}. "
            "Build on a machine that has that GPU."
        )
    return Toolchain(kit, (target,), None)
