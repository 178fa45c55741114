"""An engine records whether its plan was uploaded."""

import sqlalchemy as sa
from alembic import op

from trtbuild_api.service.store.migrations.versions.v3_history_and_evaluations import RECORD_OTHER_MOVES

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("engines", sa.Column("as_uploaded", sa.Boolean, nullable=False, server_default=sa.false()))
    op.execute(RECORD_OTHER_MOVES)  # processes of schema 2 could go on running on schema 3
