"""A build has a part for each target, and its log is in the database. Workers announce themselves."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    moment = sa.DateTime(timezone=True)
    op.create_table(
        "parts",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("build_id", sa.String, sa.ForeignKey("builds.id"), nullable=False, index=True),
        sa.Column("key", sa.String, nullable=False, index=True),
        sa.Column("queue", sa.String, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("status", sa.String, nullable=False, index=True),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("engine_id", sa.String),
        sa.Column("worker_id", sa.String),
        sa.Column("leased_until", moment),
        sa.Column("sent_at", moment),
    )
    op.execute(
        "INSERT INTO parts (build_id, key, queue, options, status, attempts) "
        "SELECT id, key, 'any', '{}', 'queued', attempts FROM builds "
        "WHERE status IN ('queued', 'running') ORDER BY serial"
    )
    op.execute("UPDATE builds SET status = 'queued' WHERE status = 'running'")
    op.drop_column("builds", "key")
    op.drop_column("builds", "attempts")
    op.create_table(
        "journal",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("build_id", sa.String, sa.ForeignKey("builds.id"), nullable=False, index=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("text", sa.String, nullable=False),
    )
    op.create_table(
        "workers",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("host", sa.String, nullable=False),
        sa.Column("offers", sa.JSON, nullable=False),
        sa.Column("slots", sa.Integer, nullable=False),
        sa.Column("has_left", sa.Boolean, nullable=False),
        sa.Column("seen_at", moment, nullable=False),
    )
    state = op.create_table(
        "state",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("swept_at", moment, nullable=False),
    )
    op.bulk_insert(state, [{"id": 1, "revision": 0, "swept_at": datetime.now(UTC)}])
