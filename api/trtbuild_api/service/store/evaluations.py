"""Evaluations. Each is a row of `builds` with one part, so it is queued, leased and logged as a build is."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.problems import NotFoundError, clipped
from trtbuild_api.service.schemas import Comparison, Evaluation, Metric, Page, Score, Status
from trtbuild_api.service.store.builds import Jobs, NewPart, changing
from trtbuild_api.service.store.database import now
from trtbuild_api.service.store.tables import BuildRow, EngineRow, PartRow

_IS_EVALUATION = BuildRow.evaluated_id.is_not(None)
_MOST_SKIPPED, _MOST_NOTES, _MOST_CLASSES = 5, 20, 100
_LONGEST_REMARK, _LONGEST_NAME = 600, 100


class Evaluations(Jobs[Evaluation]):
    noun, _which = "evaluation", _IS_EVALUATION

    def add(
        self, job_id: str, part: NewPart, engine_id: str, filename: str, sha256: str, options: dict[str, Any]
    ) -> Evaluation:
        with changing(self._database, self._files) as session:
            against_id = part.options.get("against")
            for scored in filter(None, (engine_id, against_id)):
                if not session.scalar(sa.select(EngineRow.id).filter_by(id=scored)):
                    raise NotFoundError(f"The engine {scored} was deleted while the dataset arrived.")
            row = BuildRow(id=job_id, evaluated_id=engine_id, filename=filename, source_sha256=sha256)
            row.against_id = against_id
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

    def _listed(self, row: BuildRow) -> Evaluation:
        return _listed(row)


def latest_scores(session: Session, engine_ids: Collection[str]) -> dict[str, Evaluation]:
    scored = sa.and_(BuildRow.evaluated_id.in_(engine_ids), BuildRow.status == "succeeded")
    latest = sa.select(sa.func.max(BuildRow.serial)).where(scored).group_by(BuildRow.evaluated_id)
    rows = session.scalars(sa.select(BuildRow).where(BuildRow.serial.in_(latest)))
    return {evaluation.engine_id: evaluation for evaluation in map(_listed, rows)}


def abridged(score: Score) -> Score:
    """With counts, and only a few of the remarks, which the job's log has in full."""
    notes = score.notes
    if len(notes) > _MOST_NOTES:
        notes = [*notes[: _MOST_NOTES - 1], f"The log has {len(notes) - _MOST_NOTES + 1} more notes."]
    score.notes = [clipped(note, _LONGEST_REMARK) for note in notes]
    score.skipped_count = score.skipped_count or len(score.skipped)
    score.skipped = [clipped(reason, _LONGEST_REMARK) for reason in score.skipped[:_MOST_SKIPPED]]
    for table in _tables(score):
        table.class_count = len(table.classes)
    return score


def _tables(score: Score) -> list[Metric | Comparison]:
    return [*score.metrics.values(), *filter(None, [score.comparison, score.served_comparison])]


def _describe(row: BuildRow) -> Evaluation:
    score = row.score and abridged(Score.model_validate(row.score))  # schema 3 stored every remark
    return row.to(Evaluation, engine_id=row.evaluated_id, dataset_sha256=row.source_sha256, score=score)


def _listed(row: BuildRow) -> Evaluation:
    """Of a size that does not depend on the dataset, which can name any number of classes."""
    evaluation = _describe(row)
    for table in _tables(evaluation.score) if evaluation.score else ():
        del table.classes[_MOST_CLASSES:]
        for each in table.classes:
            each.name = clipped(each.name, _LONGEST_NAME)
    return evaluation
