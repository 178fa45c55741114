"""A name's gate: whether stored comparisons show that a build is no worse than the one that it would replace."""

from collections.abc import Collection, Iterator

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild.evaluation.classes import plain_name
from trtbuild.evaluation.dataset import some
from trtbuild.evaluation.gate import AS_SERVED, Change, losses, lost_classes
from trtbuild_api.service.problems import clipped, printable
from trtbuild_api.service.schemas import Comparison, Gate, Score
from trtbuild_api.service.store.tables import BuildRow

_MOST_FAILURES, _LONGEST_FAILURE = 6, 400
_Scored = tuple[BuildRow, Score]


def judge_move(
    session: Session, gates: list[Gate], old: BuildRow, new: BuildRow, has_changes: bool
) -> tuple[list[str], list[str]]:
    """Why the move fails the gates, and the ids of the evaluations that they went by."""
    if not gates or not old.engines or set(old.engines) & set(new.engines):
        return [], []
    before, after = ({engine.id for engine in build.engines} for build in (old, new))
    known, failures, ids = _evaluations(session, before), [], []
    # In either direction: a rollback goes by the comparison that let the name move.
    comparisons = [(row, score) for row, score in known if after & {row.evaluated_id, row.against_id}]
    needs_proof = has_changes or not _is_rebuild(old, new)
    for gate in gates:
        wanted = [
            (row, score) for row, score in comparisons if gate.dataset_sha256 in (None, row.source_sha256)
        ]
        # Only a repeat replaces a comparison, so that an easy dataset cannot undo a failure on another.
        latest = {_conditions(row, score): (row, score) for row, score in wanted if "size" not in row.options}
        sound = []
        for row, score in latest.values():
            # A flaw can hide a loss, but does not make one up.
            failures += (lost := _losses(gate, score, is_reversed=row.evaluated_id in before))
            if is_sound := not _flaw(row, score):
                sound.append(score)
            if is_sound or lost:
                ids.append(row.id)
        if needs_proof and not sound:
            data = f" on the dataset {gate.dataset_sha256}" if gate.dataset_sha256 else ""
            flaw = f" {wanted[-1][0].id} does not count: {_flaw(*wanted[-1])}." if wanted else ""
            failures.append(
                f"No evaluation compares {new.engines[0].id} with the name's engine, {old.engines[0].id}{data}.{flaw}"
            )
        elif needs_proof and not gate.dataset_sha256:
            failures += _unlabelled(gate, before, known, sound)
        failures += _unscored(gate, old, new)
    failures = [clipped(printable(failure), _LONGEST_FAILURE) for failure in dict.fromkeys(failures)]
    if len(failures) > _MOST_FAILURES:
        failures[_MOST_FAILURES - 1 :] = [f"There are {len(failures) - _MOST_FAILURES + 1} more failures."]
    return failures, list(dict.fromkeys(ids))


def _evaluations(session: Session, engine_ids: Collection[str]) -> list[_Scored]:
    """That scored one of those engines, on either side. Oldest first."""
    scored = sa.or_(BuildRow.evaluated_id.in_(engine_ids), BuildRow.against_id.in_(engine_ids))
    query = sa.select(BuildRow).where(scored, BuildRow.status == "succeeded").order_by(BuildRow.serial)
    return [(row, Score.model_validate(row.score)) for row in session.scalars(query)]


def _is_rebuild(old: BuildRow, new: BuildRow) -> bool:
    """One has the other's weights and scales. After an upgrade, no GPU may load both to compare them."""
    before, after = ((x.engines[0].manifest.get("quantization") or {}).get("scales") for x in (old, new))
    pairs = ((old, new), (new, old))
    return before == after and any(a.rebuilt_from == x.id for a, b in pairs for x in b.engines)


def _conditions(row: BuildRow, score: Score) -> tuple[object, ...]:
    data = (row.options.get(field) for field in ("data", "images", "split"))
    return row.source_sha256, *data, frozenset([row.evaluated_id, row.against_id]), score.device == "cpu"


def _flaw(row: BuildRow, score: Score) -> str | None:
    """Why a comparison that shows no loss proves nothing."""
    if "size" in row.options:
        return "it was given a size, and requests get the engines' own"
    if score.skipped_count:  # both engines miss their labels
        return f"{score.skipped_count} image(s) could not be scored, and its log names them"
    if not score.value and score.comparison and not score.comparison.baseline:
        return "both engines score 0 on its data"
    return None


def _losses(gate: Gate, score: Score, is_reversed: bool) -> list[str]:
    def shown_by(comparison: Comparison | None) -> list[str]:
        if comparison is None:
            return []
        order, figure = -1 if is_reversed else 1, score.metric.partition(".")[2]
        classes = [Change(x.name, *(x.value, x.baseline)[::order]) for x in comparison.classes]
        value, baseline = (comparison.baseline + comparison.change, comparison.baseline)[::order]
        return losses(figure, value, baseline, classes, gate.max_drop, gate.max_class_drop)

    return shown_by(score.comparison) or [AS_SERVED + x for x in shown_by(score.served_comparison)]


def _unlabelled(gate: Gate, before: Collection[str], known: list[_Scored], sound: list[Score]) -> list[str]:
    """What the name's engine is known to find must be measured again, or narrower data would pass any loss of it."""
    measured = {
        (kind, plain_name(x.name))
        for score in sound
        for kind in score.metrics
        for x in (score.comparison.classes if score.comparison else ())
    }
    for row, score in reversed(known):
        kind, _, figure = score.metric.partition(".")
        if row.evaluated_id in before:
            found = [(x.name, getattr(x, figure)) for x in score.metrics[kind].classes]
        else:
            found = [(x.name, x.baseline) for x in (score.comparison.classes if score.comparison else ())]
        at_risk = (name for name, value in found if value > gate.max_class_drop)
        if absent := [repr(name) for name in at_risk if (kind, plain_name(name)) not in measured]:
            return [
                f"No comparison gives the {kind} score of {some(absent, 3)}, which the name's engine has in "
                f"{row.id}. Compare on data with those labels, or give the gate a dataset_sha256 to go by."
            ]
    return []


def _unscored(gate: Gate, old: BuildRow, new: BuildRow) -> Iterator[str]:
    """Losses that a score may not show."""
    before, after = (build.engines[0].manifest for build in (old, new))
    if gate.max_class_drop < 1:
        for name in lost_classes(after["names"], before["names"]):
            yield f"The new engine has no class named {name!r}, which is a total loss."
    if (low := before["options"]["conf"]) < (high := after["options"]["conf"]):
        yield f"conf rises from {low:g} to {high:g}, which drops detections that the scores count."
