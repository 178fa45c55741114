"""Worker capabilities: which flavours and targets this machine can build, and which a request should go to."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from trtbuild import BuildOptions, InputError
from trtbuild.builder.compiler.targets import resolve_toolchain, rtx_targets
from trtbuild.runtime.device.gpu import gpus
from trtbuild.runtime.tensorrt.flavors import installed_flavors, toolkit
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.schemas import Capability


def local_capability(options: BuildOptions) -> Capability:
    """The one that this machine would build these options with."""
    toolchain = resolve_toolchain(options)
    target = "portable" if toolchain.targets[1:] else toolchain.targets[0]
    return Capability(flavor=toolchain.kit.flavor, version=toolchain.kit.version, target=target)


def local_capabilities() -> Iterator[Capability]:
    for flavor in installed_flavors():
        remote = ["portable", *rtx_targets(toolkit("rtx"))] if flavor == "rtx" else []
        for target in dict.fromkeys([*remote, *(gpu.target for gpu in gpus())]):
            with suppress(InputError):
                yield local_capability(BuildOptions(flavor=flavor, target=target))


def choose_capability(
    options: BuildOptions, live: Collection[Capability], own_target: str | None
) -> Capability:
    """`auto` is the replica's own GPU if a worker can build for it, else `portable`. `tensorrt` wins over `rtx`."""
    if not live:
        raise UnavailableError(
            "No worker is running, so nothing can be built. Start one with `trtbuild worker`."
        )
    if options.target == "current" and not own_target:
        raise InputError(
            "target=current needs a GPU, and this replica has none. Name one, as in target=sm89."
        )
    wanted = {"auto": [own_target, "portable"], "current": [own_target]}.get(options.target, [options.target])
    usable = [x for x in live if options.flavor in ("auto", x.flavor)]
    if options.nms == "efficient":
        usable = [x for x in usable if x.flavor == "tensorrt"]
    for target in wanted:
        if fitting := [x for x in usable if x.target == target]:
            return max(fitting, key=lambda x: (x.flavor == "tensorrt", _numbers(x.version)))
    asked = (
        f"flavor={options.flavor}, target={options.target}{', nms=efficient' * (options.nms == 'efficient')}"
    )
    can = ", ".join(sorted({f"{x.flavor} {x.target}" for x in live}))
    raise InputError(f"No live worker can build {asked}. Their capabilities: {can}. See GET /v1/workers.")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]
