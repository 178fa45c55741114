"""Connections to PostgreSQL, with a time limit on every wait."""

from typing import Any

import psycopg
import sqlalchemy as sa

from trtbuild import InputError

_TCP = {"connect_timeout": 3, "tcp_user_timeout": 5000, "keepalives_idle": 5, "keepalives_interval": 1}
_PING_SECONDS = 3.0
# For the transaction only, since a pooler hands the session on to others.
_LIMITS = sa.text(
    "SELECT set_config('statement_timeout', :statement, true), "
    "set_config('idle_in_transaction_session_timeout', :idle, true)"
)


class _Connection(psycopg.Connection[Any]):
    """A frozen server keeps its connections open and honours no limit, so the client needs its own."""

    seconds = _PING_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.seconds)
        except psycopg.OperationalError:
            if self.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self.close()  # its answer is still due
            raise


def limit(connection: sa.Connection, statement_seconds: float, idle_seconds: float) -> None:
    """Bound each statement of this transaction, and how long a frozen client can keep its locks."""
    milliseconds = {"statement": statement_seconds * 1000, "idle": idle_seconds * 1000}
    connection.execute(_LIMITS, {name: str(round(value)) for name, value in milliseconds.items()})
    driver: Any = connection.connection.driver_connection
    driver.seconds = statement_seconds + 1


def create_engine(url: str) -> sa.Engine:
    # The rest of such a password would be taken for the host: looked up, and shown in errors.
    if url.partition("://")[2].partition(":")[2].count("@") > 1:
        raise InputError("TRTBUILD_DATABASE_URL has more than one @. In a password, write it as %40.")
    try:
        parsed = sa.make_url(url).set(drivername="postgresql+psycopg")
    except (sa.exc.ArgumentError, ValueError):
        raise InputError("TRTBUILD_DATABASE_URL is not like postgresql://user:password@host/name.") from None
    settings: dict[str, Any] = {name: value for name, value in _TCP.items() if name not in parsed.query}
    settings["prepare_threshold"] = None  # prepared statements do not survive a transaction pooler
    engine = sa.create_engine(
        parsed, connect_args=settings, pool_size=2, max_overflow=8, pool_timeout=5, pool_pre_ping=True
    )

    @sa.event.listens_for(engine, "do_connect")
    def connect(_dialect: Any, _record: Any, arguments: Any, keywords: Any) -> _Connection:
        return _Connection.connect(*arguments, **keywords)

    @sa.event.listens_for(engine, "checkin")
    def forget_limit(connection: _Connection | None, _record: Any) -> None:
        if connection is not None:
            connection.seconds = _PING_SECONDS

    return engine
