"""Copy one store into another, whole."""

import shutil
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild import InputError
from trtbuild.core.errors import listed
from trtbuild_api.service.schemas import UNFINISHED
from trtbuild_api.service.store.database import revise
from trtbuild_api.service.store.files import engine_key, uploads_key
from trtbuild_api.service.store.store import Store
from trtbuild_api.service.store.tables import Base, BuildRow, EngineRow, NameRow

# Parents first. Each row goes if the record that owns it is new.
_OWNERS = {
    "engines": "id",
    "builds": "id",
    "build_engines": "build_id",
    "tags": "build_id",
    "parts": "build_id",
    "journal": "build_id",
    "names": "name",
    "moves": "name",
}
_BATCH = 500


def copy_store(source: Store, target: Store, report: Callable[[str], None]) -> dict[str, int]:
    """Files first, then every record in one transaction. What `target` has already is left as it is."""
    source.parts.expire(everything=True)
    with source.database.reading() as old:
        with target.database.reading(bulk=True) as session:
            engines, builds, _ = _missing(old, session)
        waiting = old.scalars(sa.select(BuildRow.id).where(BuildRow.status.in_(UNFINISHED)))
        for key in [*map(engine_key, sorted(engines)), *map(uploads_key, builds.intersection(waiting))]:
            report(key)
            target.leftovers.expect(key)
            scratch = target.files.scratch()
            try:
                target.files.put(key, shutil.copytree(source.files.folder / key, scratch / "copy"))
            except FileNotFoundError:
                report(f"{key} has no files, so only its record is copied")
            finally:
                shutil.rmtree(scratch)
        with target.database.writing(bulk=True) as session:
            engines, builds, names = _missing(old, session)
            taken, new = set(session.scalars(sa.select(EngineRow.key))), engines | builds | names
            for table, owner in _OWNERS.items():
                for rows in _batches(old, table):
                    if wanted := [_rekeyed(table, row, taken) for row in rows if row[owner] in new]:
                        session.execute(sa.insert(Base.metadata.tables[table]), wanted)
            revise(session)
        evaluations = builds.intersection(
            old.scalars(sa.select(BuildRow.id).where(BuildRow.evaluated_id.is_not(None)))
        )
    counts = {"engines": len(engines), "builds": len(builds - evaluations), "names": len(names)}
    return counts | ({"evaluations": len(evaluations)} if evaluations else {})


def _missing(old: Session, new: Session) -> tuple[set[str], set[str], set[str]]:
    """The engines, jobs and names that `new` lacks."""
    engines, builds = (
        set(old.scalars(sa.select(column))) - set(new.scalars(sa.select(column)))
        for column in (EngineRow.id, BuildRow.id)
    )
    # A build that was copied before belongs to the target now, with whatever became of its engines and names.
    wanted = {row.name for row in old.scalars(sa.select(NameRow)) if row.build_id in builds}
    if clashes := sorted(wanted & set(new.scalars(sa.select(NameRow.name)))):
        heading = "Nothing was moved. These names are in both stores; delete each from one of them"
        raise InputError(listed(heading, clashes))
    return engines, builds, wanted


def _batches(session: Session, name: str) -> Iterator[list[dict[str, Any]]]:
    """In order, and without their serials: the target numbers them itself."""
    table = Base.metadata.tables[name]
    query = sa.select(*(column for column in table.c if column.name != "serial")).order_by(*table.primary_key)
    for rows in session.execute(query.execution_options(yield_per=_BATCH)).mappings().partitions():
        yield list(map(dict, rows))


def _rekeyed(table: str, row: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    if table == "engines" and row["key"] in taken:
        # Both stores built the same thing. Both engines stay, and the target's answers later requests.
        return row | {"key": f"moved {row['id']}"}
    return row
