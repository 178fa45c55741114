"""Every move of a name goes through here, and leaves a row in its history."""

import logging

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.schemas import Cause, Move
from trtbuild_api.service.store.changes import changes_between
from trtbuild_api.service.store.database import now, revise
from trtbuild_api.service.store.tables import BuildRow, MoveRow, NameRow

UNDOABLE = sa.and_(MoveRow.cause != "rollback", ~MoveRow.undone)
"""The moves that rollbacks walk back through, newest first."""
_log = logging.getLogger("trtbuild_api.names")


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
        catch_up(session, row)
        row.build = build
    session.flush()
    _record(session, name, build, move, cause)
    revise(session)
    _log.log(logging.WARNING if move.changes else logging.INFO, "%s", announcement(name, build.id, move))


def catch_up(session: Session, row: NameRow) -> None:
    """During an upgrade, a process that knows only schema 2 can move a name and record nothing."""
    latest = sa.select(MoveRow.build_id).filter_by(name=row.name).order_by(MoveRow.serial.desc()).limit(1)
    if (known := session.scalar(latest)) != row.build_id:
        move = Move(previous_build_id=known, changes=[], refused=False)
        _record(session, row.name, row.build, move, "unrecorded")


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


def _record(session: Session, name: str, build: BuildRow, move: Move, cause: Cause) -> None:
    row = MoveRow(name=name, build_id=build.id, previous_build_id=move.previous_build_id, cause=cause)
    row.filename, row.source_sha256, row.moved_at = build.filename, build.source_sha256, now(session)
    row.changes = [change.model_dump() for change in move.changes]
    session.add(row)
