"""Turn trained weights into a checked TensorRT engine, and run it.

The names in `__init__.pyi` are the public interface. Each is imported on first use, so that a build does not wait for
OpenCV. Submodules are internal.
"""

import lazy_loader

from trtbuild.core.install import require_full_install

_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in ("build", "tune"):
        require_full_install(f"trtbuild.{name}")
    return _public(name)
