"""The service on its GPU code path: on the simulated device, or with `--gpu` on a real one."""

import re

import pytest

from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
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


def test_two_gpus_eviction_and_no_memory(simulated, tmp_path):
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

    simulated.change(gpus=["L4"], nvjpeg=False)
    with Server(tmp_path) as server:
        assert devices_that_find_the_shapes(server, "first", JPEG) == "cuda:0"
        assert "JPEG will be decoded on the CPU" in server.log.read_text()
