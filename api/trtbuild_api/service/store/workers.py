"""The workers and their capabilities. Heartbeats go to the database, so that a broker's fault hides no worker."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.schemas import Capability, Page, Worker
from trtbuild_api.service.store.database import Database, newest_first, now, utc
from trtbuild_api.service.store.tables import PartRow, WorkerRow


class Workers:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database, self._lease = database, timedelta(seconds=lease_seconds)

    def announce(
        self,
        worker_id: str,
        host: str,
        capabilities: list[Capability],
        slots: int,
        evaluates: Sequence[str] = (),
    ) -> None:
        with self._database.writing(alone=False) as session:
            moment = now(session)
            seen = sa.update(WorkerRow).filter_by(id=worker_id).values(seen_at=moment)
            if session.scalar(seen.returning(WorkerRow.id)) is None:
                listed = [x.model_dump() for x in capabilities]
                row = WorkerRow(id=worker_id, host=host, offers=listed, slots=slots, seen_at=moment)
                row.evaluates = list(evaluates)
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
            live = sa.select(WorkerRow).where(self._is_live(session))
            rows, following = newest_first(session, live, WorkerRow.serial, cursor, limit)
            building = defaultdict(list)
            for part in session.scalars(sa.select(PartRow).filter_by(status="running")):
                building[part.worker_id].append(part.build_id)
            items = [
                Worker(
                    id=row.id,
                    host=row.host,
                    offers=list(map(Capability.model_validate, row.offers)),
                    slots=row.slots,
                    building=building[row.id],
                    seen_at=utc(row.seen_at),
                )
                for row in rows
            ]
        return Page(items=items, next=following)

    def live_capabilities(self) -> set[Capability]:
        with self._database.reading() as session:
            return _capabilities(session, self._is_live(session))

    def recent_capabilities(self, seconds: float) -> set[Capability]:
        """The capabilities of the workers seen in the last `seconds`. Workers gone for longer are forgotten."""
        with self._database.writing(alone=False) as session:
            long_ago = now(session) - max(timedelta(seconds=seconds), self._lease)
            session.execute(sa.delete(WorkerRow).where(WorkerRow.seen_at < long_ago))
            return _capabilities(session, sa.true())

    def evaluation_queues(self, *, live: bool) -> set[str]:
        """Those that the live workers take, or all that are not forgotten yet."""
        with self._database.reading() as session:
            query = sa.select(WorkerRow.evaluates).where(self._is_live(session) if live else sa.true())
            return {queue for queues in session.scalars(query) for queue in queues or ()}

    def _is_live(self, session: Session) -> sa.ColumnElement[bool]:
        return sa.and_(~WorkerRow.has_left, WorkerRow.seen_at > now(session) - self._lease)


def _capabilities(session: Session, which: sa.ColumnElement[bool]) -> set[Capability]:
    lists = session.scalars(sa.select(WorkerRow.offers).where(which))
    return {Capability(**x) for capabilities in lists for x in capabilities}
