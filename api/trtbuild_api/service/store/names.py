"""Names: each points at one build, and remembers those before it."""

from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.orm import Session, selectinload

from trtbuild_api.service.ids import check_name, is_well_formed
from trtbuild_api.service.problems import ConflictError, NotFoundError, printable
from trtbuild_api.service.schemas import Cause, Gate, MovedName, Name, NameHistory, Page, PastMove
from trtbuild_api.service.store.builds import build_row
from trtbuild_api.service.store.database import Database, newest_first, revise
from trtbuild_api.service.store.history import UNDOABLE, check_expected, make_move, plan_move, refusal
from trtbuild_api.service.store.tables import BuildRow, MoveRow, NameRow
from trtbuild_api.service.targets import serves

_LOCAL = ("auto", "current")


class Names:
    def __init__(self, database: Database) -> None:
        self._database = database

    def point(
        self,
        name: str,
        build_id: str | None,
        protected: bool | None = None,
        *,
        gate: Gate | Literal[False] | None = None,
        expected: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> MovedName:
        """What is `None` stays as it is. The move must pass the protection and gate that the name had, and `gate`."""
        check_name(name)
        with self._database.writing() as session:
            check_expected(session, name, expected)
            build = _name_row(session, name).build if build_id is None else build_row(session, build_id)
            moved = _move(session, name, build, "put", force, dry_run, gate or None)
            if protected is not None:
                moved.protected = protected
            if gate is not None:
                moved.gate = gate or None
            if not dry_run:
                row = _name_row(session, name)
                row.protected, row.gate = moved.protected, moved.gate.model_dump() if moved.gate else None
            return moved

    def roll_back(
        self, name: str, *, expected: str | None = None, force: bool = False, dry_run: bool = False
    ) -> MovedName:
        """Undo the latest move that is not undone yet."""
        with self._database.writing() as session:
            row = _name_row(session, name)
            check_expected(session, name, expected)
            moves = sa.select(MoveRow).where(MoveRow.name == name, UNDOABLE).order_by(MoveRow.serial.desc())
            if (last := session.scalar(moves.limit(1))) is None or last.previous_build_id is None:
                raise ConflictError(
                    f"The name {name} has no earlier build than {row.build_id} to go back to."
                )
            build = session.scalar(sa.select(BuildRow).filter_by(id=last.previous_build_id))
            if build is None or not build.engines:
                raise ConflictError(
                    f"The name {name} was at {last.previous_build_id} before, whose engine has been deleted. "
                    f"Choose another build from GET /v1/names/{name}, and PUT it there."
                )
            last.undone = not dry_run
            return _move(session, name, build, "rollback", force, dry_run)

    def get(self, name: str, cursor: int | None = None, limit: int = 50) -> NameHistory:
        with self._database.reading() as session:
            row, moves = _name_row(session, name), sa.select(MoveRow).filter_by(name=name)
            rows, following = newest_first(session, moves, MoveRow.serial, cursor, limit)
            history = [x.to(PastMove) for x in rows]
            return NameHistory(**dict(_name(name, row.build, row)), history=history, next=following)

    def page(self, cursor: str | None, limit: int) -> Page[Name]:
        query = sa.select(NameRow).where(NameRow.name > printable(cursor or "")).order_by(NameRow.name)
        query = query.limit(limit + 1).options(selectinload(NameRow.build).selectinload(BuildRow.engines))
        with self._database.reading() as session:
            items = [_name(row.name, row.build, row) for row in session.scalars(query)]
        return Page(items=items[:limit], next=items[limit - 1].name if len(items) > limit else None)

    def delete(self, name: str, *, expected: str | None = None, force: bool = False) -> None:
        with self._database.writing() as session:
            row = _name_row(session, name)
            check_expected(session, name, expected)
            if (row.protected or row.gate) and not force:
                guard = "is protected" if row.protected else "has a gate"
                raise ConflictError(f"The name {name} {guard}. To delete it, add ?force=true.")
            session.delete(row)
            revise(session)


def _move(
    session: Session,
    name: str,
    build: BuildRow,
    cause: Cause,
    force: bool,
    dry_run: bool,
    new_gate: Gate | None = None,
) -> MovedName:
    if not build.engines:
        reason = "its engine was deleted" if build.status == "succeeded" else f"its status is {build.status}"
        raise ConflictError(f"Build {build.id} has no engine: {reason}.")
    if lost := _lost_targets(build):
        raise ConflictError(
            f"Build {build.id} has no engine for {', '.join(lost)} any more. Submit it again."
        )
    move, row = plan_move(session, name, build, force, new_gate), session.get(NameRow, name)
    if not dry_run:
        if move.refused:
            raise ConflictError(refusal(name, build.id, move, cause == "rollback"))
        make_move(session, name, build, move, cause)
    return MovedName(**dict(_name(name, build, row)), **dict(move))


def _lost_targets(build: BuildRow) -> list[str]:
    """Those that the build named, and whose engines have been deleted."""
    named = [target for target in build.options.get("target", "auto").split(",") if target not in _LOCAL]
    left = [engine.manifest["targets"] for engine in build.engines]
    return [target for target in named if not any(serves(target, targets) for targets in left)]


def _name_row(session: Session, name: str) -> NameRow:
    if not is_well_formed(name) or (row := session.get(NameRow, name)) is None:
        raise NotFoundError(f"There is no name {name[:80]!r}. GET /v1/names lists them.")
    return row


def _name(name: str, build: BuildRow, row: NameRow | None) -> Name:
    guards: dict[str, Any] = {"protected": row.protected, "gate": row.gate} if row else {}
    return Name(name=name, build_id=build.id, engine_ids=[x.id for x in build.engines], **guards)
