"""Which of a cluster's offers a request should go to."""

from collections.abc import Collection, Iterable

from trtbuild import BuildOptions, InputError
from trtbuild.facade import Offer
from trtbuild_api.service.problems import UnavailableError

ANY_QUEUE = "any"
"""For builds that were accepted before builds had queues."""


def queues_of(offers: Iterable[Offer]) -> list[str]:
    return [*(offer.queue for offer in offers), ANY_QUEUE]


def choose_offer(options: BuildOptions, offers: Collection[Offer], own_target: str | None) -> Offer:
    """`auto` is the replica's own GPU if a worker offers it, else `portable`. `tensorrt` wins over `rtx`."""
    if not offers:
        raise UnavailableError(
            "No worker is running, so nothing can be built. Start one with `trtbuild worker`."
        )
    if options.target == "current" and not own_target:
        raise InputError(
            "target=current needs a GPU, and this replica has none. Name one, as in target=sm89."
        )
    wanted = {"auto": [own_target, "portable"], "current": [own_target]}.get(options.target, [options.target])
    usable = [offer for offer in offers if options.flavor in ("auto", offer.flavor)]
    if options.nms == "efficient":
        usable = [offer for offer in usable if offer.flavor == "tensorrt"]
    for target in wanted:
        if fitting := [offer for offer in usable if offer.target == target]:
            return max(fitting, key=lambda offer: (offer.flavor == "tensorrt", _numbers(offer.version)))
    asked = (
        f"flavor={options.flavor}, target={options.target}{', nms=efficient' * (options.nms == 'efficient')}"
    )
    offered = ", ".join(sorted({f"{offer.flavor} {offer.target}" for offer in offers}))
    raise InputError(f"No live worker offers {asked}. They offer: {offered}. See GET /v1/workers.")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]
