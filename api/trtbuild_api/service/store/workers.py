"""The workers and their capabilities. Heartbeats go to the database, so that a broker's fault hides no worker."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.schemas import Capability, Page, Worker
from trtbuild_api.service.store.database import Database, newest_first, now
from trtbuild_api.service.store.tables import PartRow, WorkerRow


class Workers:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database, self._lease = database, timedelta(seconds=lease_seconds)

    def announce(
        self, worker_id: str, capabilities: list[Capability], slots: int, evaluates: Sequence[str] = ()
    ) -> None:
        with self._database.writing(alone=False) as session:
            moment = now(session)
            seen = sa.update(WorkerRow).filter_by(id=worker_id).values(seen_at=moment)
            if session.scalar(seen.returning(WorkerRow.id)) is None:
                row = WorkerRow(id=worker_id, host=socket.gethostname(), slots=slots, seen_at=moment)
                row.offers, row.evaluates = [x.model_dump() for x in capabilities], list(evaluates)
                session.add(row)

    def leave(self, worker_id: str) -> None:
        with self._database.writing(alone=False) as session:
            session.execute(sa.update(WorkerRow).filter_by(id=worker_id).values(has_left=True))

    def forget_all_but(self, worker_id: str) -> None:
        with self._database.writing(alone=False) as session:
            session.execute(sa.delete(WorkerRow).where(WorkerRow.id != worker_id))

    def page(self, cursor: int | None, limit: int) -> Page[Worker]:
        """The live ones."""
        with self._database.reading() as session:
            rows, following = newest_first(session, self._live(session), WorkerRow.serial, cursor, limit)
            building = defaultdict(list)
            for part in session.scalars(sa.select(PartRow).filter_by(status="running")):
                building[part.worker_id].append(part.build_id)
            return Page(items=[row.to(Worker, building=building[row.id]) for row in rows], next=following)

    def live_capabilities(self) -> set[Capability]:
        with self._database.reading() as session:
            return {Capability(**x) for row in session.scalars(self._live(session)) for x in row.offers}

    def live_queues(self) -> set[str]:
        with self._database.reading() as session:
            return _queues(session.scalars(self._live(session)))

    def recent_queues(self, seconds: float) -> set[str]:
        """Those that the workers seen in the last `seconds` take. Workers gone for longer are forgotten."""
        with self._database.writing(alone=False) as session:
            long_ago = now(session) - max(timedelta(seconds=seconds), self._lease)
            session.execute(sa.delete(WorkerRow).where(WorkerRow.seen_at < long_ago))
            return _queues(session.scalars(sa.select(WorkerRow)))

    def _live(self, session: Session) -> sa.Select[Any]:
        return sa.select(WorkerRow).where(~WorkerRow.has_left, WorkerRow.seen_at > now(session) - self._lease)


def _queues(workers: Iterable[WorkerRow]) -> set[str]:
    queues = set[str]()
    for row in workers:
        queues.update(row.evaluates or (), (Capability(**x).queue for x in row.offers))
    return queues
