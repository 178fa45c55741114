"""Engines, and the names that point at their builds."""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.orm import Session, selectinload

from trtbuild.facade import Manifest
from trtbuild_api.problems import ConflictError, NotFoundError, printable
from trtbuild_api.schemas import Engine, Name, Page
from trtbuild_api.store.builds import build_row
from trtbuild_api.store.database import Database, newest_first, revise, utc
from trtbuild_api.store.files import Files, engine_key
from trtbuild_api.store.ids import check_name, is_well_formed
from trtbuild_api.store.tables import BuildRow, EngineRow, NameRow, build_engines

_LOCAL = ("auto", "current")


class Engines:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    def all_of(self, ref: str) -> list[Engine]:
        """The engine with that id, or that name's engines."""
        with self._database.reading() as session:
            return _describe(session, _engine_rows(session, ref))

    def get(self, ref: str, target: str | None = None) -> Engine:
        """`target` picks among a name's engines. One built for just that target wins over a portable one."""
        engines = self.all_of(ref)
        if target is None:
            return engines[0]
        if fitting := [engine for engine in engines if _serves(target, engine.manifest.targets)]:
            return min(fitting, key=lambda engine: len(engine.manifest.targets))
        offered = ", ".join(name for engine in engines for name in engine.manifest.targets)
        raise NotFoundError(f"{ref} has no engine for the target {target[:80]!r}, only for {offered}.")

    def page(self, cursor: int | None, limit: int) -> Page[Engine]:
        with self._database.reading() as session:
            rows, following = newest_first(session, sa.select(EngineRow), EngineRow.serial, cursor, limit)
            return Page(items=_describe(session, rows), next=following)

    def with_key(self, key: str) -> str | None:
        with self._database.reading() as session:
            return session.scalar(sa.select(EngineRow.id).filter_by(key=key))

    def give_up_key(self, engine_id: str) -> None:
        """So that the request that made it builds a new engine."""
        with self._database.writing() as session:
            session.execute(sa.update(EngineRow).filter_by(id=engine_id).values(key=f"corrupt {engine_id}"))

    def delete(self, ref: str) -> str:
        with self._database.writing() as session:
            row = _engine_rows(session, ref)[0]
            engine = _describe(session, [row])[0]
            if engine.names:
                raise ConflictError(
                    f"The name {engine.names[0]} points at {engine.id}. Point it at another build, or "
                    f"DELETE /v1/names/{engine.names[0]}, first."
                )
            session.delete(row)
            revise(session)
        self._files.delete(engine_key(engine.id))
        return engine.id


class Names:
    def __init__(self, database: Database) -> None:
        self._database = database

    def point(self, name: str, build_id: str) -> Name:
        check_name(name)
        with self._database.writing() as session:
            build = build_row(session, build_id)
            if not build.engines:
                reason = (
                    "its engine was deleted"
                    if build.status == "succeeded"
                    else f"its status is {build.status}"
                )
                raise ConflictError(f"Build {build_id} has no engine: {reason}.")
            if lost := _lost_targets(build):
                raise ConflictError(
                    f"Build {build_id} has no engine for {', '.join(lost)} any more. Submit it again."
                )
            session.merge(NameRow(name=name, build_id=build_id))
            revise(session)
            return _name(name, build)

    def page(self, cursor: str | None, limit: int) -> Page[Name]:
        query = sa.select(NameRow).where(NameRow.name > printable(cursor or "")).order_by(NameRow.name)
        query = query.limit(limit + 1).options(selectinload(NameRow.build).selectinload(BuildRow.engines))
        with self._database.reading() as session:
            items = [_name(row.name, row.build) for row in session.scalars(query)]
        return Page(items=items[:limit], next=items[limit - 1].name if len(items) > limit else None)

    def delete(self, name: str) -> None:
        with self._database.writing() as session:
            if not is_well_formed(name) or (row := session.get(NameRow, name)) is None:
                raise NotFoundError(f"There is no name {name[:80]!r}. GET /v1/names lists them.")
            session.delete(row)
            revise(session)


def _serves(target: str, targets: Sequence[str]) -> bool:
    return len(targets) > 1 if target == "portable" else target in targets


def _lost_targets(build: BuildRow) -> list[str]:
    """Those that the build named, and whose engines have been deleted."""
    named = [target for target in build.options.get("target", "auto").split(",") if target not in _LOCAL]
    left = [engine.manifest["targets"] for engine in build.engines]
    return [target for target in named if not any(_serves(target, targets) for targets in left)]


def _name(name: str, build: BuildRow) -> Name:
    return Name(name=name, build_id=build.id, engine_ids=[engine.id for engine in build.engines])


def _engine_rows(session: Session, ref: str) -> list[EngineRow]:
    if is_well_formed(ref):
        if (name := session.get(NameRow, ref)) and name.build.engines:
            return name.build.engines
        if row := session.scalar(sa.select(EngineRow).filter_by(id=ref)):
            return [row]
    raise NotFoundError(f"There is no engine with the id or name {ref[:80]!r}. GET /v1/engines lists them.")


def _describe(session: Session, rows: Sequence[EngineRow]) -> list[Engine]:
    names = defaultdict(list)
    query = sa.select(build_engines.c.engine_id, NameRow.name).join(
        NameRow, NameRow.build_id == build_engines.c.build_id
    )
    for engine_id, name in session.execute(
        query.where(build_engines.c.engine_id.in_([row.id for row in rows]))
    ):
        names[engine_id].append(name)
    return [
        Engine(
            id=row.id,
            names=sorted(names[row.id]),
            created_at=utc(row.created_at),
            manifest=Manifest.model_validate(row.manifest),
        )
        for row in rows
    ]
