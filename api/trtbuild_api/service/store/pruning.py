"""Remove old builds, and the engines that only they had."""

import logging
from collections import Counter
from datetime import datetime, timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild.core.bundle.manifest import Manifest
from trtbuild_api.service.schemas import UNFINISHED, Pruned, PruneRule
from trtbuild_api.service.store.builds import changing, remove_jobs
from trtbuild_api.service.store.database import batches, now
from trtbuild_api.service.store.engines import remove_engines
from trtbuild_api.service.store.history import UNDOABLE
from trtbuild_api.service.store.store import Store
from trtbuild_api.service.store.tables import BuildRow, EngineRow, MoveRow, NameRow, PartRow, build_engines

_log = logging.getLogger("trtbuild_api.storage")


def prune(store: Store, rule: PruneRule, *, dry_run: bool = False) -> Pruned:
    database = store.database
    with database.reading(bulk=True) if dry_run else changing(database, store.files, bulk=True) as session:
        before = now(session) - timedelta(days=rule.older_than_days or 0)
        busy = _busy_engines(session)
        links = session.execute(sa.select(build_engines.c.build_id, build_engines.c.engine_id)).all()
        spared = _named_builds(session, rule.keep_history) | {build for build, x in links if x in busy}
        builds = _old_builds(session, rule, before, spared, {build for build, _ in links})
        going = set(builds)
        needed = busy | {engine for build, engine in links if build not in going}
        old = sa.select(EngineRow.id).where(EngineRow.created_at <= before).order_by(EngineRow.serial)
        engines = [engine for engine in session.scalars(old) if engine not in needed]
        evaluations = _old_evaluations(
            session, set(engines), before if rule.older_than_days is not None else None
        )
        pruned = Pruned(
            dry_run=dry_run,
            build_ids=builds,
            engine_ids=engines,
            evaluation_ids=evaluations,
            bytes=_size(session, engines),
        )
        if not dry_run:
            remove_jobs(session, [*builds, *evaluations])
            remove_engines(session, engines)
    if not dry_run:
        _log.info(
            "Pruned %d builds, %d engines and %d evaluations", *map(len, (builds, engines, evaluations))
        )
    return pruned


def _busy_engines(session: Session) -> set[str]:
    """Those being evaluated, and those that an unfinished build has made or found."""
    scored = (BuildRow.evaluated_id, BuildRow.against_id)
    evaluated = (EngineRow.id.in_(sa.select(x).where(BuildRow.status.in_(UNFINISHED))) for x in scored)
    wanted = sa.or_(*evaluated, EngineRow.key.in_(sa.select(PartRow.key)))
    return set(session.scalars(sa.select(EngineRow.id).where(wanted)))


def _named_builds(session: Session, depth: int) -> set[str]:
    """Where each name is, where its last `depth` moves came from, and where `depth` rollbacks would go."""
    named = set(session.scalars(sa.select(NameRow.build_id)))
    place = sa.func.row_number().over(partition_by=MoveRow.name, order_by=MoveRow.serial.desc())
    for which in (sa.true(), UNDOABLE):
        moves = sa.select(MoveRow, place.label("place")).where(which).subquery()
        recent = sa.select(moves.c.build_id, moves.c.previous_build_id).where(moves.c.place <= depth)
        named.update(build for pair in session.execute(recent) for build in pair)
    return named


def _old_builds(
    session: Session, rule: PruneRule, before: datetime, spared: set[str], with_engines: set[str]
) -> list[str]:
    """Builds with no engine are counted apart, so that a run of failures pushes out no engine."""
    ended = sa.and_(BuildRow.evaluated_id.is_(None), BuildRow.status.not_in(UNFINISHED))
    query = sa.select(BuildRow.id, sa.func.coalesce(BuildRow.finished_at, BuildRow.created_at)).where(ended)
    seen, old = Counter[bool](), []
    for build, ended_at in session.execute(query.order_by(BuildRow.serial.desc())):
        seen[build in with_engines] += 1
        if seen[build in with_engines] > (rule.keep or 0) and ended_at <= before and build not in spared:
            old.append(build)
    return old[::-1]


def _old_evaluations(session: Session, engines: set[str], before: datetime | None) -> list[str]:
    """A score stays for as long as its engine. An evaluation that gave none goes by its age."""
    query = sa.select(BuildRow.id, BuildRow.evaluated_id, BuildRow.status, BuildRow.finished_at)
    return [
        job
        for job, engine, status, ended_at in session.execute(
            query.where(BuildRow.evaluated_id.is_not(None)).order_by(BuildRow.serial)
        )
        if engine in engines or (status != "succeeded" and before and ended_at and ended_at <= before)
    ]


def _size(session: Session, engines: list[str]) -> int:
    return sum(
        file.bytes
        for some in batches(engines)
        for manifest in session.scalars(sa.select(EngineRow.manifest).where(EngineRow.id.in_(some)))
        for file in Manifest.model_validate(manifest).files.values()
    )
