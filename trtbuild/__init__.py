"""Turn trained weights into a checked TensorRT engine, and run it.

The names in `__all__` are the public interface. Submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trtbuild.core.errors import BuildError, DeviceError, InputError, TrtbuildError, VerificationError
from trtbuild.core.install import require_full_install
from trtbuild.version import __version__

if TYPE_CHECKING:
    from trtbuild.builder.stages import build
    from trtbuild.core.bundle.files import Bundle
    from trtbuild.core.bundle.options import BuildOptions
    from trtbuild.core.tasks.results import Result
    from trtbuild.model import Model, load

__all__ = [
    "BuildError",
    "BuildOptions",
    "Bundle",
    "DeviceError",
    "InputError",
    "Model",
    "Result",
    "TrtbuildError",
    "VerificationError",
    "__version__",
    "build",
    "load",
]

# Imported on first use, so that a build does not wait for OpenCV.
_HOMES = {
    "build": "builder.stages",
    "Bundle": "core.bundle.files",
    "BuildOptions": "core.bundle.options",
    "load": "model",
    "Model": "model",
    "Result": "core.tasks.results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtbuild' has no attribute {name!r}")
    if name == "build":
        require_full_install("trtbuild.build")
    return getattr(importlib.import_module(f"trtbuild.{_HOMES[name]}"), name)
