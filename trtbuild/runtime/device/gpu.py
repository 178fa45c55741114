"""The CUDA driver: which GPUs there are, and checked calls into it."""

import ctypes
import functools
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from trtbuild.core.errors import DeviceError, InputError

# The driver tells only which CUDA it supports. People know it by its release, as nvidia-smi shows it.
_DRIVER_RELEASES = {12000: 525, 12010: 530, 12020: 535, 12030: 545, 12040: 550, 12050: 555, 12060: 560}
_DRIVER_RELEASES |= {12070: 565, 12080: 570, 12090: 575, 13000: 580}


@functools.cache
def has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def driver() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: Any) -> Any:
    """Call the driver and return the call's one result, if it has one."""
    status, *results = getattr(driver(), function)(*arguments)
    if status:
        raise DeviceError(f"CUDA call {function} failed with {status.name}.")
    return results[0] if results else None


def describe_driver() -> str:
    version = call("cuDriverGetVersion")
    cuda = f"CUDA {version // 1000}.{version % 1000 // 10}"
    return f"r{_DRIVER_RELEASES[version]}, {cuda}" if version in _DRIVER_RELEASES else cuda


def check_driver() -> None:
    """Refuse a driver that is older than the installed wheels, where TensorRT would give only a null pointer."""
    if not has_driver() or (supported := call("cuDriverGetVersion") // 1000) >= 13:
        return
    found = f"The NVIDIA driver ({describe_driver()}) is too old"
    if supported < 12:
        raise DeviceError(
            f"{found}. Update it to r580 or later, or to r535 or later for the CUDA 12 install in docs/install.md."
        )
    if packages := _packages_for_cuda_13():
        raise DeviceError(
            f"{found} for the CUDA 13 packages here ({', '.join(packages)}), which need r580 or later. Update it, "
            "or install for CUDA 12 in a new environment: `python deploy/requirements.py --cuda 12 >cuda12.txt "
            "&& pip install -r cuda12.txt && pip install --no-deps .`, or with Docker, `--build-arg CUDA=12`."
        )


def _packages_for_cuda_13() -> list[str]:
    from importlib import metadata

    found = []
    for name in ("cuda-bindings", "tensorrt-cu13", "tensorrt-rtx-cu13"):
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(name)
            if name.endswith("-cu13") or not version.startswith("12."):
                found.append(f"{name} {version}")
    return found


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    target: str
    """Compute capability, as in `sm89`."""

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which torch, CuPy and TensorRT share."""
        return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", self.index))

    @functools.cached_property
    def _probe_stream(self) -> Any:
        return call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)

    @property
    def memory_bytes(self) -> int:
        return int(call("cuDeviceTotalMem", call("cuDeviceGet", self.index)))

    def check_health(self) -> None:
        """After a fatal error, such as an illegal address, every call on the context fails until a restart."""
        with self.current():
            call("cuStreamSynchronize", self._probe_stream)

    def current(self) -> AbstractContextManager[None]:
        """Make this GPU the calling thread's, and restore the caller's own afterwards."""
        return self._current

    @functools.cached_property
    def _current(self) -> "_Current":
        return _Current(self.context)


class _Current:
    """Every call passes through it, and a generator would take twice the time."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        driver().cuCtxPopCurrent()


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """The visible GPUs. Empty with no driver or no device; a driver that fails is an error."""
    if not has_driver():
        return ()
    (status,) = driver().cuInit(0)
    if status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
        return ()
    if status:
        raise DeviceError(
            f"The NVIDIA driver is installed but does not start ({status.name}). Check nvidia-smi."
        )
    return tuple(_describe(index) for index in range(call("cuDeviceGetCount")))


def _describe(index: int) -> Gpu:
    device, attributes = call("cuDeviceGet", index), driver().CUdevice_attribute
    major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
    return Gpu(index, name, f"sm{major}{minor}")


def check_device_name(device: str) -> str:
    kind, colon, index = str(device).partition(":")  # Ultralytics' users pass a number
    if device not in ("auto", "cpu") and (kind != "cuda" or (colon and not index.isdecimal())):
        raise InputError(f"Unknown device {device!r}: use auto, cpu, cuda or cuda:N.")
    return device


def select_gpu(device: str) -> Gpu | None:
    """The GPU that `device` names, or `None` for the CPU."""
    if check_device_name(device) == "cpu" or (device == "auto" and not has_driver()):
        return None
    index = int(device.partition(":")[2] or 0)
    if not has_driver():
        raise DeviceError(f"Device {device} needs an NVIDIA driver, and none is installed. Use device=cpu.")
    if index >= len(gpus()):
        raise DeviceError(
            f"There is no GPU {index}: the NVIDIA driver shows {len(gpus())}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device=cpu."
        )
    check_driver()
    return gpus()[index]


def select_gpus(device: str) -> list[Gpu]:
    """For a server: every GPU, unless `device` names one."""
    first = select_gpu(device)
    return [] if first is None else [first] if ":" in device else list(gpus())
