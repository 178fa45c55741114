"""The exports over HTTP."""

import io
import json
import zipfile

import pytest

from tests.exports import support
from tests.support import shapes
from tests.support.server import Server, assert_problem


def test_an_export_is_built_once_by_a_job_and_then_downloaded(simulated, tmp_path):
    simulated.change(tensorrt=True)
    with Server(tmp_path) as server:
        http, path = server.http, "/v1/engines/yard/exports/deepstream"
        named = server.build(name="yard", flavor="tensorrt", nms="kernel")
        assert_problem(http.get("/v1/engines/yard/exports/triton"), 422, "ultralytics")
        assert_problem(http.get("/v1/engines/gate/exports/deepstream"), 404)

        assert_problem(http.get(path), 409, f"POST /v1/engines/{named['engine_ids'][0]}/exports/deepstream")
        first, second = (http.post(path, params={"wait": True}).json() for _ in range(2))
        assert (first["status"], first["cached"], first["tags"]) == (
            "succeeded",
            False,
            ["export-deepstream"],
        )
        assert (second["cached"], second["engine_ids"]) == (True, first["engine_ids"])
        assert "Verifying the plan for DeepStream" in http.get(f"/v1/builds/{first['id']}/log").text
        assert http.get("/v1/engines/yard").json()["id"] == named["engine_ids"][0] == first["rebuilt_from"]
        assert_problem(http.get("/v1/engines/yard/exports/ultralytics"), 409)
        download = http.get(path)

        http.delete(f"/v1/engines/{first['engine_ids'][0]}").raise_for_status()
        assert_problem(http.get(path), 409)

    assert download.headers["content-disposition"] == 'attachment; filename="yard-deepstream.zip"'
    assert "its GPU must be sm89" in json.loads(download.headers["trtbuild-notes"])[0]
    zipfile.ZipFile(io.BytesIO(download.content)).extractall(folder := tmp_path / "out")
    config, (frame, truth) = support.nvinfer_config(folder), shapes.scene(0, 200, 200)[:2]
    outputs = support.nvinfer_outputs(folder, [support.nvinfer_input(config, frame)[0]])
    assert len(support.parsed_rows(config, outputs)) == len(truth) > 0
    assert support.nvinfer_labels(folder) == list(shapes.NAMES)


def test_an_rtx_engine_is_exported_after_the_advised_rebuild(simulated, tmp_path, full):
    if not full:
        pytest.skip("only with --full")
    simulated.change(tensorrt=True)
    with Server(tmp_path) as server:
        http, path = server.http, "/v1/engines/yard/exports/ultralytics"
        (rtx,) = server.build(name="yard", flavor="rtx", nms="kernel")["engine_ids"]
        for method in ("GET", "POST"):
            advice = f"POST /v1/engines/{rtx}/rebuild", "flavor=tensorrt"
            assert_problem(http.request(method, path), 422, *advice)
        fields = {"flavor": "tensorrt", "verify": False, "name": "yard"}
        http.post(f"/v1/engines/{rtx}/rebuild?wait=true", data=fields).raise_for_status()
        http.post(path, params={"wait": True}).raise_for_status()
        engine = http.get(path)
    assert engine.headers["content-disposition"] == 'attachment; filename="yard.engine"'
    assert support.stated_in(engine.content)["task"] == "detect"
