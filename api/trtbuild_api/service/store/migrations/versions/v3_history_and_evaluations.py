"""Names have a history, builds have hashes and tags, and an evaluation is a job among the builds."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"
# One more move for each name that is not where its history ends.
RECORD_OTHER_MOVES = (
    "INSERT INTO moves (name, build_id, previous_build_id, filename, cause, changes, undone, moved_at) "
    "SELECT names.name, builds.id, moves.build_id, builds.filename, 'unrecorded', '[]', false, "
    "CURRENT_TIMESTAMP FROM names JOIN builds ON builds.id = names.build_id LEFT JOIN moves "
    "ON moves.serial = (SELECT MAX(serial) FROM moves AS own WHERE own.name = names.name) "
    "WHERE moves.build_id IS NULL OR moves.build_id != names.build_id"
)


def upgrade() -> None:
    for text in ("source_sha256", "weights_sha256", "rebuilt_from", "replaces", "evaluated_id"):
        op.add_column("builds", sa.Column(text, sa.String))
    op.create_index("ix_builds_evaluated_id", "builds", ["evaluated_id"])
    for table, column in (("builds", "move"), ("builds", "score"), ("workers", "evaluates")):
        op.add_column(table, sa.Column(column, sa.JSON))
    for table, column in (("builds", "force"), ("names", "protected")):
        op.add_column(table, sa.Column(column, sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_table(
        "leftovers",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("key", sa.String, nullable=False, index=True),
        sa.Column("noted_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "tags",
        sa.Column("build_id", sa.String, sa.ForeignKey("builds.id"), primary_key=True),
        sa.Column("tag", sa.String, primary_key=True, index=True),
    )
    op.create_table(
        "moves",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column(
            "name", sa.String, sa.ForeignKey("names.name", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("build_id", sa.String, nullable=False),
        sa.Column("previous_build_id", sa.String),
        sa.Column("filename", sa.String, nullable=False),
        sa.Column("source_sha256", sa.String),
        sa.Column("cause", sa.String, nullable=False),
        sa.Column("changes", sa.JSON, nullable=False),
        sa.Column("undone", sa.Boolean, nullable=False),
        sa.Column("moved_at", sa.DateTime(timezone=True), nullable=False),
    )
    # Each build that succeeded under a name moved it. Moves by PUT left no trace.
    op.execute(
        "INSERT INTO moves (name, build_id, previous_build_id, filename, cause, changes, undone, moved_at) "
        "SELECT name, id, LAG(id) OVER (PARTITION BY name ORDER BY finished_at, serial), filename, "
        "'build', '[]', false, COALESCE(finished_at, created_at) FROM builds "
        "WHERE status = 'succeeded' AND name IN (SELECT name FROM names) ORDER BY finished_at, serial"
    )
    op.execute(RECORD_OTHER_MOVES)
