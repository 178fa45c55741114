"""YOLOv8n is built over HTTP, the server restarts, and COCO's JPEGs give Ultralytics' detections."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.test_gpu_service import metric
from tests.simulated.machine import State
from tests.support.detections import count_unmatched, json_rows
from tests.support.server import Server

pytestmark = [pytest.mark.gpu, pytest.mark.models]
CLIENTS = 6
THRESHOLDS = [
    {},
    {"conf": 0.1},
    {"conf": 0.5, "iou": 0.45},
    {"conf": 0.15, "classes": [0, 2, 56]},
    {"iou": 0.3},
]


@pytest.fixture(scope="module")
def requests(ultralytics, data, coco, thorough):
    """Each JPEG with its thresholds, and what Ultralytics finds in it."""
    model, asked = ultralytics.YOLO(data / "weights/yolov8n.pt"), []
    for index, path in enumerate(coco if thorough else coco[1:11]):
        wanted = THRESHOLDS[index % len(THRESHOLDS)]
        every = {"conf": 0.25, "iou": 0.7, "classes": None} | wanted  # it remembers the last call's
        (result,) = model.predict(path, verbose=False, device="cpu", **every)
        asked.append((path.read_bytes(), wanted, result.boxes.data.numpy()))
    return asked


def test_photos_give_ultralytics_detections_in_one_graph(flavor, requests, data, tmp_path, thorough):
    with Server(tmp_path) as server:
        options = {"name": "yolo", "flavor": flavor, "max_batch": 4 if thorough else 2}
        server.build(data / "weights/yolov8n.pt", files=[("calibration", requests[0][0])], **options)

    def ask(request):
        return server.predict("yolo", request[0], **request[1]).raise_for_status().json()

    machine = State.machine
    with Server(tmp_path) as server, ThreadPoolExecutor(CLIENTS) as clients:
        manifest = server.http.get("/v1/engines/yolo").json()["manifest"]
        server.http.get("/v2/models/yolo/ready").raise_for_status()
        before = machine and machine.counts()
        answers = list(clients.map(ask, requests))
        after = machine and machine.counts()
        rows, batches = metric(server, "batch_size_sum"), metric(server, "batch_size_count")

    report, log = manifest["verification"], server.log.read_text()
    assert (manifest["flavor"], report["status"], report["engine_run"]) == (flavor, "passed", True)
    assert all(answer["device"].startswith("cuda:") for answer in answers)
    assert not re.search("decoded on the CPU|cannot be captured|without them", log)
    assert rows == len(requests)
    if machine:
        work = after - before
        assert (work["JPEG decodes"], before["engines held"]) == (len(requests), 1)
        assert work["cuGraphLaunch"] == batches < rows
        # A shape's first batch runs the engine once to set it up, and captures it with four kernels.
        shapes = work["cuStreamBeginCapture"]
        assert (work["engine runs"], work["execute_async_v3"]) == (batches + shapes, 2 * shapes)
        assert (work["cuLaunchKernel"], work["cuMemcpyAsync"]) == (4 * shapes, 0)
        assert work["bytes host to device"] == work["bytes device to host"] == work["legacy stream uses"] == 0

    total = unmatched = 0
    for answer, (_, wanted, theirs) in zip(answers, requests, strict=True):
        ours = json_rows(answer["results"][0])
        total += len(ours) + len(theirs)
        unmatched += count_unmatched(ours, theirs, iou=0.95, score=0.02, conf=wanted.get("conf", 0.25))
    print(
        f"{flavor} on {report['ran_on']}: {unmatched} of {total} detections unmatched, in {len(answers)} images"
    )
    assert total > 20
    assert unmatched <= 0.01 * total
