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


def place(
    engines: Sequence[Engine], against: Sequence[Engine], device: str, queues: Collection[str]
) -> tuple[Engine, Engine | None, str, str]:
    """Which of a name's engines to score, against which other, on what queue, and on what target."""
    others = {queue: engine for engine, queue, _ in reversed(_placements(against))}
    for engine, queue, target in _placements(engines) if device != _CPU else ():
        if queue in queues and (queue in others or not against):
            return engine, others.get(queue), queue, target
    if _queue(_CPU) not in queues:
        raise UnavailableError("No worker that can evaluate is running. Start one with `trtbuild worker`.")
    if device == "cuda":
        what = f"this engine, which needs {_needs(engines)}"
        what += f", and the other, which needs {_needs(against)}" if against else ""
        raise InputError(
            f"No worker has a GPU that loads {what}. Start one, rebuild the engine, or use device=cpu."
        )
    return engines[0], next(iter(against), None), _queue(_CPU), _CPU


def _placements(engines: Sequence[Engine]) -> list[tuple[Engine, str, str]]:
    """With each queue and target. An engine for one GPU comes before a portable one."""
    return [
        (engine, _queue(engine.manifest.flavor, engine.manifest.tensorrt_version, target), target)
        for engine in sorted(engines, key=lambda x: len(x.manifest.targets))
        for target in engine.manifest.targets
    ]


def _needs(engines: Sequence[Engine]) -> str:
    targets = ", ".join(target for engine in engines for target in engine.manifest.targets)
    return f"{engines[0].manifest.flavor} {engines[0].manifest.tensorrt_version} on {targets}"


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
