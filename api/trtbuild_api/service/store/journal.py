"""A build's log and progress, in the database so that any replica can show them."""

from collections.abc import Collection, Mapping

import sqlalchemy as sa

from trtbuild_api.service.jobs.folder import Kind
from trtbuild_api.service.problems import printable
from trtbuild_api.service.store.database import Database
from trtbuild_api.service.store.tables import JournalRow


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, build_id: str, texts: Mapping[Kind, str]) -> None:
        with self._database.writing(alone=False) as session:
            session.add_all(
                JournalRow(build_id=build_id, kind=kind, text=printable(text))
                for kind, text in texts.items()
                if text
            )

    def read(self, build_id: str, kind: Kind, known: Collection[int] = ()) -> dict[int, str]:
        """Runs of whole lines, by serial, but for those that are `known`."""
        own, last = sa.and_(JournalRow.build_id == build_id, JournalRow.kind == kind), max(known, default=0)
        with self._database.reading() as session:
            # Two parts write at once, so a low serial can appear late.
            earlier = session.scalar(sa.select(sa.func.count()).where(own, JournalRow.serial <= last))
            query = sa.select(JournalRow).where(
                own, JournalRow.serial > (last if earlier == len(known) else 0)
            )
            rows = session.scalars(query.order_by(JournalRow.serial))
            return {row.serial: row.text for row in rows if row.serial not in known}
