"""A name's gate: whether stored comparisons show that a build is no worse than the one that it would replace."""

from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild.evaluation.gate import Change, losses, lost_classes
from trtbuild_api.service.problems import clipped, printable
from trtbuild_api.service.schemas import Gate, Score
from trtbuild_api.service.store.tables import BuildRow

_MOST_FAILURES, _LONGEST_FAILURE = 6, 400


def judge_move(
    session: Session, gates: list[Gate], old: BuildRow, new: BuildRow
) -> tuple[list[str], list[str]]:
    """Why the move fails the gates, and the ids of the evaluations that they went by."""
    if not gates or not old.engines or set(old.engines) & set(new.engines):
        return [], []
    comparisons, failures, ids = _comparisons(session, old, new), [], []
    for gate in gates:
        wanted = [x for x in comparisons if gate.dataset_sha256 in (None, x.source_sha256)]
        # Only a repeat replaces a comparison, so that an easy dataset cannot undo a failure on another.
        latest = {_conditions(x): x for x in wanted if not _flaw(x)}.values()
        for row in latest:
            failures += _losses(gate, row, is_reversed=row.evaluated_id in [x.id for x in old.engines])
            ids.append(row.id)
        if not latest:
            data = f" on the dataset {gate.dataset_sha256}" if gate.dataset_sha256 else ""
            flaw = f" {wanted[-1].id} does not count: {_flaw(wanted[-1])}." if wanted else ""
            failures.append(
                f"No evaluation compares {new.engines[0].id} with the name's engine, {old.engines[0].id}{data}.{flaw}"
            )
        failures += _unscored(gate, old, new)
    failures = [clipped(printable(failure), _LONGEST_FAILURE) for failure in dict.fromkeys(failures)]
    if len(failures) > _MOST_FAILURES:
        failures[_MOST_FAILURES - 1 :] = [f"There are {len(failures) - _MOST_FAILURES + 1} more failures."]
    return failures, list(dict.fromkeys(ids))


def _comparisons(session: Session, old: BuildRow, new: BuildRow) -> list[BuildRow]:
    """Oldest first, and made in either direction: a rollback goes by the one that let the name move."""
    before, after = ([engine.id for engine in build.engines] for build in (old, new))
    pairs = (
        sa.and_(BuildRow.evaluated_id.in_(own), BuildRow.against_id.in_(other))
        for own, other in ((after, before), (before, after))
    )
    query = sa.select(BuildRow).where(sa.or_(*pairs), BuildRow.status == "succeeded")
    return list(session.scalars(query.order_by(BuildRow.serial)))


def _conditions(row: BuildRow) -> tuple[object, ...]:
    assert row.score
    data = (row.options.get(field) for field in ("data", "images", "split"))
    return (
        row.source_sha256,
        *data,
        frozenset([row.evaluated_id, row.against_id]),
        row.score["device"] == "cpu",
    )


def _flaw(row: BuildRow) -> str | None:
    if "size" in row.options:
        return "it was given a size, and requests get the engines' own"
    if row.score and (
        count := row.score["skipped_count"]
    ):  # both engines miss their labels, which hides a loss
        return f"{count} image(s) could not be scored"
    return None


def _losses(gate: Gate, row: BuildRow, is_reversed: bool) -> list[str]:
    score, order = Score.model_validate(row.score), -1 if is_reversed else 1
    assert score.comparison
    classes = [Change(x.name, *(x.value, x.baseline)[::order]) for x in score.comparison.classes]
    value, baseline = (score.value, score.comparison.baseline)[::order]
    return losses(
        score.metric.partition(".")[2], value, baseline, classes, gate.max_drop, gate.max_class_drop
    )


def _unscored(gate: Gate, old: BuildRow, new: BuildRow) -> Iterator[str]:
    """Losses that a score does not show."""
    before, after = (build.engines[0].manifest for build in (old, new))
    if gate.max_class_drop < 1:
        for name in lost_classes(after["names"], before["names"]):
            yield f"The new engine has no class named {name!r}, which is a total loss."
    if (low := before["options"]["conf"]) < (high := after["options"]["conf"]):
        yield f"conf rises from {low:g} to {high:g}, which drops detections that the scores count."
