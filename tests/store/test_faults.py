"""Frozen holders of locks, what crashes leave, and a database that has lost its records."""

import json
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from tests.store.test_store import LONG_AGO, add, age, built, bundles, put, settings, store, stored  # noqa: F401
from tests.support.server import wait_for
from tests.support.services import AWS_SETTINGS
from trtbuild_api.cli import app
from trtbuild_api.service.problems import DamagedError, UnavailableError
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.bundles import open_bundle
from trtbuild_api.service.store.files import engine_key, uploads_key
from trtbuild_api.service.store.recovery import recover_engines
from trtbuild_api.service.store.tables import LeftoverRow, PartRow

# ruff: noqa: F811


@pytest.mark.cluster
@pytest.mark.parametrize("alone", [False, True])
def test_a_process_that_stops_before_its_commit_loses_its_locks(alone, tmp_path, postgres, s3):
    urls = {"database_url": postgres.fresh_url(), "storage_url": s3.fresh_url()}
    with closing(Store(Settings(data_dir=tmp_path, lease_seconds=3, **urls))) as store:
        build, first = add(store), store.parts.claim("wrk_a")
        with pytest.raises(UnavailableError), store.database.writing(alone=alone) as session:
            session.execute(sa.update(PartRow).values(leased_until=LONG_AGO.replace(year=2999)))
            second = wait_for(lambda: store.parts.expire() or store.parts.claim("wrk_b"), every=0.2)
        assert (second.build_id, store.parts.renew(first)) == (build.id, False)


def test_only_what_a_crash_left_is_cleared(store, bundles, monkeypatch):
    kept, deleted = (built(store, bundles, key).engine_ids[0] for key in "ab")
    with monkeypatch.context() as crash:
        crash.setattr(store.files, "delete", lambda _: False)
        store.engines.delete(deleted)
    running, claim = add(store, "c"), store.parts.claim("w")
    abandoned, arriving, unknown = uploads_key("bld_1"), uploads_key("bld_2"), engine_key("eng_1")
    for key in (abandoned, arriving, unknown, engine_key(claim.engine_id)):
        put(store, key, a=b"a")
    listed = [engine_key(kept), engine_key(claim.engine_id), uploads_key(running.id)]
    for key in (abandoned, *listed):
        store.leftovers.expect(key)
    age(store, LeftoverRow, noted_at=LONG_AGO)
    store.leftovers.expect(arriving)
    assert stored(store, engine_key(deleted))
    store.leftovers.clear()
    assert not stored(store, engine_key(deleted)) and not stored(store, abandoned)
    assert all(stored(store, key) for key in (arriving, unknown, *listed))
    store.leftovers.discard(uploads_key(running.id))
    assert stored(store, uploads_key(running.id))


def test_a_deleted_bundle_that_is_copied_back_is_kept_and_recovered(store, bundles):
    (engine_id,) = built(store, bundles, "a").engine_ids
    store.engines.delete(engine_id)
    put(store, engine_key(engine_id), **bundles["sm89"].files())
    store.leftovers.clear(timedelta(0))
    assert recover_engines(store, print) == 1


def test_a_backup_from_during_a_build_costs_no_bundle(store, bundles):
    build, claim = add(store, "a"), store.parts.claim("w")
    put(store, engine_key(claim.engine_id), **bundles["sm89"].files())
    store.files.delete(uploads_key(build.id))  # as when the build ended, which this database never saw
    store.parts.expire(everything=True)
    store.parts.fail(store.parts.claim("w"), "The uploads are gone.")
    store.leftovers.clear(timedelta(0))
    assert recover_engines(store, print) == 1


def test_a_bundle_that_the_database_never_knew_is_kept_and_recovered(store, bundles):
    put(store, engine_key("eng_lost"), **bundles["sm89"].files())
    put(store, engine_key("eng_part"), **{"model.engine": b"half"})
    store.leftovers.clear(timedelta(0))
    said = []
    assert [recover_engines(store, said.append) for _ in range(2)] == [1, 0]
    assert "eng_part is left" in said[-1]
    (build,) = store.builds.page(None, 9, tags=["recovered"]).items
    assert store.names.point("live", build.id).engine_ids == ["eng_lost"]


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda _: b"", "is empty"),
        (lambda whole: b"x" * len(whole), "is damaged"),
        (lambda whole: whole[: len(whole) // 2], "is damaged"),
        (lambda whole: whole[:8192] + b"x" * 40960 + whole[49152:], "is damaged"),
    ],
)
def test_a_lost_database_says_so_until_it_is_recovered(tmp_path, bundles, damage, phrase):
    settings, file = Settings(data_dir=tmp_path), tmp_path / "trtbuild.db"
    with closing(Store(settings)) as store:
        (engine_id,) = built(store, bundles).engine_ids
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        with (
            closing(Store(settings)) as store,
            pytest.raises(DamagedError, match=f"{phrase}.*trtbuild recover"),
        ):
            store.builds.count_queued()
    done = CliRunner().invoke(app, ["recover", "--data-dir", str(tmp_path)], catch_exceptions=False)
    assert done.stdout.startswith("Recovered 1 engine") and list(tmp_path.glob("trtbuild.db.2*"))
    with closing(Store(settings)) as store:
        assert open_bundle(store, store.engines.get(engine_id).id).plan == bundles["sm89"].plan


@pytest.mark.cluster
def test_keys_that_are_limited_to_the_prefix(tmp_path, s3, monkeypatch):
    import boto3
    from botocore.exceptions import ClientError

    from trtbuild_api.service.cluster.s3 import S3Files

    boto3.client("s3", endpoint_url=s3.endpoint).create_bucket(Bucket="limited")
    rules = [
        {
            "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"],
            "Resource": ["arn:aws:s3:::limited/ours/*"],
        },
        {
            "Action": ["s3:ListBucket"],
            "Resource": ["arn:aws:s3:::limited"],
            "Condition": {"StringLike": {"s3:prefix": ["ours/*"]}},
        },
    ]
    policy = json.dumps(
        {"Version": "2012-10-17", "Statement": [{"Effect": "Allow"} | rule for rule in rules]}
    )
    tokens = boto3.client("sts", AWS_SETTINGS["AWS_DEFAULT_REGION"], endpoint_url=s3.endpoint)
    keys = tokens.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="test", Policy=policy)
    for variable in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{variable}", keys["Credentials"][variable.title().replace("_", "")])
    with pytest.raises(ClientError, match="403"):
        boto3.Session().client("s3", endpoint_url=s3.endpoint).head_bucket(Bucket="limited")
    with closing(S3Files(tmp_path, f"s3://limited/ours?endpoint={s3.endpoint}", 1)) as files:
        ((folder := files.scratch()) / "a").write_bytes(b"a")
        files.put("engines/eng_1", folder)
        assert (files.cached("engines/eng_1") / "a").read_bytes() == b"a"
        assert files.delete("engines/eng_1") and files.ids("engines/") == []
