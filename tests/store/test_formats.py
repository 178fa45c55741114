"""A store of an earlier format opens whole."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import trtbuild
from tests.support import shapes
from tests.support.server import Server
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store

ARCHIVE = Path(__file__).parents[1] / "api/store-format-1.tar.xz"


def test_format_1_keeps_its_unfinished_builds(tmp_path):
    shutil.unpack_archive(ARCHIVE, data := tmp_path / "data", filter="data")
    (upload := data / "builds/bld_old/work/model/00000").mkdir(parents=True)
    shutil.copy(shapes.WEIGHTS, upload)
    with closing(sqlite3.connect(data / "trtbuild.db")) as database, database:
        database.execute(
            "INSERT INTO builds (id, key, status, name, filename, options, cached, attempts, created_at) VALUES "
            "('bld_old', 'k', 'running', 'late', 'a', '{\"size\": 64, \"verify\": false}', 0, 1, '2026-01-01 00:00:00')"
        )
    with Server(tmp_path) as server:
        assert server.ended("bld_old")["engine_ids"] == [server.http.get("/v1/engines/late").json()["id"]]


@pytest.mark.parametrize(
    "url",
    [{"database_url": "postgresql://127.0.0.1:1/x"}, {"storage_url": "s3://x?endpoint=http://127.0.0.1:1"}],
)
def test_half_a_move_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.setattr("trtbuild_api.service.store.store.require_extra", lambda *_: None)
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    with pytest.raises(trtbuild.InputError, match="trtbuild migrate"):
        Store(Settings(data_dir=tmp_path, **url))
