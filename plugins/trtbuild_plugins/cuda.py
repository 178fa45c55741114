"""Compile kernels with NVRTC, keep them on disk, and launch them."""

import ctypes
import functools
import hashlib
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild_plugins.launch import THREADS, Fill, Kernel, Step


class CudaError(RuntimeError):
    """NVRTC or the driver refused a call."""


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtbuild"
    return Path(os.environ.get("TRTBUILD_CACHE_DIR") or default) / "kernels"


def compile_source(source: str, architecture: str) -> bytes:
    """A cubin for `architecture`, as in `sm_90`. Needs no GPU."""
    from cuda.bindings import nvrtc

    identity = f"{_call(nvrtc.nvrtcVersion)} {architecture} {source}"
    path = _cache_folder() / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:  # the driver would crash on a damaged cubin
            return stored[32:]
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"--std=c++17", f"-arch={architecture}".encode()])
        if status:
            log = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CudaError(f"NVRTC cannot compile for {architecture}: {log.decode(errors='replace')}")
        cubin = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    with suppress(OSError):  # losing the cache costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(uuid.uuid4().hex)
        scratch.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        scratch.replace(path)
    return bytes(cubin)


@functools.cache
def _function(kernel: Kernel, context_id: int) -> Any:
    from cuda.bindings import driver

    device, attributes = _call(driver.cuCtxGetDevice), driver.CUdevice_attribute
    ask = functools.partial(_call, driver.cuDeviceGetAttribute)
    major = ask(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = ask(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    module = _call(driver.cuModuleLoadData, compile_source(kernel.source(), f"sm_{major}{minor}"))
    return _call(driver.cuModuleGetFunction, module, b"run")


def current_context_id() -> int:
    from cuda.bindings import driver

    return int(_call(driver.cuCtxGetId, _call(driver.cuCtxGetCurrent)))


class Program:
    """Steps, compiled and loaded in the current CUDA context, so that running them allocates nothing."""

    def __init__(self, steps: Sequence[Step]) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._steps = [
            (step, None if isinstance(step, Fill) else _function(step.kernel, current_context_id()))
            for step in steps
        ]

    def enqueue(self, addresses: Sequence[int], stream: int) -> None:
        """`addresses` are the inputs', the outputs' and the workspace's, each a multiple of 16."""
        if any(address % 16 for address in addresses):
            raise CudaError("A tensor's address is not a multiple of 16 bytes")
        driver = self._driver
        for step, function in self._steps:
            if isinstance(step, Fill):
                _call(driver.cuMemsetD8Async, addresses[step.buffer], step.byte, step.size, stream)
                continue
            argument = ctypes.create_string_buffer(step.argument(addresses))
            pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
            shape = (step.blocks, 1, 1, THREADS, 1, 1)
            _call(driver.cuLaunchKernel, function, *shape, 0, stream, ctypes.addressof(pointers), 0)
