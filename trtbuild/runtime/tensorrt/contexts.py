"""An engine's execution contexts, and the kernels that TensorRT-RTX compiles for them, which are kept on disk."""

import threading
from typing import Any

from trtbuild.core.files import cache_dir, read_cached, write_cached
from trtbuild.runtime.tensorrt.flavors import Toolkit, tf32_is_overridden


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
            if stored := read_cached(self._path):
                self._cache.deserialize(stored)
            config.set_runtime_cache(self._cache)

    def create(self) -> Any:
        return self._engine.create_execution_context(self._settings)

    def can_capture(self, context: Any, stream: int) -> bool:
        """Only RTX can be asked. It says no for control flow, and for a plan that allocates while it runs."""
        return not self._is_rtx or bool(context.is_stream_capturable(stream))

    def save_cache(self) -> None:
        if self._cache is not None:
            write_cached(self._path, bytes(self._cache.serialize()))

    def close(self) -> None:
        """Destroys the engine. Its contexts must have gone."""
        self._settings = None
        self._cache = None
        self._engine = None
