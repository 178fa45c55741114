import io
import zipfile

import numpy as np
import onnx
import pytest

import trtbuild
from tests.frontends.onnx.models import CNN, draw, model
from tests.support.server import Server, assert_problem, cli


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("onnx"), max_tensor_mb=1, max_graph_nodes=10) as running:
        yield running


def upload(made):
    return "net.onnx", made.SerializeToString()


def test_build_infer_download_and_rebuild(server, tmp_path):
    (engine,) = server.build(upload(model(CNN)), size=8, max_batch=2, verify=False)["engine_ids"]
    x = draw(2, 3, 8, 8)
    request = {"inputs": [{"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.tolist()}]}
    answer = server.http.post(f"/v2/models/{engine}/infer", json=request).json()
    assert answer["parameters"]["device"] == "cpu"

    content = server.http.get(f"/v1/engines/{engine}/bundle").content
    assert any(name.endswith("model.onnx") for name in zipfile.ZipFile(io.BytesIO(content)).namelist())
    (tmp_path / "bundle.zip").write_bytes(content)
    with trtbuild.load(tmp_path / "bundle.zip", "cpu") as loaded:
        expected = loaded.infer({"x": x})
    for y in answer["outputs"]:
        np.testing.assert_allclose(np.reshape(y["data"], y["shape"]), expected[y["name"]], atol=1e-6)

    (rebuilt,) = server.build(("bundle.zip", content), size=12, verify=False)["engine_ids"]
    assert server.http.get(f"/v2/models/{rebuilt}").json()["outputs"][0]["shape"] == [-1, 4, 6, 6]


def test_calibration_tensors_are_uploaded_and_the_self_check_is_downloaded(server):
    np.save(content := io.BytesIO(), draw(3, 3, 8, 8))
    files = [("calibration", ("x.npy", content.getvalue()))]
    assert_problem(
        server.submit(upload(model(CNN)), size=12, files=files), 422, "calibration: ", "[1, 3, 8, 8]"
    )
    (engine,) = server.build(upload(model(CNN)), size=8, files=files)["engine_ids"]
    report = server.http.get(f"/v1/engines/{engine}").json()["manifest"]["verification"]
    assert (report["status"], report["engine_run"]) == ("passed", False)
    assert report["samples"] == "3 set(s) of calibration tensors"
    content = server.http.get(f"/v1/engines/{engine}/bundle").content
    assert "selfcheck.safetensors" in zipfile.ZipFile(io.BytesIO(content)).namelist()


def test_external_data_and_the_limits_refuse_an_upload(server):
    made = model(CNN)
    # The upload itself is in its own folder, where a local build would read it.
    onnx.external_data_helper.set_external_data(made.graph.initializer[0], "net.onnx", 0, 432)
    made.graph.initializer[0].ClearField("raw_data")
    assert_problem(server.submit(upload(made), size=8), 422, "external file")
    text = "(float[1] x) => (float[1] y) { e = Expand(x, s)  y = ReduceSum(e) }"
    assert_problem(server.submit(upload(model(text, s=np.int64([1 << 20])))), 413, "MAX_TENSOR_MB")
    chain = " ".join(f"x{n + 1} = Relu(x{n})" for n in range(11))
    long = model(f"(float[1] x0) => (float[1] x11) {{ {chain} }}")
    assert_problem(server.submit(upload(long)), 413, "MAX_GRAPH_NODES")


def test_the_command_line_says_what_ran(tmp_path):
    onnx.save(model(CNN), tmp_path / "net.onnx")
    built = cli("build", "net.onnx", "--shapes", "x:1..2x3x8x8", "--no-verify", cwd=tmp_path)
    assert built.stdout.strip() == "net.trt", built.stderr
    assert "Engine run: no" in built.stderr
    assert "ONNX Runtime" in cli("bench", "net.trt", "--runs", 1, "--batch", 2, cwd=tmp_path).stdout
