"""Which stored engines this server cannot load, and the options that rebuild them."""

import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trtbuild import BuildOptions
from trtbuild.runtime.device.gpu import Gpu
from trtbuild_api.service.jobs.capabilities import local_capabilities
from trtbuild_api.service.schemas import Capability, Engine, Name
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.engines import Needs

_MOST_NAMES_SHOWN, _PAGE = 20, 1000
_log = logging.getLogger("trtbuild_api.serving")


@functools.cache
def _installed() -> dict[str, str]:
    return {x.flavor: x.version for x in local_capabilities()}


def why_unloadable(needs: Needs, gpus: Sequence[Gpu]) -> str | None:
    """A server on the CPU loads no plan, so only another version of its own TensorRT counts there."""
    built, version = f"{needs.flavor} {needs.tensorrt_version}", _installed().get(needs.flavor)
    if version != needs.tensorrt_version and (version or gpus):
        return f"It was built with {built}, and this server has {version or f'no {needs.flavor}'}."
    if gpus and not any(gpu.target in needs.targets for gpu in gpus):
        own = ", ".join(sorted({gpu.target for gpu in gpus}))
        return f"It was built for {', '.join(needs.targets)}, and this server's GPU is {own}."
    return None


def mark_engines(engines: Sequence[Engine], gpus: Sequence[Gpu]) -> None:
    for engine in engines:
        needs = Needs(engine.manifest.flavor, engine.manifest.tensorrt_version, engine.manifest.targets)
        engine.unloadable = why_unloadable(needs, gpus)


def mark_names(store: Store, names: Sequence[Name], gpus: Sequence[Gpu]) -> None:
    needs = store.engines.needs({engine for name in names for engine in name.engine_ids})
    for name in names:
        reasons = [why_unloadable(needs[engine], gpus) for engine in name.engine_ids if engine in needs]
        name.unloadable = reasons[0] if reasons and all(reasons) else None


def report_unloadable(store: Store, gpus: Sequence[Gpu]) -> None:
    if not (count := sum(bool(why_unloadable(needs, gpus)) for needs in store.engines.needs().values())):
        return
    if not (names := list(_unloadable_names(store, gpus))):
        _log.info("This server cannot load %d stored engine(s), and no name depends on them.", count)
        return
    shown = ", ".join(name.name for name in names[:_MOST_NAMES_SHOWN]) + ", ..." * (
        len(names) > _MOST_NAMES_SHOWN
    )
    _log.warning(
        "This server cannot load %d stored engine(s), which leaves %d name(s) without one: %s. %s: %s "
        "Run `trtbuild upgrade` to rebuild them.",
        *(count, len(names), shown, names[0].name, names[0].unloadable),
    )


def _unloadable_names(store: Store, gpus: Sequence[Gpu]) -> Iterator[Name]:
    cursor: str | None = ""
    while cursor is not None:
        page = store.names.page(cursor, _PAGE)
        mark_names(store, page.items, gpus)
        yield from (name for name in page.items if name.unloadable)
        cursor = page.next


def rebuild_options(
    given: Mapping[str, Any], capabilities: Collection[Capability], gpus: Sequence[Gpu]
) -> list[BuildOptions]:
    """What a bundle does not remember of its build's options: once for each target, with this server's among them.

    A flavour that no worker can build any more is dropped. So is such a target, if it is the only one.
    """
    kept = {name: given[name] for name in ("flavor", "verify") if name in given}
    if kept.get("flavor") not in {x.flavor for x in capabilities}:
        kept.pop("flavor", None)
    targets = given.get("target", "auto").split(",")
    if gpus and {"auto", "current", "portable", *(gpu.target for gpu in gpus)}.isdisjoint(targets):
        is_gone = len(targets) == 1 and targets[0] not in {x.target for x in capabilities}
        targets = [*([] if is_gone else targets), gpus[0].target]
    return [BuildOptions.parse(kept | {"target": target}, partial=True) for target in targets]
