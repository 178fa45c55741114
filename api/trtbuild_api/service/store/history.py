"""Point a name at another build, and record the move in the name's history."""

import logging

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.problems import ConflictError, printable
from trtbuild_api.service.schemas import Cause, Gate, Move
from trtbuild_api.service.store.changes import changes_between
from trtbuild_api.service.store.database import now, revise
from trtbuild_api.service.store.gate import judge_move
from trtbuild_api.service.store.tables import BuildRow, MoveRow, NameRow

UNDOABLE = sa.and_(MoveRow.cause != "rollback", ~MoveRow.undone)
"""The moves that rollbacks walk back through, newest first."""
_NO_BUILD = "none"
_log = logging.getLogger("trtbuild_api.names")


def check_expected(session: Session, name: str, build_id: str | None) -> None:
    """In the write that moves the name, so that of two who expect one build, one is refused."""
    present = row.build_id if (row := session.get(NameRow, name)) else _NO_BUILD
    if build_id is not None and build_id != present:
        state = f"is at {present}" if row else "does not exist"
        expected = "to be new" if build_id == _NO_BUILD else f"at {printable(build_id[:80])}"
        raise ConflictError(f"The name {name} {state}, and was expected {expected}. It is left as it is.")


def plan_move(
    session: Session, name: str, build: BuildRow, force: bool, new_gate: Gate | None = None
) -> Move:
    """Every move is planned here, in the write that makes it, and so against the build that it replaces."""
    if (row := session.get(NameRow, name)) is None:
        return Move(previous_build_id=None, changes=[], refused=False)
    # A build's engines differ only in their targets.
    old = row.build.engines
    changes = changes_between(old[0].manifest, build.engines[0].manifest) if old else []
    gates = [Gate.model_validate(gate) for gate in (row.gate, new_gate) if gate]
    failures, evaluation_ids = judge_move(session, gates, row.build, build, bool(changes))
    is_held = bool(failures or (changes and row.protected))
    return Move(
        previous_build_id=row.build_id,
        changes=changes,
        failures=failures,
        evaluation_ids=evaluation_ids,
        refused=is_held and not force,
        forced=is_held and force,
    )


def make_move(session: Session, name: str, build: BuildRow, move: Move, cause: Cause) -> None:
    if move.previous_build_id == build.id and cause != "rollback":
        return
    if (row := session.get(NameRow, name)) is None:
        session.add(NameRow(name=name, build=build))
    else:
        row.build = build
    session.flush()
    past = MoveRow(name=name, build_id=build.id, previous_build_id=move.previous_build_id, cause=cause)
    past.filename, past.source_sha256, past.moved_at = build.filename, build.source_sha256, now(session)
    past.changes = [change.model_dump() for change in move.changes]
    past.failures, past.evaluation_ids, past.forced = move.failures, move.evaluation_ids, move.forced
    session.add(past)
    revise(session)
    level = logging.WARNING if move.changes or move.forced else logging.INFO
    _log.log(level, "%s", announcement(name, build.id, move))


def announcement(name: str, build_id: str, move: Move) -> str:
    origin = f" from {move.previous_build_id}" if move.previous_build_id else ""
    return " ".join(
        [f"The name {name} moved{origin} to {build_id}{', by force' * move.forced}.", *_reasons(move)]
    )


def refusal(name: str, build_id: str, move: Move, is_rollback: bool = False) -> str:
    # A PUT would be a further move, which the next rollback would undo.
    forced = f'PUT /v1/names/{name}?force=true with {{"build_id": "{build_id}"}}'
    forced = f"POST /v1/names/{name}/rollback?force=true" if is_rollback else forced
    guard = "has a gate" if move.failures else "is protected"
    said = [f"The name {name} {guard}, so it stays at {move.previous_build_id}.", *_reasons(move)]
    if move.failures and not move.evaluation_ids:
        said.append(f"Evaluate that engine with against={name}, and then move the name.")
    return " ".join([*said, f"To move it all the same, {forced}."])


def _reasons(move: Move) -> list[str]:
    return [*move.failures, *(change.message for change in move.changes)]
