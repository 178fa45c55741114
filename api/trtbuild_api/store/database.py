"""SQLite or PostgreSQL behind the same sessions."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.orm import Session

from trtbuild import InputError
from trtbuild_api.problems import UnavailableError
from trtbuild_api.store.tables import StateRow

_WRITE_LOCK = sa.select(sa.func.pg_advisory_xact_lock(0x74727462))
# A server that is gone, not only one that refuses, must become a 503 within seconds. A process that is frozen
# must not keep the lock that all writers share.
_TIMEOUTS = {"connect_timeout": 3, "tcp_user_timeout": 5000, "keepalives_idle": 5, "keepalives_interval": 1}
_IDLE_TRANSACTION = sa.text("SET LOCAL idle_in_transaction_session_timeout = '20s'")


class Database:
    def __init__(self, location: Path | str) -> None:
        self._is_server = isinstance(location, str)
        self.engine = open_database(location)
        self.revision = 0
        """Rises when a name or an engine has changed, so that readers know that what they remember is stale."""
        self._revisions = itertools.count(1)  # `+= 1` from several threads could bring back an old number
        self._shared_revision: int | None = None
        self._write_lock = threading.Lock()

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        try:
            with Session(self.engine) as session:
                yield session
        except (
            sa.exc.OperationalError,
            sa.exc.InterfaceError,
            sa.exc.InternalError,
            sa.exc.TimeoutError,
        ) as error:
            if not self._is_server:
                raise
            # Answers from memory may stand in now, and must not outlast the fault.
            self._shared_revision = None
            raise UnavailableError("The database cannot be reached.") from error

    @contextmanager
    def writing(self, *, alone: bool = True) -> Iterator[Session]:
        """One writer at a time, across all machines. A change that needs no earlier read need not be `alone`."""
        with nullcontext() if self._is_server else self._write_lock, self.reading() as session:
            with session.begin():
                if alone and self._is_server:
                    session.execute(_IDLE_TRANSACTION)
                    session.execute(_WRITE_LOCK)
                yield session
            if session.info.get("revised"):
                self.revision = next(self._revisions)

    def poll(self, sweep_seconds: float, grace_seconds: float) -> bool:
        """Learn of other machines' changes. True for about one caller in each `sweep_seconds`, who should sweep."""
        with self.reading() as session:
            state, moment = session.get_one(StateRow, 1), now(session)
        if state.revision != self._shared_revision:
            self._shared_revision, self.revision = state.revision, next(self._revisions)
        waited = (moment - utc(state.swept_at)).total_seconds()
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
    return utc(session.execute(sa.select(sa.func.clock_timestamp())).scalar_one())


def utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)  # SQLite drops the zone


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
    engine = _sqlite(location) if isinstance(location, Path) else _postgresql(location)
    shown = location if isinstance(location, Path) else f"{engine.url.database} at {engine.url.host}"
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        with engine.begin() as config.attributes["connection"]:
            if not isinstance(location, Path):  # replicas start together
                config.attributes["connection"].execute(_WRITE_LOCK)
            command.upgrade(config, "head")
    except CommandError as error:
        raise InputError(f"{shown} was written by a newer trtbuild ({error}). Upgrade this one.") from error
    except sa.exc.DBAPIError as error:
        reason = str(error.orig).strip().splitlines()[0]
        raise InputError(f"Cannot open the database {shown}: {reason}.") from error
    return engine


def _postgresql(url: str) -> sa.Engine:
    # The rest of such a password would be taken for the host: looked up, and shown in errors.
    if url.partition("://")[2].partition(":")[2].count("@") > 1:
        raise InputError("TRTBUILD_DATABASE_URL has more than one @. In a password, write it as %40.")
    try:
        parsed = sa.make_url(url).set(drivername="postgresql+psycopg")
    except (sa.exc.ArgumentError, ValueError):
        raise InputError("TRTBUILD_DATABASE_URL is not like postgresql://user:password@host/name.") from None
    settings: dict[str, Any] = {name: value for name, value in _TIMEOUTS.items() if name not in parsed.query}
    settings["prepare_threshold"] = None  # prepared statements do not survive a transaction pooler
    return sa.create_engine(
        parsed, connect_args=settings, pool_size=2, max_overflow=8, pool_timeout=10, pool_pre_ping=True
    )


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
