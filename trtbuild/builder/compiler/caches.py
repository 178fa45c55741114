"""The timings of kernels, which `tensorrt` measures while it builds, kept on disk for the next build."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trtbuild.builder.compiler.targets import Toolchain
from trtbuild.core.files import cache_dir, read_cached, write_cached


@contextmanager
def timing_cache(config: Any, toolchain: Toolchain) -> Iterator[None]:
    if toolchain.kit.flavor != "tensorrt":  # RTX times nothing, and a cache would make it need a GPU
        yield
        return
    # Timings hold only for the builder settings that they were taken with.
    name = f"{toolchain.kit.version}-{toolchain.targets[0]}" + "-any-model" * toolchain.suits_other_models
    path = cache_dir() / "timing" / name
    cache = config.create_timing_cache(read_cached(path))
    if cache is None or not config.set_timing_cache(cache, False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    write_cached(path, bytes(config.get_timing_cache().serialize()))
