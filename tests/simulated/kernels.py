"""A kernel is its own source, compiled for the host. NVRTC really compiles it too, and its cubin carries the source."""

import ctypes
import functools
import hashlib
import json
import math
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.simulated.faults import planted
from tests.simulated.lock import unlocked
from tests.simulated.memory import MEMORY, POISON, RANGE_BYTES, CudaError
from tests.simulated.streams import Handled

_MARK = b"\0simulated source\0"
_SHIM = Path(__file__).with_name("host_cuda.h")
# The sanitisers only put a call before each access. The shim answers those calls itself.
_FLAGS = (
    "-std=c++17 -O1 -shared -fPIC -w -pipe -nostdlib -fvisibility=hidden -fno-strict-aliasing -fno-exceptions "
    "-fno-threadsafe-statics -fno-stack-protector -fcf-protection=none -fsanitize=kernel-address,alignment,bounds "
    "--param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 --param asan-globals=0 "
    "-fno-weak "  # or an inline function's shared memory could not share a section with the rest
    "-Wl,-Bsymbolic"  # or `_end` would be the interpreter's
)
_FAULTS = {1: "ILLEGAL_ADDRESS", 2: "MISALIGNED_ADDRESS", 3: "LAUNCH_TIMEOUT"}
_turns = {}
"""A lock for each library, whose threads and shared memory are static."""


def nvrtc_functions(real):
    """In place of those of `cuda.bindings.nvrtc`, whose own are in `real`."""
    programs = {}

    def trailer(prog):
        return _MARK + json.dumps(programs[int(prog)]).encode()

    def nvrtcVersion():
        """No real release has this version, so a cache of these cubins is never read for a real GPU."""
        status, major, minor = real["nvrtcVersion"]()
        return status, major, minor + 1000

    def nvrtcCreateProgram(src, name, numHeaders, headers, includeNames):
        status, prog = real["nvrtcCreateProgram"](src, name, numHeaders, headers, includeNames)
        programs[int(prog)] = {"source": src.decode()}
        return status, prog

    def nvrtcCompileProgram(prog, numOptions, options):
        programs[int(prog)]["options"] = [option.decode() for option in options]
        return real["nvrtcCompileProgram"](prog, numOptions, options)

    def nvrtcGetCUBINSize(prog):
        status, size = real["nvrtcGetCUBINSize"](prog)
        return status, size + len(trailer(prog))

    def nvrtcGetCUBIN(prog, cubin):
        result = real["nvrtcGetCUBIN"](prog, cubin)
        cubin[-len(trailer(prog)) :] = trailer(prog)
        return result

    functions = nvrtcVersion, nvrtcCreateProgram, nvrtcCompileProgram, nvrtcGetCUBINSize, nvrtcGetCUBIN
    return {function.__name__: function for function in functions}


@functools.cache
def host_library(source, entry, defines):
    """Kept on disk under a hash of all that goes into it, for other processes and later runs."""
    source = re.sub(
        r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w ]+?)\s+(\w+)\[\];",
        r"\1* const \2 = (\1*)host::dynamic_shared;",
        source,
    )
    flags = [*_FLAGS.split(), *defines, f"-DENTRY={entry}", *["-DHAS_HALF"] * ("struct Half" in source)]
    whole = _SHIM.read_text().replace("#include KERNEL", source)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtbuild-simulated-kernels"
    path = folder / f"{hashlib.sha256(f'{flags}{whole}'.encode()).hexdigest()}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = ["g++", *flags, "-x", "c++", "-", "-o", f"{scratch}/kernel.so", "-lm", "-lc", "-lgcc"]
            subprocess.run(command, input=whole.encode(), check=True)
            Path(scratch, "kernel.so").replace(path)
    return ctypes.CDLL(str(path))


class Module(Handled):
    def __init__(self, image, context):
        if not image.startswith(b"\x7fELF") or _MARK not in image:
            raise CudaError("INVALID_IMAGE")
        program = json.loads(image.rpartition(_MARK)[2])
        major, minor = divmod(int(re.search(r"sm_(\d+)", " ".join(program["options"]))[1]), 10)
        if major != context.capability // 10 or minor > context.capability % 10:
            raise CudaError("NO_BINARY_FOR_GPU")
        super().__init__()
        self.context, self.source = context, program["source"]
        self.defines = tuple(option for option in program["options"] if option.startswith("-D"))


class Function(Handled):
    def __init__(self, module, name):
        if not re.search(rf"\b{name}\s*\(", module.source):
            raise CudaError("NOT_FOUND")
        super().__init__()
        self.context, self.most_shared_bytes = module.context, 48 << 10
        self._source, self._entry = module.source, (name, module.defines)
        sizes = (ctypes.c_uint * 256)()
        with unlocked():
            self._sizes = sizes[: host_library(self._source, *self._entry).host_parameter_sizes(sizes)]

    def bind(self, grid, block, shared_bytes, parameters):
        """The launch as a piece of work. As in CUDA, the parameters are copied now."""
        if min(*grid, *block) < 1 or math.prod(block) > 1024 or max(grid[1:]) > 65535:
            raise CudaError("INVALID_VALUE")
        if shared_bytes > self.most_shared_bytes:
            raise CudaError("INVALID_VALUE")
        values = self._copied(parameters)

        def work():
            edit = planted(self.context.machine, "upload", "preprocessing", "selection", "masks", "maps")
            library = host_library(edit(self._source) if edit else self._source, *self._entry)
            pointers = (ctypes.c_char_p * len(values))(*values)
            numbers = (*grid, *block, MEMORY.base, RANGE_BYTES, MEMORY.map_address, self.context.index + 1)
            numbers += self.context.machine.settings.seed, shared_bytes, int.from_bytes(POISON, "little")
            with _turns.setdefault(library._name, threading.Lock()):
                fault = library.host_launch(pointers, (ctypes.c_uint64 * len(numbers))(*numbers))
            if fault:
                raise CudaError(_FAULTS[fault], "in a kernel")

        return work

    def _copied(self, parameters):
        if isinstance(parameters, tuple):  # the bindings' other form: values, and their ctypes
            values = [bytes(v if kind is None else kind(v)) for v, kind in zip(*parameters, strict=True)]
            if list(map(len, values)) != self._sizes:
                raise CudaError("INVALID_VALUE", "the parameters are not the kernel's")
            return values
        array = ctypes.c_void_p * len(self._sizes)
        pointers = (
            array.from_address(parameters) if isinstance(parameters, int) else array.from_buffer(parameters)
        )
        return [ctypes.string_at(pointer, size) for pointer, size in zip(pointers, self._sizes, strict=True)]
