"""Builds. Each has a part for each target, and succeeds once every part's key has an engine."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session, selectinload

from trtbuild_api.service import observe
from trtbuild_api.service.ids import is_well_formed
from trtbuild_api.service.problems import (
    ConflictError,
    DiskFullError,
    NotFoundError,
    UnavailableError,
    clipped,
    printable,
)
from trtbuild_api.service.schemas import UNFINISHED, Build, Evaluation, Page, Status
from trtbuild_api.service.store.database import Database, batches, newest_first, now
from trtbuild_api.service.store.files import Files, engine_key, uploads_key
from trtbuild_api.service.store.history import announcement, check_expected, make_move, plan_move, refusal
from trtbuild_api.service.store.tables import (
    BuildRow,
    EngineRow,
    JournalRow,
    LeftoverRow,
    MoveRow,
    NameRow,
    PartRow,
    TagRow,
    build_engines,
)

Record = TypeVar("Record", Build, Evaluation)
_IS_BUILD = BuildRow.evaluated_id.is_(None)
_LONGEST_ERROR = 4000
_log = logging.getLogger("trtbuild_api.builds")


class NewPart(NamedTuple):
    key: str
    queue: str
    options: dict[str, Any]


class About(NamedTuple):
    """What a build's record says that does not decide its engine."""

    tags: Sequence[str] = ()
    force: bool = False
    source_sha256: str | None = None
    weights_sha256: str | None = None
    rebuilt_from: str | None = None
    replaces: str | None = None


NOTHING_KNOWN = About()


class Jobs(ABC, Generic[Record]):
    """What builds and evaluations have in common."""

    noun: str
    _which: sa.ColumnElement[bool]

    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    def get(self, job_id: str) -> Record:
        with self._database.reading() as session:
            return self._describe(_job_row(session, job_id, self.noun, self._which))

    def cancel(self, job_id: str) -> Record:
        with changing(self._database, self._files) as session:
            row = _job_row(session, job_id, self.noun, self._which)
            if row.status in UNFINISHED:
                end(session, row, "cancelled")
            elif row.status != "cancelled":
                raise ConflictError(
                    f"{self.noun.title()} {job_id} has already {row.status}, so it cannot be cancelled."
                )
            return self._describe(row)

    def _page(self, query: Any, cursor: int | None, limit: int, **wanted: str | None) -> Page[Record]:
        """`wanted` are columns and their values. One that is `None` may have any."""
        query = query.filter_by(**{column: value for column, value in wanted.items() if value})
        with self._database.reading() as session:
            rows, following = newest_first(session, query, BuildRow.serial, cursor, limit)
            return Page(items=list(map(self._listed, rows)), next=following)

    def _listed(self, row: BuildRow) -> Record:
        return self._describe(row)

    @abstractmethod
    def _describe(self, row: BuildRow) -> Record: ...


class Builds(Jobs[Build]):
    noun, _which = "build", _IS_BUILD

    def add(
        self,
        build_id: str,
        parts: Sequence[NewPart],
        name: str | None,
        filename: str,
        options: dict[str, Any],
        about: About = NOTHING_KNOWN,
        has_uploads: bool = True,
    ) -> Build:
        """Queue a build, or finish it at once if its engines are already stored."""
        with changing(self._database, self._files) as session:
            if name:
                check_expected(session, name, about.replaces)
            rows = [PartRow(**part._asdict()) for part in parts]
            known = about._asdict() | {"tags": [TagRow(tag=tag) for tag in about.tags]}
            row = BuildRow(id=build_id, name=name, filename=filename, options=options, parts=rows, **known)
            row.cached, row.created_at = False, now(session)
            session.add(row)
            session.flush()
            settle(session, row)
            if not has_uploads and row.status in UNFINISHED:
                raise ConflictError("The build's engines are not stored, so it needs its uploads.")
            return self._describe(row)

    def page(
        self,
        cursor: int | None,
        limit: int,
        name: str | None = None,
        tags: Collection[str] = (),
        status: Status | None = None,
        source_sha256: str | None = None,
    ) -> Page[Build]:
        query = sa.select(BuildRow).where(matching(name, tags))
        query = query.options(selectinload(BuildRow.engines), selectinload(BuildRow.tags))
        return self._page(query, cursor, limit, status=status, source_sha256=source_sha256)

    def replacing(self, name: str, build_id: str) -> Build | None:
        """The unfinished rebuild that is to take that one's place under the name."""
        query = sa.select(BuildRow).filter_by(name=name, replaces=build_id)
        query = query.where(BuildRow.rebuilt_from.is_not(None))
        with self._database.reading() as session:
            row = session.scalar(query.where(BuildRow.status.in_(UNFINISHED)).limit(1))
            return self._describe(row) if row else None

    def unfinished(self) -> set[str]:
        """Evaluations too."""
        with self._database.reading() as session:
            return set(session.scalars(sa.select(BuildRow.id).where(BuildRow.status.in_(UNFINISHED))))

    def count_queued(self) -> int:
        """Evaluations too."""
        with self._database.reading() as session:
            return session.scalar(sa.select(sa.func.count()).where(BuildRow.status == "queued")) or 0

    def _describe(self, row: BuildRow) -> Build:
        return row.to(
            Build,
            tags=sorted(tag.tag for tag in row.tags),
            engine_ids=[engine.id for engine in sorted(row.engines, key=lambda engine: engine.serial)],
            as_uploaded=any(engine.as_uploaded for engine in row.engines),
        )


