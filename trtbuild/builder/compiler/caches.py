"""What each flavour keeps on disk: kernel timings when building, compiled kernels when loading.

Writes are atomic and the last writer wins. Losing a cache costs only time, so no fault here is an error.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trtbuild.builder.compiler.targets import Toolchain, tf32_is_overridden
from trtbuild.core.files import cache_dir, write_file
from trtbuild.runtime.tensorrt.flavors import Toolkit


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _save(path: Path, cache: Any) -> None:
    with suppress(OSError):
        write_file(path, bytes(cache.serialize()))


@contextmanager
def timing_cache(config: Any, toolchain: Toolchain) -> Iterator[None]:
    if toolchain.kit.flavor != "tensorrt":  # RTX times nothing, and a cache would make it need a GPU
        yield
        return
    # Timings hold only for the builder settings that they were taken with.
    name = f"{toolchain.kit.version}-{toolchain.targets[0]}" + "-any-model" * toolchain.suits_other_models
    path = cache_dir() / "timing" / name
    cache = config.create_timing_cache(_read(path))
    if cache is None or not config.set_timing_cache(cache, False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    _save(path, config.get_timing_cache())


class ContextFactory:
    """Makes execution contexts that use the caller's scratch memory, and on RTX a runtime cache."""

    def __init__(self, kit: Toolkit, engine: Any, cache_name: str) -> None:
        self._engine, self._is_rtx = engine, kit.flavor == "rtx"
        self._cache = None
        self.aux_streams: int = engine.num_aux_streams
        self.scratch_size: int = engine.device_memory_size_v2
        self.lock = threading.Lock()
        self._path = cache_dir() / "runtime" / (cache_name + "-no-tf32" * tf32_is_overridden())
        self._settings = own_memory = kit.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._is_rtx:
            self._settings = config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(own_memory)
            # Lazy specialisation would leave the slower generic kernels in the captured CUDA graph.
            config.dynamic_shapes_kernel_specialization_strategy = (
                kit.trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
            self._cache = config.create_runtime_cache()
            if stored := _read(self._path):
                self._cache.deserialize(stored)
            config.set_runtime_cache(self._cache)

    def create(self) -> Any:
        return self._engine.create_execution_context(self._settings)

    def can_capture(self, context: Any, stream: int) -> bool:
        """Only RTX can be asked. It says no for control flow, and for a plan that allocates while it runs."""
        return not self._is_rtx or bool(context.is_stream_capturable(stream))

    def save_cache(self) -> None:
        if self._cache is not None:
            _save(self._path, self._cache)

    def close(self) -> None:
        """Destroys the engine. Its contexts must have gone."""
        self._settings = None
        self._cache = None
        self._engine = None
