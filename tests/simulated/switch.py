"""Put the simulated device in place of NVIDIA's libraries, and take it away again. Nothing is imported early."""

import ctypes
import importlib.util
import os
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tests.simulated.machine import SITE, VARIABLE, State

_originals = {}
_open_library = ctypes.CDLL.__init__


def _driver(module):
    """These stay, so that what was made on the device can be freed later. With no machine they show no GPU."""
    return import_module("tests.simulated.driver").FUNCTIONS


def _nvrtc(module):
    real = {**vars(module), **_originals.get(module.__name__, {})}
    return import_module("tests.simulated.kernels").nvrtc_functions(real) if State.machine else {}


def _rtx(module):
    replacements = {"Builder": import_module("tests.simulated.builder").RtxBuilder} if State.plans else {}
    if State.machine:
        replacements["Runtime"] = import_module("tests.simulated.engines").RtxRuntime
    return replacements


def _av(module):
    if not State.machine:
        return {}
    simulated = import_module("tests.simulated.nvdec").codec_context(module, original(module, "CodecContext"))
    return {"CodecContext": simulated}


_REPLACEMENTS = {
    "av": _av,
    "cuda.bindings.driver": _driver,
    "cuda.bindings.nvrtc": _nvrtc,
    "tensorrt_rtx": _rtx,
}


def _update(module):
    replacements, originals = (
        _REPLACEMENTS[module.__name__](module),
        _originals.setdefault(module.__name__, {}),
    )
    for name in replacements:
        originals.setdefault(name, getattr(module, name))
    vars(module).update(originals | replacements)


def original(module, name):
    return _originals.get(module.__name__, {}).get(name) or getattr(module, name)


class _Finder:
    """Replaces a library's functions once it is imported, and offers `tensorrt`."""

    def find_spec(self, name, path, target=None):
        if name == "tensorrt" and State.machine and State.machine.settings.tensorrt:
            return importlib.util.spec_from_loader(name, self)
        if name not in _REPLACEMENTS:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _update(module))
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        sys.modules["tensorrt"] = import_module("tests.simulated.full_flavor")


def _open(self, name, *arguments, **keywords):
    is_driver = State.machine and name == "libcuda.so.1"
    _open_library(self, None if is_driver else name, *arguments, **keywords)
    if State.machine and Path(str(name)).name.startswith("libnvjpeg."):  # torchvision's has a hash next
        vars(self).update(import_module("tests.simulated.nvjpeg").functions())


_FINDER = _Finder()


def plug_in(machine, plans=None):
    """Make `machine` this process's. With `None` no GPU shows, and builds leave their networks in `plans`."""
    State.machine, State.plans = machine, machine.plans if machine else plans
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        ctypes.CDLL.__init__ = _open
        for library in ("cuda.bindings.driver", "tensorrt_rtx"):
            if library in sys.modules:
                _update(sys.modules[library])
    for library in ("cuda.bindings.nvrtc", "tensorrt_rtx", "av"):
        if library in sys.modules:
            _update(sys.modules[library])
    sys.modules.pop("tensorrt", None)
    if machine and not machine.settings.tensorrt:
        sys.modules["tensorrt"] = None  # hides a real one
    forget_the_machine()


def forget_the_machine():
    """A program asks once which GPUs there are. Its cached functions without parameters hold such answers."""
    for name, module in list(sys.modules.items()):
        if name.startswith("trtbuild"):
            for value in list(vars(module).values()):
                if type(value).__name__ == "_lru_cache_wrapper" and not _has_parameters(value.__wrapped__):
                    value.cache_clear()


def _has_parameters(function):
    return not hasattr(function, "__code__") or function.__code__.co_argcount


@contextmanager
def plugged_in(machine, plans=None):
    """As `plug_in`, for this process and for the children that it starts meanwhile."""
    others = [
        path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", str(SITE))
    ]
    without = {VARIABLE: None, "PYTHONPATH": os.pathsep.join(others) or None, "TRTBUILD_DEVICE": "cpu"}
    variables = machine.environment | {"TRTBUILD_DEVICE": None} if machine else without
    before, state = {name: os.environ.get(name) for name in variables}, (State.machine, State.plans)
    _set_variables(variables)
    plug_in(machine, plans)
    try:
        yield machine
    finally:
        _set_variables(before)
        plug_in(*state)


def _set_variables(variables):
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
