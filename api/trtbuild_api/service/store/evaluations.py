"""Evaluations. Each is a row of `builds` with one part, so it is queued, leased and logged as a build is."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.problems import NotFoundError
from trtbuild_api.service.schemas import Evaluation, Page, Status
from trtbuild_api.service.store.builds import Jobs, NewPart, changing
from trtbuild_api.service.store.database import now
from trtbuild_api.service.store.tables import BuildRow, EngineRow, PartRow

_IS_EVALUATION = BuildRow.evaluated_id.is_not(None)


class Evaluations(Jobs[Evaluation]):
    noun, _which = "evaluation", _IS_EVALUATION

    def add(
        self, job_id: str, part: NewPart, engine_id: str, filename: str, sha256: str, options: dict[str, Any]
    ) -> Evaluation:
        with changing(self._database, self._files) as session:
            if not session.scalar(sa.select(EngineRow.id).filter_by(id=engine_id)):
                raise NotFoundError(f"The engine {engine_id} was deleted while the dataset arrived.")
            row = BuildRow(id=job_id, evaluated_id=engine_id, filename=filename, source_sha256=sha256)
            row.options, row.parts, row.created_at = options, [PartRow(**part._asdict())], now(session)
            session.add(row)
            session.flush()
            return _describe(row)

    def page(
        self,
        cursor: int | None,
        limit: int,
        engine_ids: Collection[str] | None = None,
        status: Status | None = None,
        dataset_sha256: str | None = None,
    ) -> Page[Evaluation]:
        query = sa.select(BuildRow).where(_IS_EVALUATION)
        if engine_ids is not None:
            query = query.where(BuildRow.evaluated_id.in_(engine_ids))
        return self._page(query, cursor, limit, status=status, source_sha256=dataset_sha256)

    def _describe(self, row: BuildRow) -> Evaluation:
        return _describe(row)


def latest_scores(session: Session, engine_ids: Collection[str]) -> dict[str, Evaluation]:
    scored = sa.and_(BuildRow.evaluated_id.in_(engine_ids), BuildRow.status == "succeeded")
    latest = sa.select(sa.func.max(BuildRow.serial)).where(scored).group_by(BuildRow.evaluated_id)
    rows = session.scalars(sa.select(BuildRow).where(BuildRow.serial.in_(latest)))
    return {evaluation.engine_id: evaluation for evaluation in map(_describe, rows)}


def _describe(row: BuildRow) -> Evaluation:
    return row.to(Evaluation, engine_id=row.evaluated_id, dataset_sha256=row.source_sha256)
