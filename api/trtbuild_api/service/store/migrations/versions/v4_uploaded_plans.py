"""An engine records whether its plan was uploaded, and a name can have a gate."""

import sqlalchemy as sa
from alembic import op

from trtbuild_api.service.store.migrations.versions.v3_history_and_evaluations import RECORD_OTHER_MOVES

revision = "4"
down_revision = "3"


def upgrade() -> None:
    for table, column in (("engines", "as_uploaded"), ("moves", "forced")):
        op.add_column(table, sa.Column(column, sa.Boolean, nullable=False, server_default=sa.false()))
    for column in ("failures", "evaluation_ids"):
        op.add_column("moves", sa.Column(column, sa.JSON, nullable=False, server_default="[]"))
    op.add_column("names", sa.Column("gate", sa.JSON))
    op.add_column("builds", sa.Column("against_id", sa.String))
    op.execute(RECORD_OTHER_MOVES)  # processes of schema 2 could go on running on schema 3
