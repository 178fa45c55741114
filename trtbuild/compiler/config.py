"""The builder's settings for one build."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtbuild.compiler.network import Network
from trtbuild.compiler.progress import make_monitor
from trtbuild.compiler.targets import Toolchain, rtx_targets
from trtbuild.graph import Shape

Profiles = Mapping[str, Sequence[Shape]]
"""Each input's smallest, tuned-for and largest shape."""


def configure(net: Network, profiles: Profiles, toolchain: Toolchain) -> Any:
    config = net.builder.create_builder_config()
    config.progress_monitor = net.keep(make_monitor(net.trt))
    config.clear_flag(net.trt.BuilderFlag.TF32)
    if toolchain.one_stream:
        config.max_aux_streams = 0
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
