"""NVIDIA's own client, unmodified."""

import base64
import io
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from google.protobuf import json_format, text_format
from PIL import Image
from tritonclient.grpc.model_config_pb2 import ModelConfig

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds
from tests.support.graphs import document, node
from tests.support.load import post
from tests.support.server import Server, assert_problem, wait_for
from trtbuild.builder.exports.triton.config import config_text
from trtbuild.core.bundle.manifest import Manifest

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
    with Server(tmp_path_factory.mktemp("v2"), max_decoded_pixels=8_000_000) as running:
        files = [("weights", ("w.npz", weights.getvalue()))]
        running.build(("net.json", json.dumps(graph)), files=files, name="net", max_batch=4, verify=False)
        running.build(name="shapes", input="uint8")
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as connected:
        yield connected


def test_no_grpc_port_is_opened_unasked(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [x.laddr.port for x in sockets if x.status == "LISTEN"] == [server.http.base_url.port]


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


def test_the_config_and_the_index(client, server):
    config = client.get_model_config("net")
    assert config["input"] == [
        {"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 3], "format": "FORMAT_NONE"}
    ]
    manifest = Manifest.model_validate(server.http.get("/v1/engines/shapes").json()["manifest"])
    exported = text_format.Parse(config_text(manifest), ModelConfig(name="shapes", backend="tensorrt"))
    assert json_format.ParseDict(client.get_model_config("shapes", "1"), ModelConfig()) == exported
    index = {entry["name"]: entry for entry in client.get_model_repository_index()}
    assert [index["net"]["version"]] == client.get_model_metadata("net")["versions"]
    assert index["shapes"]["state"] == "READY"


def test_what_kserves_client_expects(server):
    assert server.http.get("/v2/health/live").json()["live"] is True
    assert server.http.get("/v2/health/ready").json()["ready"] is True
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3], "parameters": None}
    request = {
        "id": None,
        "parameters": None,
        "inputs": [tensor],
        "outputs": [{"name": "n", "parameters": None}],
    }
    assert server.http.post("/v2/models/net/infer", json=request).json()["outputs"][0]["data"] == [6]


def test_large_json_is_read_and_mistaken_json_is_refused(server):
    picture = shapes.scene(0, 160, 160)[0][None]
    tensor = {"name": "images", "datatype": "UINT8", "shape": picture.shape, "data": picture.tolist()}
    answer = server.http.post("/v2/models/shapes/infer", json={"inputs": [tensor]}).json()
    assert answer["outputs"][0]["data"] == [len(shapes.scene(0, 160, 160)[1])]
    mistaken = b'{"inputs": [%s0.5]}' % (b"0.5, " * 1_200_000)
    assert_problem(server.http.post("/v2/models/net/infer", content=mistaken), 422, '"datatype"')


def test_an_image_gives_one_answer_however_it_is_sent(server):
    image, path = shapes.encode(shapes.scene(0)[0]), "/v1/engines/shapes/predict"
    (expected,) = server.predict("shapes", image).json()["results"]
    text = base64.b64encode(image).decode()
    forms = [text, base64.encodebytes(image).decode(), f"data:image/png;base64,{text}", text.rstrip("=")]
    assert server.http.post(path, json={"image": forms}).json()["results"] == [expected] * 4
    assert server.http.post(path, content=json.dumps({"image": text})).json()["results"] == [expected]
    labelled_wrongly = server.http.post(path, content=image, headers={"Content-Type": "application/json"})
    assert labelled_wrongly.json()["results"] == [expected]
    assert_problem(server.http.post(path, json={"image": "photos/a.jpg"}), 422, "not base64")
    for wrong in ({"image": text, "conf": 0.5}, {"image": [0] * 5000}, [text]):
        assert_problem(server.http.post(path, json=wrong), 422, '{"image": "BASE64"}')
    whole = server.http.build_request("POST", path, files=[("image", image)] * 2)
    cut = server.http.post(
        path, content=whole.read()[:-60], headers={"Content-Type": whole.headers["content-type"]}
    )
    assert_problem(cut, 400, "cut short")


def test_each_threshold_gives_the_librarys_answer(server):
    image = shapes.encode(shapes.scene(0)[0])
    (bundle := server.data_dir.with_name("shapes.zip")).write_bytes(
        server.http.get("/v1/engines/shapes/bundle").content
    )
    loose = {"conf": 0.0001, "iou": 0.3}
    queries = [
        {},
        {"conf": 0.0001},
        {"iou": 1},
        {"max_det": 1},
        loose,
        loose | {"agnostic": True},
        {"classes": "1"},
    ]
    with trtbuild.load(bundle, "cpu") as model, ThreadPoolExecutor(4) as pool:
        served = list(
            pool.map(lambda query: server.predict("shapes", image, **query).json()["results"], queries)
        )
        for query, (result,) in zip(queries, served, strict=True):
            (own,) = model.predict([image], **query)
            assert [found["label"] for found in result["detections"]] == own.labels.tolist()
    counts = [len(result["detections"]) for (result,) in served]
    assert counts[3] == 1 < counts[0] < min(counts[1], counts[2]) and counts[5] < counts[4]
    assert_problem(server.predict("shapes", image, iou=2), 422, "query.iou")


def test_the_image_comes_back_as_it_was_decoded(server):
    upright, turned = Image.fromarray(shapes.scene(0, 96, 160)[0]), io.BytesIO()
    (exif := Image.Exif())[0x112] = 6
    upright.rotate(90, expand=True).save(turned, "WEBP", lossless=True, exif=exif)
    decoded = Image.open(io.BytesIO(server.http.post("/v1/images/decode", content=turned.getvalue()).content))
    assert (decoded.format, decoded.size, dict(decoded.getexif())) == ("JPEG", (160, 96), {})
    assert np.abs(np.asarray(decoded, float) - np.asarray(upright)).mean() < 10
    assert_problem(server.http.post("/v1/images/decode", content=b"text"), 422, "not an image")


def test_large_images_hold_up_no_other_client(server):
    flat, small = shapes.encode(np.zeros((2000, 2000, 3), np.uint8)), shapes.encode(shapes.scene(0)[0])
    server.predict("shapes", small).raise_for_status()

    def runs():
        return float(re.search(r"trtbuild_batch_size_sum (\S+)", server.http.get("/metrics").text)[1])

    before = runs()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as greedy:
        body = json.dumps({"image": [base64.b64encode(flat).decode()] * 64}).encode()
        greedy.sendall(post("/v1/engines/shapes/predict", body, "application/json"))
        wait_for(lambda: runs() > before)
        assert server.predict("shapes", small, flat).json()["results"][1]["width"] == 2000
        assert runs() - before < 48