def matching(name: str | None, tags: Collection[str]) -> sa.ColumnElement[bool]:
    """The builds that have all of `tags`, and were submitted under `name` or have had it."""
    wanted = [BuildRow.tags.any(tag=tag) for tag in tags]
    if name:
        name = printable(name)
        had = [BuildRow.id.in_(sa.select(x.build_id).where(x.name == name)) for x in (MoveRow, NameRow)]
        wanted.append(sa.or_(BuildRow.name == name, *had))
    return sa.and_(_IS_BUILD, *wanted)


def build_row(session: Session, build_id: str) -> BuildRow:
    return _job_row(session, build_id, "build", _IS_BUILD)


def _job_row(session: Session, job_id: str, noun: str, which: sa.ColumnElement[bool]) -> BuildRow:
    query = sa.select(BuildRow).where(BuildRow.id == job_id, which)
    if (row := session.scalar(query) if is_well_formed(job_id) else None) is None:
        raise NotFoundError(f"There is no {noun} {job_id[:80]!r}. GET /v1/{noun}s lists them.")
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
    error = _move_name(session, build, build.name) if build.name else None
    end(session, build, "failed" if error else "succeeded", error)


def _move_name(session: Session, build: BuildRow, name: str) -> str | None:
    """Returns why it did not. The build then fails, so that no script takes it for live, but keeps its engines."""
    move = plan_move(session, name, build, build.force)
    try:
        check_expected(session, name, build.replaces)
    except ConflictError as error:
        build.move = move.model_dump() | {"refused": True, "forced": False}
        return f"The engine was built. {error}"
    build.move = move.model_dump()
    if not move.refused:
        make_move(session, name, build, move, "rebuild" if build.replaces and build.rebuilt_from else "build")
    said = (refusal if move.refused else announcement)(name, build.id, move)
    if move.changes or move.failures:
        session.add(JournalRow(build_id=build.id, kind="log", text=f"{said}\n"))
    return f"The engine was built. {said}" if move.refused else None


def end(session: Session, build: BuildRow, status: str, error: str | None = None) -> None:
    # Every listing has it, and the log has it whole.
    error = error and clipped(printable(error), _LONGEST_ERROR)
    build.status, build.error, build.finished_at = status, error, now(session)
    for part in build.parts:
        if part.status == "running" and part.engine_id:
            leave_over(session, engine_key(part.engine_id))
    keys, build.parts = [part.key for part in build.parts], []
    # An identical build that was waiting for this one goes out again at once.
    session.execute(sa.update(PartRow).where(PartRow.key.in_(keys)).values(sent_at=None))
    leave_over(session, uploads_key(build.id))
    if not build.evaluated_id:
        observe.BUILDS.labels(status).inc()
    _log.info("%s %s %s%s", build.noun.title(), build.id, status, f": {error}" if error else "")


def remove_jobs(session: Session, job_ids: Sequence[str]) -> None:
    """With their logs. They have ended, and no name points at them."""
    for some in batches(job_ids):
        for owner in (JournalRow.build_id, TagRow.build_id, build_engines.c.build_id, BuildRow.id):
            session.execute(sa.delete(owner.table).where(owner.in_(some)))


def leave_over(session: Session, key: str) -> None:
    """Note files that nothing will refer to once this session is committed."""
    session.info.setdefault("leftovers", []).append(key)


@contextmanager
def changing(database: Database, files: Files, *, bulk: bool = False) -> Iterator[Session]:
    """A write, after whose commit the files that it left over are deleted."""
    with database.writing(bulk=bulk) as session:
        yield session
        if keys := session.info.get("leftovers", ()):
            moment = now(session)
            session.add_all(LeftoverRow(key=key, noted_at=moment) for key in keys)
    # If the storage is down, the rest wait to be cleared.
    gone = list(itertools.takewhile(files.delete, keys))
    # Nothing writes a removed engine again, so a bundle that appears there was copied back, and must stay.
    if settled := [key for key in gone if key in session.info.get("removed", ())]:
        with suppress(UnavailableError, DiskFullError), database.writing(alone=False) as after:
            for some in batches(settled):
                after.execute(sa.delete(LeftoverRow).where(LeftoverRow.key.in_(some)))
