"""An export that needs a plan of its own is a rebuild, whose engine is stored under a key that names the original."""

import hashlib
from collections.abc import Collection, Mapping

from trtbuild import BuildOptions, InputError, __version__
from trtbuild.builder.exports import EXPORTS
from trtbuild_api.service.problems import ConflictError
from trtbuild_api.service.schemas import Capability, Engine
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.bundles import open_bundle


def export_key(engine_id: str, format: str) -> str:
    return hashlib.sha256(f"export {engine_id} {format} {__version__}".encode()).hexdigest()


def export_options(engine: Engine, format: str, live: Collection[Capability]) -> BuildOptions:
    """Those of the rebuild."""
    _check(engine, format)
    (target,) = engine.manifest.targets
    if not any((x.flavor, x.target) == ("tensorrt", target) for x in live):
        raise InputError(
            f"The export builds a plan with flavor=tensorrt for {target}, and no worker can. See GET /v1/workers. "
            f"{_rebuild_advice(engine)}"
        )
    return BuildOptions.parse(EXPORTS[format].rebuild_options(engine.manifest), partial=True)


def stored_export(store: Store, engine: Engine, format: str) -> tuple[Mapping[str, bytes], list[str]]:
    """Its files, and the notes on them."""
    _check(engine, format)
    export = EXPORTS[format]
    bundle = open_bundle(store, store.engines.with_key(export_key(engine.id, format)) or engine.id)
    if (plan := export.plan_in(bundle)) is None:
        raise ConflictError(
            f"{export.runtime} needs other outputs, and that plan is not built yet. "
            f"POST /v1/engines/{engine.id}/exports/{format}?wait=true, and then ask again."
        )
    return export.files(bundle.manifest, plan), export.notes(engine.manifest, bundle.manifest)


def _check(engine: Engine, format: str) -> None:
    EXPORTS[format].check(engine.manifest, _rebuild_advice(engine))


def _rebuild_advice(engine: Engine) -> str:
    return (
        f"Rebuild it for a worker's GPU with POST /v1/engines/{engine.id}/rebuild and the field flavor=tensorrt, "
        "and export the new engine."
    )
