"""What the database does before, or without, any server."""

from contextlib import closing

import pytest

from trtbuild import InputError
from trtbuild_api.service.store.database import Database, open_database, revise


@pytest.mark.parametrize("password", ["top@secret", "top@127.0.0.1:1/secret", "top@127.0.0.1:1/?secret"])
def test_no_part_of_a_password_is_taken_for_the_host_or_shown(password):
    with pytest.raises(InputError, match="%40") as refusal:
        open_database(f"postgresql://user:{password}@127.0.0.1:1/name")
    assert "secret" not in str(refusal.value)


def test_a_revision_is_never_used_twice(tmp_path):
    with closing(Database(tmp_path / "db")) as database:
        seen = []
        for _ in range(2):
            database.revision = 0  # as a slower thread's write might leave it
            with database.writing() as session:
                revise(session)
            seen.append(database.revision)
    assert 0 < seen[0] < seen[1]
