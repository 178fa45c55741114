"""The builder's settings for one build, and its cache of timings."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from trtbuild.builder.compiler.network import Network
from trtbuild.builder.compiler.targets import Toolchain, rtx_targets
from trtbuild.builder.graph import Shape
from trtbuild.core.errors import InputError
from trtbuild.core.files import MIB, cache_dir, read_cached, write_cached
from trtbuild.runtime.tensorrt.flavors import WORKSPACE_VARIABLE

Profiles = Mapping[str, Sequence[Shape]]
"""Each input's smallest, opt and largest shape."""
_log = logging.getLogger("trtbuild.tensorrt")


def configure(net: Network, profiles: Profiles, toolchain: Toolchain) -> Any:
    config = net.builder.create_builder_config()
    config.clear_flag(net.trt.BuilderFlag.TF32)
    if toolchain.kit.flavor == "rtx":  # or it allocates while it runs, which no CUDA graph can capture
        config.set_flag(net.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if workspace := _workspace_bytes(toolchain):
        config.set_memory_pool_limit(net.trt.MemoryPoolType.WORKSPACE, workspace)
    if toolchain.suits_other_models:
        config.hardware_compatibility_level = net.trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY
    elif toolchain.gpu and toolchain.kit.flavor == "tensorrt" and toolchain.kit.release < (10, 9):
        _log.warning(
            "With tensorrt %s, the plan suits only the %s. For other %s GPUs too, use 10.9 or later.",
            toolchain.kit.version,
            toolchain.gpu.name,
            toolchain.gpu.target,
        )
    if toolchain.one_stream:
        config.max_aux_streams = 0
    for name, value in toolchain.settings.items():
        setattr(config, name, value)
    if dynamic := {name: shapes for name, shapes in profiles.items() if len(set(shapes)) > 1}:
        profile = net.builder.create_optimization_profile()
        for name, shapes in dynamic.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    if toolchain.kit.flavor == "rtx" and not toolchain.portable:
        config.num_compute_capabilities = len(toolchain.targets)
        for index, target in enumerate(toolchain.targets):
            name = target.upper() if target in rtx_targets(toolchain.kit) else "CURRENT"
            config.set_compute_capability(getattr(net.trt.ComputeCapability, name), index)
    return config


def _workspace_bytes(toolchain: Toolchain) -> int | None:
    """TensorRT's own bound is all of the GPU's memory, so timing a kernel could starve the engines that serve."""
    if chosen := os.environ.get(WORKSPACE_VARIABLE, "").strip():
        if not chosen.isdecimal() or not 0 < int(chosen) < 1 << 40:
            raise InputError(f"{WORKSPACE_VARIABLE} must be a positive whole number of MiB, not {chosen!r}.")
        return int(chosen) * MIB
    if toolchain.gpu and toolchain.kit.flavor == "tensorrt":  # RTX times nothing
        return toolchain.gpu.memory_bytes // 3  # the service gives half to loaded engines
    return None


@contextmanager
def timing_cache(config: Any, toolchain: Toolchain) -> Iterator[None]:
    """Keep on disk, for the next build, the timings of kernels that `tensorrt` measures in this one."""
    if toolchain.kit.flavor != "tensorrt":  # RTX times nothing, and a cache would make it need a GPU
        yield
        return
    # Timings hold only for the builder settings that they were taken with.
    name = f"{toolchain.kit.version}-{toolchain.targets[0]}" + "-any-model" * toolchain.suits_other_models
    name += "".join(f"-{key}-{value}" for key, value in toolchain.settings.items())
    path = cache_dir() / "timing" / name
    cache = config.create_timing_cache(read_cached(path))
    if cache is None or not config.set_timing_cache(cache, False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    write_cached(path, bytes(config.get_timing_cache().serialize()))
