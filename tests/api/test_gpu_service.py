"""The service on its GPU code path: on the simulated device, or with `--gpu` on a real one."""

import re

import pytest

from tests.support import shapes
from tests.support.detections import assert_finds, count_unmatched, json_rows
from tests.support.server import Server, assert_problem, wait_for

pytestmark = pytest.mark.gpu
PICTURE, BOXES, LABELS = shapes.scene(0)
JPEG = shapes.encode(PICTURE, "JPEG", quality=95)


def metric(server, name):
    return float(re.search(rf"^trtbuild_{name} (\S+)$", server.http.get("/metrics").text, re.MULTILINE)[1])


def devices_that_find_the_shapes(server, ref, *images):
    answer = server.predict(ref, *images).raise_for_status().json()
    for result in answer["results"]:
        assert_finds(json_rows(result), BOXES, LABELS)
    return answer["device"]


@pytest.fixture(scope="module")
def photographs(ultralytics, data, coco, thorough):
    """Each JPEG, and what Ultralytics finds in it."""
    model = ultralytics.YOLO(data / "weights/yolov8n.pt")
    return {
        path.read_bytes(): model.predict(path, rect=False, verbose=False, device="cpu")[0].boxes.data.numpy()
        for path in (coco if thorough else coco[1:7])
    }


def test_yolov8n_returns_ultralytics_detections(flavor, photographs, data, tmp_path, request):
    """Through nvJPEG, the letterbox kernel, a captured graph and the batcher."""
    machine = None if request.config.getoption("--gpu") else request.getfixturevalue("simulated")
    jpegs = list(photographs)
    with Server(tmp_path) as server:
        build = server.build(
            data / "weights/yolov8n.pt", flavor=flavor, max_batch=2, files=[("calibration", jpegs[0])]
        )
        (engine,) = build["engine_ids"]
        manifest = server.http.get(f"/v1/engines/{engine}").json()["manifest"]
        answers = [server.predict(engine, jpegs[0]).raise_for_status().json()]
        before = machine and machine.counts()
        for first in range(1, len(jpegs), 5):
            answers.append(server.predict(engine, *jpegs[first : first + 5]).raise_for_status().json())
        after = machine and machine.counts()
        rows, batches = metric(server, "batch_size_sum"), metric(server, "batch_size_count")

    report = manifest["verification"]
    assert (manifest["flavor"], report["status"], report["engine_run"]) == (flavor, "passed", True)
    assert all(answer["device"].startswith("cuda:") for answer in answers)
    assert not re.search("decoded on the CPU|cannot be captured", server.log.read_text())
    assert rows == len(jpegs)
    if machine:
        work = after - before
        assert work["JPEG decodes"] == len(jpegs) - 1
        assert work["cuGraphLaunch"] == work["engine runs"] == batches - 1
        assert work["cuLaunchKernel"] == work["cuMemcpyAsync"] == work["bytes device to host"] == 0
        assert work["execute_async_v3"] == work["bytes host to device"] == 0

    found = [json_rows(result) for answer in answers for result in answer["results"]]
    pairs = list(zip(found, photographs.values(), strict=True))
    total = sum(len(ours) + len(theirs) for ours, theirs in pairs)
    unmatched = sum(count_unmatched(*pair, iou=0.95, score=0.02) for pair in pairs)
    print(
        f"{flavor} on {report['ran_on']}: {unmatched} of {total} detections unmatched, in {len(jpegs)} images"
    )
    assert total > 20
    assert unmatched <= 0.01 * total


def test_two_gpus_eviction_no_memory_and_a_fatal_error(simulated, tmp_path):
    """One story, because a server and its builds take seconds to start."""
    simulated.change(gpus=["L4", "L40S", "T4"])

    def held():
        return simulated.counts()["device bytes held"]

    with Server(tmp_path, memory_budget_mb=1) as server:
        server.build(name="first", max_batch=2)
        server.build(name="second")

        # The plan suits two of the GPUs. Each image goes to the less busy, which also decodes it.
        devices_that_find_the_shapes(server, "first", JPEG, JPEG, JPEG, shapes.encode(PICTURE))
        assert "on cuda:0, cuda:1" in server.log.read_text()
        assert "cuda:2" not in server.log.read_text().partition("Loaded")[2]
        assert simulated.counts()["nvjpegJpegStateCreate"] >= 2
        with_first = held()

        # The budget has room for one engine, and the second is the smaller.
        devices_that_find_the_shapes(server, "second", JPEG)
        assert metric(server, "loaded_engines") == 1
        wait_for(lambda: held() < with_first)

        simulated.change(memory=1 << 20)
        assert_problem(server.predict("first", JPEG), 503, "OUT_OF_MEMORY")
        assert server.http.get("/readyz").status_code == 200
        assert held() < 1 << 20  # only the decoders' blocks: the failed load left nothing
        simulated.change(memory=1 << 30)
        devices_that_find_the_shapes(server, "first", JPEG)

        simulated.change(fatal=True)
        assert_problem(server.predict("first", JPEG), 503, "ILLEGAL_ADDRESS")
        assert_problem(server.http.get("/readyz"), 503, "ILLEGAL_ADDRESS")

    simulated.change(fatal=False, gpus=["L4"], nvjpeg=False)
    with Server(tmp_path) as server:
        assert devices_that_find_the_shapes(server, "first", JPEG) == "cuda:0"
        assert "JPEG will be decoded on the CPU" in server.log.read_text()
