"""Garbage collection of stored files that no record lists.

Files are deleted only if a row of `leftovers` names them. So an empty database, or one restored from a backup, never
makes a bundle be deleted.
"""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.schemas import UNFINISHED
from trtbuild_api.service.store.database import Database, now
from trtbuild_api.service.store.files import Files, engine_key, uploads_key
from trtbuild_api.service.store.tables import BuildRow, EngineRow, LeftoverRow, PartRow

GRACE = timedelta(days=1)
"""Far longer than any process takes from storing files to recording them."""
_BATCH = 200


class Leftovers:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    def expect(self, key: str) -> None:
        """Call before storing files that get their record only afterwards."""
        with self._database.writing(alone=False) as session:
            session.execute(sa.delete(LeftoverRow).filter_by(key=key))
            session.add(LeftoverRow(key=key, noted_at=now(session)))

    def discard(self, key: str) -> None:
        """After a record that failed, or only seemed to. The lock waits out a commit whose answer was lost."""
        with self._database.writing() as session:
            if _is_listed(session, key):
                return
        self._files.delete(key)

    def clear(self, grace: timedelta = GRACE) -> None:
        while True:
            with self._database.reading() as session:
                due = sa.select(LeftoverRow).where(LeftoverRow.noted_at <= now(session) - grace).limit(_BATCH)
                notes = [(x.serial, x.key, _is_listed(session, x.key)) for x in session.scalars(due).all()]
            if not (settled := [x for x, key, is_listed in notes if is_listed or self._files.delete(key)]):
                return
            with self._database.writing(alone=False) as session:
                session.execute(sa.delete(LeftoverRow).where(LeftoverRow.serial.in_(settled)))

    def clear_all(self) -> None:
        """Only for a process that owns the store, and has not begun to write to it."""
        self.clear(timedelta(0))
        with self._database.reading() as session:
            ended = sa.select(BuildRow.id).where(BuildRow.status.not_in(UNFINISHED))
            keys = set(map(uploads_key, session.scalars(ended)))
        for key in keys.intersection(map(uploads_key, self._files.ids(uploads_key("")))):
            self._files.delete(key)

    def unknown_engines(self) -> list[str]:
        """The stored bundles that the database knows nothing of."""
        stored = self._files.ids(engine_key(""))  # first, so that what arrives meanwhile is not among them
        with self._database.writing(bulk=True) as session:
            known = {
                *session.scalars(sa.select(EngineRow.id)),
                *session.scalars(sa.select(PartRow.engine_id)),
            }
            noted = set(session.scalars(sa.select(LeftoverRow.key)))
        return sorted(
            x for x in stored if x.startswith("eng_") and x not in known and engine_key(x) not in noted
        )


def _is_listed(session: Session, key: str) -> bool:
    own = key.partition("/")[2]
    if key == uploads_key(own):
        return bool(
            session.scalar(sa.select(sa.exists().where(BuildRow.id == own, BuildRow.status.in_(UNFINISHED))))
        )
    building = sa.exists().where(PartRow.engine_id == own, PartRow.status == "running")
    return bool(session.scalar(sa.select(sa.exists().where(EngineRow.id == own) | building)))
