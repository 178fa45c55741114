"""Engines, by their ids or by the names that point at their builds."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.ids import is_well_formed
from trtbuild_api.service.problems import ConflictError, NotFoundError
from trtbuild_api.service.schemas import UNFINISHED, Engine, Page
from trtbuild_api.service.store.builds import changing, end, leave_over, matching, remove_jobs
from trtbuild_api.service.store.database import Database, batches, newest_first, revise
from trtbuild_api.service.store.evaluations import latest_scores
from trtbuild_api.service.store.files import Files, engine_key
from trtbuild_api.service.store.tables import BuildRow, EngineRow, NameRow, TagRow, build_engines
from trtbuild_api.service.targets import engine_for_target

_MOST_BUILDS_LISTED = 100


class Needs(NamedTuple):
    """What a plan needs of the machine that loads it."""

    flavor: str
    tensorrt_version: str
    targets: tuple[str, ...]


class Engines:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    def all_of(self, ref: str) -> list[Engine]:
        """The engine with that id, or that name's engines."""
        with self._database.reading() as session:
            return _describe(session, _engine_rows(session, ref))

    def get(self, ref: str, target: str | None = None) -> Engine:
        return engine_for_target(ref, self.all_of(ref), target)

    def page(
        self, cursor: int | None, limit: int, name: str | None = None, tags: Collection[str] = ()
    ) -> Page[Engine]:
        query = sa.select(EngineRow)
        if name or tags:
            had = sa.select(build_engines.c.engine_id).join(BuildRow).where(matching(name, tags))
            query = query.where(EngineRow.id.in_(had))
        with self._database.reading() as session:
            rows, following = newest_first(session, query, EngineRow.serial, cursor, limit)
            return Page(items=_describe(session, rows, _MOST_BUILDS_LISTED), next=following)

    def needs(self, engine_ids: Collection[str] | None = None) -> dict[str, Needs]:
        """Of those engines, or of all."""
        query = sa.select(EngineRow.id, *(EngineRow.manifest[field] for field in Needs._fields))
        if engine_ids is not None:
            query = query.where(EngineRow.id.in_(engine_ids))
        with self._database.reading() as session:
            rows = session.execute(query)
            return {own: Needs(flavor, version, tuple(targets)) for own, flavor, version, targets in rows}

    def with_key(self, key: str) -> str | None:
        with self._database.reading() as session:
            return session.scalar(sa.select(EngineRow.id).filter_by(key=key))

    def give_up_key(self, engine_id: str) -> None:
        """So that the request that made it builds a new engine."""
        with self._database.writing() as session:
            session.execute(sa.update(EngineRow).filter_by(id=engine_id).values(key=f"corrupt {engine_id}"))

    def delete(self, ref: str) -> str:
        with changing(self._database, self._files) as session:
            row = _engine_rows(session, ref)[0]
            engine = _describe(session, [row])[0]
            if engine.names:
                raise ConflictError(
                    f"The name {engine.names[0]} points at {engine.id}. Point it at another build, or "
                    f"DELETE /v1/names/{engine.names[0]}, first."
                )
            remove_engines(session, [engine.id])
        return engine.id


def remove_engines(session: Session, engine_ids: Sequence[str]) -> None:
    """With their evaluations, and then their files."""
    for some in batches(engine_ids):
        evaluations = session.scalars(sa.select(BuildRow).where(BuildRow.evaluated_id.in_(some))).all()
        comparisons = session.scalars(sa.select(BuildRow).where(BuildRow.against_id.in_(some))).all()
        for evaluation in (*evaluations, *comparisons):
            if evaluation.status in UNFINISHED:
                end(session, evaluation, "cancelled")
        session.flush()
        remove_jobs(session, [evaluation.id for evaluation in evaluations])
        session.execute(sa.delete(EngineRow).where(EngineRow.id.in_(some)))
        revise(session)
    for engine_id in engine_ids:
        leave_over(session, engine_key(engine_id))
        session.info.setdefault("removed", set()).add(engine_key(engine_id))


def _engine_rows(session: Session, ref: str) -> list[EngineRow]:
    if is_well_formed(ref):
        if (name := session.get(NameRow, ref)) and name.build.engines:
            return name.build.engines
        if row := session.scalar(sa.select(EngineRow).filter_by(id=ref)):
            return [row]
    raise NotFoundError(f"There is no engine with the id or name {ref[:80]!r}. GET /v1/engines lists them.")


def _describe(session: Session, rows: Sequence[EngineRow], most_builds: int | None = None) -> list[Engine]:
    ids, links = [row.id for row in rows], build_engines.c
    builds, names, tags = defaultdict(list), defaultdict(set), defaultdict(set)
    query = (
        sa.select(links.engine_id, links.build_id, NameRow.name, TagRow.tag)
        .join(BuildRow, BuildRow.id == links.build_id)
        .outerjoin(NameRow, NameRow.build_id == links.build_id)
        .outerjoin(TagRow, TagRow.build_id == links.build_id)
    )
    for engine_id, build_id, name, tag in session.execute(
        query.where(links.engine_id.in_(ids)).order_by(BuildRow.serial)
    ):
        builds[engine_id].append(build_id)
        names[engine_id].add(name)
        tags[build_id].add(tag)
    shown = {own: list(dict.fromkeys(builds[own]))[-(most_builds or 0) :] for own in ids}
    scores = latest_scores(session, ids)
    return [
        row.to(
            Engine,
            names=sorted(filter(None, names[row.id])),
            build_ids=shown[row.id],
            tags=sorted({tag for build in shown[row.id] for tag in tags[build] if tag}),
            evaluation=scores.get(row.id),
        )
        for row in rows
    ]
