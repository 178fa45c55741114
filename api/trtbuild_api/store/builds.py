"""Builds. Each has a part for each target, and succeeds once every part's key has an engine."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session, selectinload

from trtbuild_api import observe
from trtbuild_api.problems import ConflictError, NotFoundError, printable
from trtbuild_api.schemas import UNFINISHED, Build, Page
from trtbuild_api.store.database import Database, newest_first, now, revise, utc
from trtbuild_api.store.files import Files, engine_key, uploads_key
from trtbuild_api.store.ids import is_well_formed
from trtbuild_api.store.tables import BuildRow, EngineRow, NameRow, PartRow

_log = logging.getLogger("trtbuild_api.builds")


class NewPart(NamedTuple):
    key: str
    queue: str
    options: dict[str, Any]


class Builds:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    def add(
        self,
        build_id: str,
        parts: Sequence[NewPart],
        name: str | None,
        filename: str,
        options: dict[str, Any],
        has_uploads: bool = True,
    ) -> Build:
        """Queue a build, or finish it at once if its engines are already stored."""
        with changing(self._database, self._files) as session:
            rows = [PartRow(**part._asdict()) for part in parts]
            row = BuildRow(id=build_id, name=name, filename=filename, options=options, parts=rows)
            row.cached, row.created_at = False, now(session)
            session.add(row)
            session.flush()
            settle(session, row)
            if not has_uploads and row.status in UNFINISHED:
                raise ConflictError("The build's engines are not stored, so it needs its uploads.")
            return describe(row)

    def cancel(self, build_id: str) -> Build:
        with changing(self._database, self._files) as session:
            row = build_row(session, build_id)
            if row.status in UNFINISHED:
                end(session, row, "cancelled")
            elif row.status != "cancelled":
                raise ConflictError(f"Build {build_id} has already {row.status}, so it cannot be cancelled.")
            return describe(row)

    def get(self, build_id: str) -> Build:
        with self._database.reading() as session:
            return describe(build_row(session, build_id))

    def page(self, cursor: int | None, limit: int) -> Page[Build]:
        with self._database.reading() as session:
            query = sa.select(BuildRow).options(selectinload(BuildRow.engines))
            rows, following = newest_first(session, query, BuildRow.serial, cursor, limit)
            return Page(items=[describe(row) for row in rows], next=following)

    def unfinished(self) -> set[str]:
        with self._database.reading() as session:
            return set(session.scalars(sa.select(BuildRow.id).where(BuildRow.status.in_(UNFINISHED))))

    def count_queued(self) -> int:
        with self._database.reading() as session:
            return session.scalar(sa.select(sa.func.count()).where(BuildRow.status == "queued")) or 0


def build_row(session: Session, build_id: str) -> BuildRow:
    row = session.scalar(sa.select(BuildRow).filter_by(id=build_id)) if is_well_formed(build_id) else None
    if row is None:
        raise NotFoundError(f"There is no build {build_id[:80]!r}. GET /v1/builds lists them.")
    return row


def settle(session: Session, build: BuildRow) -> None:
    """Bring an unfinished build's status in line with its parts, and with the engines that exist."""
    keys = [part.key for part in build.parts]
    engines = {row.key: row for row in session.scalars(sa.select(EngineRow).where(EngineRow.key.in_(keys)))}
    for part in build.parts:
        if part.status != "running":  # an engine can be deleted before the other parts have theirs
            part.status = "done" if part.key in engines else "queued"
    statuses = {part.status for part in build.parts}
    if statuses != {"done"}:
        build.status = "running" if "running" in statuses else "queued"
        return
    build.engines = [engines[key] for key in keys]
    build.cached = all(part.engine_id != engines[part.key].id for part in build.parts)
    end(session, build, "succeeded")
    if build.name:
        session.merge(NameRow(name=build.name, build_id=build.id))
        revise(session)


def end(session: Session, build: BuildRow, status: str, error: str | None = None) -> None:
    build.status, build.error, build.finished_at = status, error and printable(error), now(session)
    for part in build.parts:
        if part.status == "running" and part.engine_id:
            leave_over(session, engine_key(part.engine_id))
    keys, build.parts = [part.key for part in build.parts], []
    # An identical build that was waiting for this one goes out again at once.
    session.execute(sa.update(PartRow).where(PartRow.key.in_(keys)).values(sent_at=None))
    leave_over(session, uploads_key(build.id))
    observe.BUILDS.labels(status).inc()
    _log.info("Build %s %s%s", build.id, status, f": {error}" if error else "")


def leave_over(session: Session, key: str) -> None:
    """Note files that nothing will refer to once this session is committed."""
    session.info.setdefault("leftovers", []).append(key)


@contextmanager
def changing(database: Database, files: Files) -> Iterator[Session]:
    """A write, after whose commit the files that it left over are deleted."""
    with database.writing() as session:
        yield session
    for key in session.info.get("leftovers", ()):
        files.delete(key)


def describe(row: BuildRow) -> Build:
    copied = ("id", "status", "name", "filename", "options", "cached", "error")
    return Build(
        **{name: getattr(row, name) for name in copied},
        engine_ids=[engine.id for engine in sorted(row.engines, key=lambda engine: engine.serial)],
        created_at=utc(row.created_at),
        finished_at=utc(row.finished_at) if row.finished_at else None,
    )
