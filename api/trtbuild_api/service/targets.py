"""Choose among a name's engines by the GPU that they were built for."""

from collections.abc import Sequence

from trtbuild_api.service.problems import NotFoundError
from trtbuild_api.service.schemas import Engine


def serves(target: str, targets: Sequence[str]) -> bool:
    return len(targets) > 1 if target == "portable" else target in targets


def engine_for_target(ref: str, engines: Sequence[Engine], target: str | None) -> Engine:
    """One built for just that target wins over a portable one. With no target, it is the first."""
    if target is None:
        return engines[0]
    if fitting := [engine for engine in engines if serves(target, engine.manifest.targets)]:
        return min(fitting, key=lambda engine: len(engine.manifest.targets))
    offered = ", ".join(name for engine in engines for name in engine.manifest.targets)
    raise NotFoundError(f"{ref} has no engine for the target {target[:80]!r}, only for {offered}.")
