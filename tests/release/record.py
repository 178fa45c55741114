"""Pin a release. In a checkout of it, on a machine with no GPU:

    PYTHONPATH=$PWD:$PWD/api:$PWD/plugins:$PWD/client python -m tests.release.record [BUNDLE...]

That writes `tests/release/VERSION/`, which the tests here then hold every later commit to. Never record a
version again: a test that fails against it shows a broken promise.

The bundles `detector` and `pose` are always recorded. Name the others in `models.py` that this release stores in a
new way. Each one adds to the repository, and to every run of the tests.
"""

import json
import lzma
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import trtbuild
from tests.release import interface
from tests.release.answers import ARCHIVE, answer, ask
from tests.release.models import write_models, write_overflow
from tests.support import shapes
from tests.support.server import Server
from trtbuild_api.service.store.bundles import zipped

CHECKOUT = Path(__file__).parents[2]


def record_bundles(models, stored):
    (inputs := stored / "inputs").mkdir(parents=True)
    (inputs / "scene.png").write_bytes(shapes.encode(shapes.scene(1, 120, 150)[0]))
    answers = {}
    for name, (model, options, tensors) in models.items():
        if tensors:
            np.savez(inputs / f"{name}.npz", **tensors)
        folder = trtbuild.build(model, **options).save(stored / "bundles" / name)
        answers[name] = answer(folder, inputs, name)
    return answers


def fill_store(server, models, overflow):
    """Every way for a build to end, a name that has moved, and one that is protected."""

    def submit(model, weights=None, **fields):
        files = [("weights", (weights.name, weights.read_bytes()))] if weights else []
        return server.submit(model, files=files, **fields).raise_for_status().json()

    def build(kind, **fields):
        return submit(models[kind][0], **models[kind][1] | fields)

    builds = [
        build("onnx", name="net", verify=False),
        build("pose", name="live", verify=False),
        build("onnx-detector", name="live", target="sm86,sm89"),
        build("onnx", name="net-again", verify=False),
        submit(*overflow, name="never"),
        server.http.delete(f"/v1/builds/{build('tensorflow', wait=False)['id']}").json(),
    ]
    assert [build["status"] for build in builds] == [*["succeeded"] * 4, "failed", "cancelled"], builds
    server.http.put("/v1/names/net", json={"protected": True}).raise_for_status()
    return builds


def evaluate(server, image):
    files = {
        "data.yaml": b"{val: images, names: [a, b, c]}",
        "images/0.png": image,
        "labels/0.txt": b"0 0.5 0.5 0.2 0.2",
    }
    done = server.http.post("/v1/engines/live/evaluations?wait=true", files={"dataset": zipped(files)}).json()
    assert done["status"] == "succeeded", done
    return f"/v1/evaluations/{done['id']}"


def record_store(models, overflow, stored):
    inputs = stored / "inputs"
    x = models["onnx"][2]["x"]
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    (inputs / "infer.json").write_text(json.dumps({"inputs": [tensor]}))
    with Server(stored, device="cpu", drain_seconds=1) as server:
        builds = fill_store(server, models, overflow)
        jobs = [f"/v1/builds/{build['id']}" for build in builds]
        jobs.append(evaluate(server, (inputs / "scene.png").read_bytes()))
        engines = sorted({engine for build in builds for engine in build["engine_ids"]})
        requests = [
            *(f"GET {job}{part}" for job in jobs for part in ("", "/log", "/events")),
            *(f"GET /v1/engines/{ref}" for ref in (*engines, "net", "live?target=sm86", "live?target=sm89")),
            *(f"GET /v1/names/{name}" for name in ("live", "net")),
            "GET /v2/models/net",
            "POST /v2/models/net/infer infer.json",
            "POST /v1/engines/live/predict scene.png",
            f"POST /v1/engines/{builds[1]['engine_ids'][0]}/predict?size=96&classes=a,b,c&conf=0.3 scene.png",
        ]
        responses = {request: ask(server.http, request, inputs) for request in requests}
        assert {response["status"] for response in responses.values()} == {200}, responses
        kinds = ("builds", "engines", "evaluations", "names")
        lists = {kind: server.http.get(f"/v1/{kind}").json()["items"] for kind in kinds}
        facts = interface.describe(server.http.get("/openapi.json").json())
        late = server.submit(
            models["tensorflow"][0], wait=False, name="late", verify=False, max_batch=2
        ).json()
    server.log.unlink()
    (server.data_dir / "reserve").unlink()  # 4 MiB that do not compress, and that a server makes again
    with closing(sqlite3.connect(server.data_dir / "trtbuild.db", isolation_level=None)) as database:
        assert database.execute("SELECT build_id FROM parts").fetchall() == [(late["id"],)]
        database.execute("UPDATE workers SET host = 'recorder'")
        database.execute("VACUUM")
    return {"responses": responses, "lists": lists, "unfinished": late}, facts


def pack(stored, archive):
    private = [str(CHECKOUT), str(stored.parent), sys.prefix]
    # A dictionary that spans the archive stores what is repeated only once.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 32 << 20}]
    with lzma.open(archive, "wb", filters=filters) as file, tarfile.open(fileobj=file, mode="w") as tar:
        for path in sorted(stored.rglob("*")):
            content = path.read_bytes() if path.is_file() else b""
            assert not [text for text in private if text.encode() in content], f"{path} names this machine"
            entry = tar.gettarinfo(path, str(path.relative_to(stored)))
            entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", 0
            if path.is_file():
                with path.open("rb") as source:
                    tar.addfile(entry, source)
            else:
                tar.addfile(entry)


def main():
    assert Path(trtbuild.__file__).is_relative_to(CHECKOUT), "set PYTHONPATH to this checkout"
    if (destination := Path(__file__).parent / trtbuild.__version__).exists():
        sys.exit(f"{trtbuild.__version__} is already recorded.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        stored, recording, models = folder / "stored", folder / "recording", write_models(folder)
        chosen = {name: models[name] for name in ("detector", "pose", *sys.argv[1:])}
        answers = record_bundles(chosen, stored)
        store, facts = record_store(models, write_overflow(folder), stored)
        (stored / "store.json").write_text(json.dumps(store))
        (stored / "answers.json").write_text(json.dumps(answers))
        recording.mkdir()
        pack(stored, recording / ARCHIVE)
        (recording / "interface.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))
        (recording / "bundles.txt").write_text("".join(f"{name}\n" for name in chosen))
        shutil.copytree(recording, destination)


if __name__ == "__main__":
    main()
