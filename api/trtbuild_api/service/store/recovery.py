"""Add records for the stored bundles that the database has lost."""

import shutil
from collections.abc import Callable

import sqlalchemy as sa

from trtbuild import Bundle, InputError
from trtbuild.core.bundle.manifest import Manifest
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.store.database import now, revise
from trtbuild_api.service.store.files import engine_key
from trtbuild_api.service.store.store import Store
from trtbuild_api.service.store.tables import BuildRow, EngineRow, TagRow


def recover_engines(store: Store, report: Callable[[str], None]) -> int:
    """Each keeps its id, and gets a build that a name can point at. Returns how many."""
    if store.database.fault:
        report(f"The old database is kept as {store.database.start_afresh()}.")
    count = 0
    for engine_id in store.leftovers.unknown_engines():
        scratch = store.files.scratch()
        try:
            manifest = Bundle.open(store.files.get(engine_key(engine_id), scratch)).manifest
        except InputError as error:
            report(f"{engine_id} is left as it is, since it is no whole bundle: {error}")
            continue
        finally:
            shutil.rmtree(scratch)
        if build_id := _record(store, engine_id, manifest):
            count += 1
            report(f"{engine_id} ({manifest.task}, {len(manifest.names)} classes) is in build {build_id}.")
    return count


def _record(store: Store, engine_id: str, manifest: Manifest) -> str | None:
    with store.database.writing() as session:
        if session.scalar(sa.select(EngineRow.id).filter_by(id=engine_id)):
            return None
        moment, build_id, stored = now(session), new_id("bld"), manifest.model_dump(mode="json")
        build = BuildRow(id=build_id, status="succeeded", filename=f"{engine_id}.zip", options={})
        build.engines = [
            EngineRow(id=engine_id, key=f"recovered {engine_id}", manifest=stored, created_at=moment)
        ]
        build.tags, build.created_at, build.finished_at = [TagRow(tag="recovered")], moment, moment
        session.add(build)
        revise(session)
    return build_id
