"""Point a name at another build, and record the move in the name's history."""

import logging

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.problems import ConflictError, printable
from trtbuild_api.service.schemas import Cause, Move
from trtbuild_api.service.store.changes import changes_between
from trtbuild_api.service.store.database import now, revise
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


def plan_move(session: Session, name: str, build: BuildRow, force: bool) -> Move:
    if (row := session.get(NameRow, name)) is None:
        return Move(previous_build_id=None, changes=[], refused=False)
    # A build's engines differ only in their targets.
    old = row.build.engines
    changes = changes_between(old[0].manifest, build.engines[0].manifest) if old else []
    refused = bool(changes) and row.protected and not force
    return Move(previous_build_id=row.build_id, changes=changes, refused=refused)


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
    session.add(past)
    revise(session)
    _log.log(logging.WARNING if move.changes else logging.INFO, "%s", announcement(name, build.id, move))


def announcement(name: str, build_id: str, move: Move) -> str:
    origin = f" from {move.previous_build_id}" if move.previous_build_id else ""
    return " ".join([f"The name {name} moved{origin} to {build_id}.", *(x.message for x in move.changes)])


def refusal(name: str, build_id: str, move: Move, is_rollback: bool = False) -> str:
    changes = " ".join(change.message for change in move.changes)
    # A PUT would be a further move, which the next rollback would undo.
    forced = f'PUT /v1/names/{name}?force=true with {{"build_id": "{build_id}"}}'
    forced = f"POST /v1/names/{name}/rollback?force=true" if is_rollback else forced
    return (
        f"The name {name} is protected, so it stays at {move.previous_build_id}. {changes} To move it all the "
        f"same, {forced}."
    )
