"""SQLite or PostgreSQL behind the same sessions."""

import itertools
import shlex
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.orm import Session

from trtbuild import InputError
from trtbuild_api.service.problems import DamagedError, UnavailableError
from trtbuild_api.service.store.breaker import CircuitBreaker
from trtbuild_api.service.store.space import writing_to
from trtbuild_api.service.store.tables import Moment, StateRow

_WRITE_LOCK = sa.select(sa.func.pg_advisory_xact_lock(0x74727462))
_STATEMENT_SECONDS, _IDLE_SECONDS, _BULK_SECONDS, _MIGRATION_SECONDS = 5, 4, 60, 600
_UNREACHABLE = "The database cannot be reached."
_OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)


class Database:
    def __init__(self, location: Path | str, lease_seconds: float = 30) -> None:
        self._file = location if isinstance(location, Path) else None
        # A frozen holder of a lease must lose its locks well before the lease runs out.
        self._idle_seconds = min(_IDLE_SECONDS, lease_seconds / 2)
        self._breaker = CircuitBreaker(_UNREACHABLE, *_OUTAGES)
        self.fault: str | None = None
        """Why the SQLite file is not to be trusted. Nothing is read or written then."""
        try:
            self.engine = open_database(location)
        except DamagedError as error:
            self.engine, self.fault = _sqlite(Path(location)), str(error)
        self.revision = 0
        """Rises when a name or an engine has changed, so that readers know that what they remember is stale."""
        self._revisions = itertools.count(1)  # `+= 1` from several threads could bring back an old number
        self._shared_revision: int | None = None
        self._write_lock = threading.Lock()

    def close(self) -> None:
        self.engine.dispose()

    def distrust(self, reason: str) -> None:
        if self._file:
            self.fault = _fault(self._file, reason)

    def start_afresh(self) -> Path:
        """Put an empty SQLite file in this one's place. Returns where this one went."""
        assert self._file is not None
        self.close()
        kept = Path(f"{self._file}.{datetime.now(UTC):%Y%m%dT%H%M%S}")
        for suffix in ("-shm", "-wal", ""):
            with suppress(FileNotFoundError):
                Path(f"{self._file}{suffix}").rename(f"{kept}{suffix}")
        self.engine, self.fault = open_database(self._file), None
        return kept

    def reading(self, *, bulk: bool = False) -> AbstractContextManager[Session]:
        """`bulk` work, such as pruning, has longer time limits."""
        return self._on_file(self._file) if self._file else self._on_server(bulk)

    @contextmanager
    def writing(self, *, alone: bool = True, bulk: bool = False) -> Iterator[Session]:
        """One writer at a time, across all machines. A change that needs no earlier read need not be `alone`."""
        with self._write_lock if self._file else nullcontext(), self.reading(bulk=bulk) as session:
            if alone and not self._file:
                session.execute(_WRITE_LOCK)
            yield session
            session.commit()
            if session.info.get("revised"):
                self.revision = next(self._revisions)

    @contextmanager
    def _on_file(self, file: Path) -> Iterator[Session]:
        if self.fault:
            raise DamagedError(self.fault)
        try:
            with _using(file), Session(self.engine) as session:
                yield session
        except DamagedError as error:
            self.fault = str(error)
            raise

    @contextmanager
    def _on_server(self, bulk: bool) -> Iterator[Session]:
        from trtbuild_api.service.store.postgres import limit

        seconds = (_BULK_SECONDS, _BULK_SECONDS) if bulk else (_STATEMENT_SECONDS, self._idle_seconds)
        try:
            with Session(self.engine) as session:
                with self._breaker.guard():
                    limit(session.connection(), *seconds)
                yield session
        except (*_OUTAGES, UnavailableError) as error:
            # Answers from memory may stand in now, and must not outlast the fault.
            self._shared_revision = None
            raise UnavailableError(_UNREACHABLE) from error

    def poll(self, sweep_seconds: float, grace_seconds: float) -> bool:
        """Learn of other machines' changes. True for about one caller in each `sweep_seconds`, who should sweep."""
        with self.reading() as session:
            state, moment = session.get_one(StateRow, 1), now(session)
        if state.revision != self._shared_revision:
            self._shared_revision, self.revision = state.revision, next(self._revisions)
        waited = (moment - state.swept_at).total_seconds()
        if waited < sweep_seconds:
            return False
        # After an outage everyone looks dead. Give them time to speak before anything expires.
        was_down = waited > sweep_seconds + max(grace_seconds, 5)
        turn = sa.update(StateRow).where(StateRow.swept_at == state.swept_at).returning(StateRow.id)
        with self.writing(alone=False) as session:
            won = session.scalar(turn.values(swept_at=moment + timedelta(seconds=grace_seconds * was_down)))
        return bool(won) and not was_down


def revise(session: Session) -> None:
    """Tell every replica that a name or an engine has changed."""
    session.execute(sa.update(StateRow).values(revision=StateRow.revision + 1))
    session.info["revised"] = True


def now(session: Session) -> datetime:
    """By the database's clock: machines' own clocks disagree."""
    if session.get_bind().dialect.name == "sqlite":
        return datetime.now(UTC)
    return session.execute(sa.select(sa.func.clock_timestamp(type_=Moment()))).scalar_one()


def batches(ids: Sequence[str], size: int = 500) -> Iterator[Sequence[str]]:
    """A statement takes only so many parameters."""
    return (ids[start : start + size] for start in range(0, len(ids), size))


def newest_first(
    session: Session, query: Any, serial: Any, cursor: int | None, limit: int
) -> tuple[Sequence[Any], str | None]:
    """A page of rows, and the next page's cursor."""
    if cursor is not None:
        query = query.where(serial < cursor)
    rows = session.scalars(query.order_by(serial.desc()).limit(limit + 1)).all()
    return rows[:limit], str(rows[limit - 1].serial) if len(rows) > limit else None


def open_database(location: Path | str) -> sa.Engine:
    """Open an SQLite file or a PostgreSQL URL, and bring its schema up to date."""
    if isinstance(location, Path):
        engine = _sqlite(location)
        with _opening(str(location)), _using(location), engine.begin() as connection:
            if connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() != "ok":
                raise DamagedError(_fault(location, "is damaged"))
            _migrate(connection)
        return engine
    from trtbuild_api.service.store.postgres import create_engine, limit

    engine = create_engine(location)
    with _opening(f"{engine.url.database} at {engine.url.host}"), engine.begin() as connection:
        limit(connection, _MIGRATION_SECONDS, _BULK_SECONDS)
        connection.execute(_WRITE_LOCK)  # replicas start together
        _migrate(connection)
    return engine


def _migrate(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")


@contextmanager
def _opening(shown: str) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        raise InputError(f"{shown} was written by a newer trtbuild ({error}). Upgrade this one.") from error
    except sa.exc.DBAPIError as error:
        reason = str(error.orig).strip().splitlines()[0]
        raise InputError(f"Cannot open the database {shown}: {reason}.") from error


def _fault(file: Path, reason: str) -> str:
    return (
        f"The database {file} {reason}. Stop the server. Then restore the file from a backup, or run "
        f"`trtbuild recover --data-dir {shlex.quote(str(file.parent))}` to list the stored engines again."
    )


@contextmanager
def _using(file: Path) -> Iterator[None]:
    try:
        with writing_to(file.parent):
            yield
    except sa.exc.DBAPIError as error:
        if getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            raise DamagedError(_fault(file, "is damaged")) from error
        raise


def _sqlite(path: Path) -> sa.Engine:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # sqlite3's own BEGIN would leave schema changes outside the transaction.
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA foreign_keys=ON")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine
