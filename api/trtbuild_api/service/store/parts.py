"""The queue of work. A part is a job's work for one target. Only the attempt that holds its lease can finish it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, aliased

from trtbuild.core.bundle.manifest import Manifest
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.schemas import Score
from trtbuild_api.service.store.builds import changing, end, leave_over, settle
from trtbuild_api.service.store.database import Database, now
from trtbuild_api.service.store.evaluations import abridged
from trtbuild_api.service.store.files import Files, engine_key, uploads_key
from trtbuild_api.service.store.tables import BuildRow, EngineRow, PartRow

MAX_ATTEMPTS = 3
_twin = aliased(PartRow)
_READY = sa.and_(
    PartRow.status == "queued", ~sa.exists().where(_twin.key == PartRow.key, _twin.status == "running")
)
"""Queued, with no identical part being built."""


@dataclass(frozen=True)
class Claim:
    serial: int
    build_id: str
    engine_id: str
    """New for each attempt, so that one which lost its lease can harm neither the record nor the files."""
    options: dict[str, Any]
    label: str | None
    """The target, if the build has several."""
    evaluated_id: str | None = None
    """The engine to score, if the job is an evaluation."""


class Parts:
    def __init__(self, database: Database, files: Files, lease_seconds: float) -> None:
        self._database, self._files, self._lease = database, files, timedelta(seconds=lease_seconds)

    def claim(
        self, worker_id: str, *, serial: int | None = None, queues: Collection[str] | None = None
    ) -> Claim | None:
        """Start the part `serial`, or else the oldest on one of `queues`, or else the oldest."""
        query = sa.select(PartRow).where(_READY).order_by(PartRow.serial).limit(1)
        if serial is not None:
            query = query.filter_by(serial=serial)
        if queues is not None:
            query = query.where(PartRow.queue.in_(queues))
        with self._database.reading() as session:
            if session.scalar(query) is None:  # idle pollers and repeated messages need not wait for the lock
                return None
        with changing(self._database, self._files) as session:
            if (part := session.scalar(query)) is None:
                return None
            part.status = part.build.status = "running"
            part.engine_id = engine_id = new_id("eng")
            part.attempts, part.worker_id = part.attempts + 1, worker_id
            part.leased_until = now(session) + self._lease
            label = part.options["target"] if part.build.parts[1:] else None
            options = part.build.options | part.options
            return Claim(part.serial, part.build_id, engine_id, options, label, part.build.evaluated_id)

    def overdue(self, queues: Collection[str]) -> int | None:
        """The oldest part on one of `queues` that could start, of a job that is older than a lease."""
        with self._database.reading() as session:
            old = BuildRow.created_at < now(session) - self._lease
            query = sa.select(PartRow.serial).join(BuildRow).where(_READY, old, PartRow.queue.in_(queues))
            return session.scalar(query.order_by(PartRow.serial).limit(1))

    def renew(self, claim: Claim) -> bool:
        """False once the build has ended, or the lease has been taken away."""
        with self._database.writing(alone=False) as session:
            update = sa.update(PartRow).where(_held(claim)).values(leased_until=now(session) + self._lease)
            return session.scalar(update.returning(PartRow.serial)) is not None

    def finish(self, claim: Claim, manifest: Manifest, as_uploaded: bool = False) -> None:
        """Record the engine, whose files are stored. Safe to repeat when the answer was lost."""
        with changing(self._database, self._files) as session:
            if (part := session.scalar(sa.select(PartRow).where(_held(claim)))) is None:
                _disown(session, claim.engine_id)
                return
            part.status = "done"
            if session.scalar(sa.select(EngineRow.id).filter_by(key=part.key)):  # one moved in meanwhile
                _disown(session, claim.engine_id)
            else:
                row = EngineRow(id=claim.engine_id, key=part.key, manifest=manifest.model_dump(mode="json"))
                row.as_uploaded, row.created_at = as_uploaded, now(session)
                session.add(row)
            waiting = (
                sa.select(BuildRow).join(PartRow).where(PartRow.key == part.key).order_by(BuildRow.serial)
            )
            for build in session.scalars(waiting).unique().all():
                settle(session, build)

    def finish_evaluation(self, claim: Claim, score: Score) -> None:
        with changing(self._database, self._files) as session:
            if part := session.scalar(sa.select(PartRow).where(_held(claim))):
                part.status, part.build.score = "done", abridged(score).model_dump(mode="json")
                end(session, part.build, "succeeded")

    def fail(self, claim: Claim, error: str) -> None:
        """The whole build fails, so that a name never points at only some of its targets."""
        with changing(self._database, self._files) as session:
            _disown(session, claim.engine_id)
            if part := session.scalar(sa.select(PartRow).where(_held(claim))):
                end(session, part.build, "failed", f"For {claim.label}: {error}" if claim.label else error)

    def give_back(self, worker_id: str) -> None:
        """Queue again what a stopping process was building. That counts as no attempt."""
        with changing(self._database, self._files) as session:
            _requeue(session, PartRow.worker_id == worker_id, blameless=True)

    def expire(self, *, everything: bool = False) -> None:
        """Queue again the parts whose leases have run out, or give up on one that may be what kills its builder."""
        with self._database.reading() as session:
            which = sa.true() if everything else PartRow.leased_until < now(session)
            due = set(session.scalars(sa.select(PartRow.build_id).where(PartRow.status == "running", which)))
        if not due:
            return
        # With no uploads, the build ended after this database was backed up, and its bundle may be live.
        with suppress(UnavailableError):
            due -= set(self._files.ids(uploads_key("")))
        with changing(self._database, self._files) as session:
            _requeue(session, which, blameless=False, spared=due)

    def to_send(self) -> list[tuple[int, str]]:
        """Serials and queues for the broker: new parts, and once for each lease those whose message may be lost."""
        with self._database.writing() as session:
            moment = now(session)
            due = sa.or_(PartRow.sent_at.is_(None), PartRow.sent_at < moment - self._lease)
            parts = session.scalars(sa.select(PartRow).where(_READY, due).order_by(PartRow.serial)).all()
            for part in parts:
                part.sent_at = moment
            return [(part.serial, part.queue) for part in parts]

    def fail_unserved(self, queues: Collection[str], seconds: float) -> None:
        """End the builds that have waited for `seconds` on a queue other than `queues`."""
        with changing(self._database, self._files) as session:
            old = BuildRow.created_at < now(session) - timedelta(seconds=seconds)
            query = sa.select(PartRow).join(BuildRow).where(_READY, old, PartRow.queue.not_in(queues))
            while part := session.scalar(query.limit(1)):
                error = f"No worker for {part.queue} has run for {seconds:g} seconds. Start one, and submit it again."
                end(session, part.build, "failed", error)


def _held(claim: Claim) -> sa.ColumnElement[bool]:
    return sa.and_(
        PartRow.serial == claim.serial, PartRow.engine_id == claim.engine_id, PartRow.status == "running"
    )


def _disown(session: Session, engine_id: str) -> None:
    if not session.scalar(sa.select(EngineRow.id).filter_by(id=engine_id)):
        leave_over(session, engine_key(engine_id))


def _requeue(
    session: Session, which: sa.ColumnElement[bool], *, blameless: bool, spared: Collection[str] = ()
) -> None:
    # A locked part is being renewed. If that process is frozen, waiting for it would hold up every writer.
    query = sa.select(PartRow).where(PartRow.status == "running", which).with_for_update(skip_locked=True)
    while part := session.scalar(query.limit(1)):
        if part.engine_id and part.build_id not in spared:
            _disown(session, part.engine_id)
        part.status, part.attempts, part.sent_at = "queued", part.attempts - blameless, None
        if part.attempts < MAX_ATTEMPTS:
            settle(session, part.build)
        else:
            error = (
                f"The process that ran this {part.build.noun} stopped {part.attempts} times. Submit it again."
            )
            end(session, part.build, "failed", error)
