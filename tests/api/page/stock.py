"""Puts engines into a running server's store, far more cheaply than builds would."""

import json
from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy.orm import Session

from trtbuild_api.service.ids import new_id
from trtbuild_api.service.store.tables import BuildRow, EngineRow, TagRow


class Stock:
    def __init__(self, server, bundle):
        self._server, self._files = server, bundle.files()
        self.manifest = json.loads(self._files["manifest.json"])
        self._database = sa.create_engine(f"sqlite:///{server.data_dir / 'trtbuild.db'}")

    def close(self):
        self._database.dispose()

    def engine(
        self,
        name=None,
        filename="best.pt",
        variants=({},),
        has_files=True,
        bundle=None,
        wanted=None,
        **changes,
    ):
        """A build of the bundle with `changes` to its manifest. Returns its first engine's id."""
        files = bundle.files() if bundle else self._files
        manifest = json.loads(files["manifest.json"]) | changes
        engines = [self._engine(manifest | variant, has_files and files) for variant in variants]
        engine_id = engines[0].id
        tags = [TagRow(tag=f"for={wanted}")] if wanted else []
        build_id = self.job(status="succeeded", filename=filename, engines=engines, tags=tags)
        if name:
            self._server.http.put(f"/v1/names/{name}", json={"build_id": build_id}).raise_for_status()
        return engine_id

    def build_of(self, ref):
        return self._server.http.get(f"/v1/engines/{ref}").json()["build_ids"][0]

    def score(self, engine_id, value):
        score = {
            "metric": "box.map50_95",
            "value": value,
            "metrics": {},
            "images": 3,
            "notes": [],
            "skipped": [],
        }
        score |= {"device": "cpu", "ran_on": "cpu"}
        self.job(
            status="succeeded",
            filename="val.zip",
            evaluated_id=engine_id,
            source_sha256="0" * 64,
            score=score,
        )

    def job(self, **fields):
        job_id, now = new_id("evl" if "evaluated_id" in fields else "bld"), datetime.now(UTC)
        with Session(self._database) as session, session.begin():
            session.add(BuildRow(id=job_id, options={}, created_at=now, finished_at=now, **fields))
        return job_id

    def _engine(self, manifest, files):
        engine_id = new_id("eng")
        if files:
            (folder := self._server.data_dir / "engines" / engine_id).mkdir(parents=True)
            for name, content in (files | {"manifest.json": json.dumps(manifest).encode()}).items():
                (folder / name).write_bytes(content)
        return EngineRow(id=engine_id, key=engine_id, manifest=manifest, created_at=datetime.now(UTC))
