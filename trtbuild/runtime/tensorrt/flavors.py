"""`tensorrt` and `tensorrt-rtx` behind one interface, imported on first use."""

import functools
import importlib
import importlib.util
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import trtbuild_plugins
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.options import Flavor
from trtbuild.core.errors import BuildError, DeviceError
from trtbuild.runtime.device.gpu import Gpu

_MODULES: dict[Flavor, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
INSTALL_HINTS = {
    "tensorrt": "pip install 'tensorrt>=10.8,<12' (for CUDA 12, tensorrt-cu12)",
    "rtx": "pip install 'tensorrt-rtx>=1.6,<2' (for CUDA 12, tensorrt-rtx-cu12; x86-64 Linux and Windows only)",
}
_OLDEST: dict[Flavor, tuple[int, int]] = {"tensorrt": (10, 8), "rtx": (1, 6)}  # 10.8 brought add_cumulative
_REBUILD = "Rebuild it on this machine with `trtbuild build BUNDLE -o NEW`, or use device=cpu."
WORKSPACE_VARIABLE = "TRTBUILD_BUILD_WORKSPACE_MB"
_JETPACK_MARK = Path("/etc/nv_tegra_release")
_log = logging.getLogger("trtbuild.tensorrt")


def installed_flavors() -> list[Flavor]:
    return [flavor for flavor, module in _MODULES.items() if importlib.util.find_spec(module)]


class Toolkit:
    """One flavour's module, and the one logger that TensorRT allows a process."""

    def __init__(self, flavor: Flavor) -> None:
        try:
            self.trt: Any = importlib.import_module(_MODULES[flavor])
        except (ImportError, OSError) as error:
            raise BuildError(
                f"The {flavor} flavour does not import ({error}). Run: {INSTALL_HINTS[flavor]}"
            ) from error
        self.flavor = flavor
        self.version: str = self.trt.__version__
        self.release = tuple(map(int, self.version.split(".")[:2]))
        self._check_release()
        self._listeners: dict[object, tuple[int, list[str]]] = {}
        self._listeners_lock = threading.Lock()
        self.logger = self._make_logger()
        if flavor == "tensorrt":
            self.trt.init_libnvinfer_plugins(self.logger, "")
            trtbuild_plugins.register(self.trt)

    def _check_release(self) -> None:
        """A system's own TensorRT, such as JetPack's, is not held to the versions that pip asks for."""
        if self.release < (oldest := _OLDEST[self.flavor]):
            jetson = " JetPack 6 cannot be upgraded that way: see docs/install.md." * _JETPACK_MARK.exists()
            raise BuildError(
                f"{self.flavor} {self.version} is too old: trtbuild needs {oldest[0]}.{oldest[1]} or later. "
                f"Run: {INSTALL_HINTS[self.flavor]}.{jetson}"
            )

    def arithmetic(self, precision: str, gpu: Gpu | None) -> str:
        """From Ampere on, RTX rounds an FP32 convolution's operands to 10 bits, whatever the TF32 flag says."""
        has_tf32 = self.flavor == "rtx" and gpu is not None and gpu.target != "sm75"
        return "tf32" if precision == "fp32" and has_tf32 and not tf32_is_overridden() else precision

    def plugin_creator(self, name: str) -> Any:
        """`None` if the plugin is not registered. RTX has no plugins."""
        return (
            self.trt.get_plugin_registry().get_creator(name, "1", "") if self.flavor == "tensorrt" else None
        )

    @contextmanager
    def errors(self, level: int = logging.ERROR) -> Iterator[list[str]]:
        """Collect what TensorRT logs at `level` or above: a failed call itself returns only `None` or `False`."""
        messages: list[str] = []
        token = object()
        with self._listeners_lock:
            self._listeners[token] = level, messages
        try:
            yield messages
        finally:
            with self._listeners_lock:
                del self._listeners[token]

    def _record(self, severity: Any, message: str) -> None:
        # Severities run from 0, an internal error, to 4, verbose.
        level = (logging.ERROR, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)[int(severity)]
        _log.log(level, "%s", message)
        with self._listeners_lock:
            for least, messages in self._listeners.values():
                if level >= least:
                    messages.append(message)

    def _make_logger(self) -> Any:
        record = self._record
        return type(
            "Logger", (self.trt.ILogger,), {"log": lambda _, severity, message: record(severity, message)}
        )()


def tf32_is_overridden() -> bool:
    """NVIDIA's switch for the whole process. RTX obeys it, but it is not ours to set: it reaches torch too."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


@functools.cache
def toolkit(flavor: Flavor) -> Toolkit:
    return Toolkit(flavor)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """TensorRT repeats a warning for every layer that it applies to, and again for a second plan."""
    first: dict[str, logging.LogRecord] = {}

    def is_new(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or first.setdefault(record.getMessage(), record) is record

    _log.addFilter(is_new)
    try:
        yield
    finally:
        _log.removeFilter(is_new)


def reasons(messages: list[str]) -> str:
    # RTX follows any error with complaints about the missing driver, which a build does not need.
    causes = [message for message in dict.fromkeys(messages) if "catchCudaError" not in message] or messages
    text = " ".join(causes[:3]) or "TensorRT gave no reason."
    if any("workspace" in cause.lower() for cause in causes):
        return f"{text} Raise {WORKSPACE_VARIABLE}, or lower max_batch or the input size."
    return text


def check_loadable(manifest: Manifest, gpu: Gpu) -> None:
    """Name both sides of a mismatch: TensorRT's own message for one is a serialisation assertion."""
    built_with = f"{manifest.flavor} {manifest.tensorrt_version}"
    if manifest.flavor not in installed_flavors():
        raise DeviceError(
            f"The plan needs {built_with}, which is not installed: {INSTALL_HINTS[manifest.flavor]}. {_REBUILD}"
        )
    if (installed := toolkit(manifest.flavor).version) != manifest.tensorrt_version:
        raise DeviceError(f"The plan was built with {built_with}, and {installed} is installed. {_REBUILD}")
    if gpu.target not in manifest.targets:
        raise DeviceError(
            f"The plan was built for {', '.join(manifest.targets)}, and the {gpu.name} is {gpu.target}. {_REBUILD}"
        )
