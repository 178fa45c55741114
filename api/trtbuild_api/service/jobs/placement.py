"""Where an evaluation runs: on a GPU that loads the engine, or on any worker's CPU."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from trtbuild import DeviceError, InputError
from trtbuild.runtime.device.gpu import Gpu, select_gpus
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.schemas import Capability, Engine
from trtbuild_api.service.settings import Settings

_CPU = "cpu"


def evaluation_queues(settings: Settings, capabilities: Iterable[Capability]) -> list[str]:
    """Those that this machine takes."""
    own = {_queue(x.flavor, x.version, gpu.target) for x in capabilities for gpu in _gpus(settings)}
    return [*sorted(own), _queue(_CPU)]


def place(engines: Sequence[Engine], device: str, queues: Collection[str]) -> tuple[Engine, str, str]:
    """Which of a name's engines to score, on what queue, and on what target."""
    for engine in sorted(engines, key=lambda x: len(x.manifest.targets)) if device != _CPU else ():
        for target in (manifest := engine.manifest).targets:
            if (queue := _queue(manifest.flavor, manifest.tensorrt_version, target)) in queues:
                return engine, queue, target
    if _queue(_CPU) not in queues:
        raise UnavailableError("No worker that can evaluate is running. Start one with `trtbuild worker`.")
    if device == "cuda":
        manifest = engines[0].manifest
        targets = ", ".join(target for engine in engines for target in engine.manifest.targets)
        raise InputError(
            f"No worker has a GPU that loads this engine, which needs {manifest.flavor} "
            f"{manifest.tensorrt_version} on {targets}. Start one, rebuild the engine, or use device=cpu."
        )
    return engines[0], _queue(_CPU), _CPU


def device_for(settings: Settings, target: str) -> str:
    if target == _CPU:
        return _CPU
    for gpu in _gpus(settings):
        if gpu.target == target:
            return f"cuda:{gpu.index}"
    raise DeviceError(f"This machine has no {target} GPU any more. Submit the evaluation again.")


def _gpus(settings: Settings) -> list[Gpu]:
    with suppress(DeviceError):  # a worker can build for RTX with no working GPU
        return select_gpus(settings.device)
    return []


def _queue(*parts: str) -> str:
    return "-".join(["evaluate", *parts])
