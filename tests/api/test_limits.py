import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import shapes
from tests.support.graphs import document, node
from tests.support.load import post
from tests.support.server import Server, assert_problem, wait_for

IMAGE = shapes.encode(shapes.scene(0)[0], "JPEG")
LIMITS = {
    "max_upload_mb": 2, "max_expanded_mb": 3, "max_image_mb": 1, "max_pixels": 60_000, "max_images": 2,
    "max_tensor_mb": 1, "max_graph_nodes": 400, "max_batch_pixels": 200_000, "max_queued_builds": 1,
    "max_queued_requests": 2, "memory_budget_mb": 4, "max_queued_mb": 3,
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("limits"), **LIMITS) as running:
        running.build(name="shapes")
        yield running


def metric(server, name):
    values = dict(line.rpartition(" ")[::2] for line in server.http.get("/metrics").text.splitlines())
    return float(values[f"trtbuild_{name}"])


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=180)


def graph(*nodes, shape=(1, 4)):
    return "net.json", json.dumps(document({"x": list(shape)}, *nodes))


def test_each_limit_is_named(server):
    np.savez_compressed(zeros := io.BytesIO(), w=np.zeros(1 << 20, np.float32))
    chain = [node("relu", "x", f"y{index}") for index in range(401)]
    refusals = {
        "MAX_UPLOAD_MB": server.submit(("a.pt", bytes(3 << 20))),
        "MAX_EXPANDED_MB": server.submit(("a.npz", zeros.getvalue())),
        "MAX_GRAPH_NODES": server.submit(graph(*chain)),
        "MAX_BATCH_PIXELS": server.submit(max_batch=8),
        "MAX_TENSOR_MB": server.submit(graph(node("upsample", "x", factors=[999, 999]), shape=(1, 1, 1, 1))),
        "MAX_IMAGES": server.predict("shapes", IMAGE, IMAGE, IMAGE),
        "MAX_PIXELS": server.predict("shapes", shapes.encode(np.zeros((300, 300, 3), np.uint8))),
        "MAX_IMAGE_MB": server.http.post("/v1/engines/shapes/predict", content=iter([bytes(1 << 19)] * 3)),
    }
    for name, response in refusals.items():
        assert_problem(response, 413, f"TRTBUILD_{name}")
    assert_problem(server.http.post("/v2/models/shapes/infer", content=bytes(2 << 20)), 413, "MAX_TENSOR_MB")
    assert len(server.http.get("/v1/builds").json()["items"]) == 1


def test_overload_gets_429_until_the_clients_leave(server):
    with connect(server) as first, connect(server) as second:
        for client in (first, second):
            client.sendall(post("/v1/engines/shapes/predict", IMAGE, "image/jpeg")[:-10])
        wait_for(lambda: metric(server, 'queue_depth{queue="requests"}') == 2)
        refused = server.predict("shapes", IMAGE)
    assert_problem(refused, 429, "MAX_QUEUED_REQUESTS")
    assert refused.headers["retry-after"] == "1"
    wait_for(lambda: metric(server, 'queue_depth{queue="requests"}') == 0)
    assert server.predict("shapes", IMAGE).status_code == 200


def test_what_a_request_will_take_counts_against_the_memory_budget(server):
    tensor = {"name": "images", "datatype": "FP32", "shape": [1], "data": [0] * 400_000}

    def send():
        return server.http.post("/v2/models/shapes/infer", json={"inputs": [tensor]})

    with connect(server) as other:
        other.sendall(post("/v1/engines/shapes/predict", IMAGE, "image/jpeg")[:-10])
        wait_for(lambda: metric(server, 'queue_depth{queue="requests"}') == 1)
        assert_problem(send(), 429, "MAX_QUEUED_MB")
    wait_for(lambda: metric(server, 'queue_depth{queue="requests"}') == 0)
    assert_problem(send(), 422, "do not fill")  # alone, it is read


@pytest.mark.parametrize("kind", ["multipart/form-data; boundary=b", "application/x-www-form-urlencoded"])
def test_the_fields_of_a_form_count_against_the_memory_budget(server, kind):
    field = (
        b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n%b\r\n' if "multipart" in kind else b"a=%b&"
    )
    with connect(server) as first, connect(server) as second:
        for client in (first, second):
            client.sendall(post("/v1/images/decode", bytes(1 << 20), "image/jpeg")[:-10])
        wait_for(lambda: metric(server, 'queue_depth{queue="requests"}') == 2)
        form = {"content": field % (b"a" * 900_000) * 2, "headers": {"Content-Type": kind}}
        assert_problem(server.http.post("/v1/builds", **form), 429, "MAX_QUEUED_MB")
    wait_for(lambda: metric(server, 'queue_depth{queue="requests"}') == 0)


def test_a_full_build_queue_gets_429(server):
    head = post("/v1/builds", bytes(1000), "multipart/form-data; boundary=b")[:-1002]
    with connect(server) as uploading, uploading.makefile("rb") as answer:
        # The server asks for the body only once the upload holds its place.
        uploading.sendall(head + b"Expect: 100-continue\r\n\r\n")
        assert answer.readline() == b"HTTP/1.1 100 Continue\r\n"
        refused = server.submit(size="?")
    assert_problem(refused, 429, "MAX_QUEUED_BUILDS")
    wait_for(lambda: server.submit(size="?").status_code == 422)


def test_the_least_recently_used_engine_makes_room(server):
    server.build(name="other", conf=0.3)
    for name in ("shapes", "other", "shapes"):
        assert server.predict(name, IMAGE).status_code == 200
        wait_for(lambda: metric(server, "loaded_engines") == 1)
    with ThreadPoolExecutor(2) as pool:
        assert {
            answer.status_code for answer in pool.map(server.predict, ["shapes", "other"] * 5, [IMAGE] * 10)
        } == {200}


def test_metrics_and_the_log_follow_a_request(server):
    before = metric(server, 'stage_seconds_count{stage="run"}')
    answer = server.http.post("/v1/engines/shapes/predict", content=IMAGE, headers={"X-Request-Id": "mine-1"})
    assert answer.headers["x-request-id"] == "mine-1"
    assert metric(server, 'stage_seconds_count{stage="run"}') == before + 1
    assert metric(server, 'builds_total{status="succeeded"}') >= 1

    def logged():
        entries = map(json.loads, server.log.read_text().split("\n")[:-1])
        return [
            entry for entry in entries if (entry["request_id"], entry["message"]) == ("mine-1", "request")
        ]

    (entry,) = wait_for(logged)
    assert (entry["path"], entry["status"]) == ("/v1/engines/shapes/predict", 200)


@pytest.mark.parametrize("limit, value", [("max_build_seconds", 0.01), ("max_build_memory_mb", 1)])
def test_a_build_past_its_time_or_memory_is_stopped(limit, value, tmp_path):
    with Server(tmp_path, **{limit: value}) as server:
        assert_problem(server.submit(), 413, limit.upper())
        assert list(server.data_dir.rglob("work")) == []
