"""NVIDIA's own client, unmodified."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import shapes
from tests.support.detections import assert_finds
from tests.support.graphs import document, node
from tests.support.server import Server, assert_problem

triton = pytest.importorskip("tritonclient.http")
X = np.arange(6, dtype=np.float32).reshape(2, 3)
BIAS = np.float32([[0, 0, 0], [10, 20, 30]])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    graph = document(
        {"x": [-1, 3]},
        node("SimpleUpsample", "x bias", upsample=2, num_channels=3),
        node("Size", "y", "n"),
        outputs=["y", "n"],
    )
    np.savez(weights := io.BytesIO(), bias=BIAS)
    with Server(tmp_path_factory.mktemp("v2")) as running:
        files = [("weights", ("w.npz", weights.getvalue()))]
        running.build(("net.json", json.dumps(graph)), files=files, name="net", max_batch=4, verify=False)
        running.build(name="shapes", input="uint8")
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as connected:
        yield connected


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration"]
    metadata = client.get_model_metadata("net")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    versions = ["", "1", *metadata["versions"], "2"]
    assert [client.is_model_ready("net", version) for version in versions] == [True, True, True, False]
    with pytest.raises(triton.InferenceServerException, match="no engine with the id or name 'other'"):
        client.get_model_metadata("other")


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False, None])
def test_a_graph_json_engine(binary_in, binary_out, client):
    x = triton.InferInput("x", X.shape, "FP32").set_data_from_numpy(X, binary_data=binary_in)
    outputs = None if binary_out is None else [triton.InferRequestedOutput(name, binary_out) for name in "ny"]
    answer = client.infer("net", [x], outputs=outputs, request_id="7")
    np.testing.assert_array_equal(answer.as_numpy("y"), (X[:, None] + BIAS).reshape(4, 3), strict=True)
    assert (answer.as_numpy("n"), answer.get_response()["id"]) == (12, "7")


def test_a_yolo_engine(client):
    picture, boxes, labels = shapes.scene(0, 160, 160)
    answer = client.infer(
        "shapes", [triton.InferInput("images", [1, 160, 160, 3], "UINT8").set_data_from_numpy(picture[None])]
    )
    found = np.column_stack([answer.as_numpy(name)[0] for name in ("bboxes", "scores", "labels")])
    assert_finds(found[: answer.as_numpy("num_dets").item()], boxes, labels)


@pytest.mark.parametrize(
    "changes, phrase",
    [
        ({"name": "z"}, "The inputs are x"),
        ({"datatype": "FP64"}, "takes FP32"),
        ({"shape": [2, 3]}, "do not fill"),
        ({"shape": [3, 1]}, "[1, 3] to [4, 3]"),
        ({"data": [1, "2", 3]}, "FP32 values"),
        ({"data": [[1], [2, 3]]}, "evenly nested"),
        ({"data": [1e99, 2, 3]}, "FP32 values"),
        ({"parameters": {"binary_data_size": 12}}, "does not fit"),
        ({"parameters": {"shared_memory_region": "a"}}, "shared_memory_region"),
    ],
    ids=str,
)
def test_bad_tensors(changes, phrase, server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]} | changes
    assert_problem(server.http.post("/v2/models/net/infer", json={"inputs": [tensor]}), 422, phrase)


def test_graph_errors_over_http(server):
    assert_problem(
        server.submit(("net.json", json.dumps(document({"x": [2]}, node("Nope", "x"))))), 422, "node 'y'"
    )
    assert_problem(server.predict("net", shapes.encode(shapes.scene(0)[0])), 422, "/v2")
    assert server.http.get("/v1/graph.schema.json").json()["title"] == "trtbuild graph JSON"


def test_concurrent_requests_each_get_their_own_rows(server):
    graph = json.dumps(document({"x": [-1, 1]}, node("add", "x x")))
    server.build(("net.json", graph), name="twice", max_batch=8, verify=False)

    def doubled(rows):
        tensor = {"name": "x", "datatype": "FP32", "shape": [len(rows), 1], "data": rows}
        return server.http.post("/v2/models/twice/infer", json={"inputs": [tensor]}).json()["outputs"][0][
            "data"
        ]

    requests = [[10 * index + row for row in range(1 + index % 3)] for index in range(64)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(doubled, requests)) == [[2 * x for x in rows] for rows in requests]
