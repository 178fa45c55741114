"""The toolchains that this machine can build with."""

from collections.abc import Iterator
from contextlib import suppress

from trtbuild.builder.compiler.targets import resolve_toolchain, rtx_targets
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError
from trtbuild.core.offer import Offer
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.tensorrt.flavors import installed_flavors, toolkit


def local_offer(options: BuildOptions) -> Offer:
    toolchain = resolve_toolchain(options)
    target = "portable" if toolchain.targets[1:] else toolchain.targets[0]
    return Offer(flavor=toolchain.kit.flavor, version=toolchain.kit.version, target=target)


def local_offers() -> Iterator[Offer]:
    for flavor in installed_flavors():
        remote = ["portable", *rtx_targets(toolkit("rtx"))] if flavor == "rtx" else []
        for target in dict.fromkeys([*remote, *(gpu.target for gpu in gpus())]):
            with suppress(InputError):
                yield local_offer(BuildOptions(flavor=flavor, target=target))
