"""Tiles over HTTP."""

import asyncio

import numpy as np
import pytest

from tests.support import shapes
from tests.support.server import Server, assert_problem
from tests.tasks.test_tiles import BOXES, SIDE, painted, painter
from trtbuild import Result
from trtbuild.runtime.batching import Client
from trtbuild.runtime.request import Request
from trtbuild_api.service.inference.images import ImageFile
from trtbuild_api.service.inference.served import Served
from trtbuild_api.service.inference.threads import ThreadPools
from trtbuild_api.service.settings import Settings

SCENE = shapes.scene(3, 200, 300)[0]
FILE = shapes.encode(SCENE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("tiles"), max_images=2) as running:
        running.build(name="shapes", max_batch=4)
        yield running


def test_the_service_tiles_as_the_library_does(server, model):
    (expected,) = model.predict(SCENE, tile=128, overlap=0.25)
    records = server.predict("shapes", FILE, FILE, tile=128, overlap=0.25).json()["results"]
    assert len(records) == 2 and len(expected) > 1
    for found in map(Result.from_dict, records):
        np.testing.assert_allclose(np.sort(found.boxes, axis=0), np.sort(expected.boxes, axis=0), atol=0.01)
    assert len(server.predict("shapes", FILE, tile=128, max_det=1).json()["results"][0]["detections"]) == 1
    assert server.predict("shapes", FILE, tile=128, render=True).headers["content-type"] == "image/jpeg"


def test_a_requests_tiles_are_bounded_and_checked(server):
    assert_problem(server.predict("shapes", FILE, tile=16), 413, "limit of 16", "TRTBUILD_MAX_IMAGES")
    assert server.predict("shapes", FILE, tile=100).status_code == 200
    assert_problem(server.predict("shapes", FILE, FILE, tile=100), 413, "at least 26 tiles")
    assert_problem(server.predict("shapes", FILE, tile="big"), 422, "tile must be")
    assert_problem(server.predict("shapes", FILE, overlap=0.5), 422, "Give tile too")
    assert_problem(server.predict("shapes", b"text", tile=128), 422, "not an image")


def test_tiles_hold_the_budgets_while_they_run_and_give_them_back(bundle):
    session, settings, held = painter("segment", bundle)._session, Settings(), []
    image, network = ImageFile(shapes.encode(painted()), "It"), session.runner.network

    async def ask():
        threads = ThreadPools(settings)
        served = Served([session], threads, settings)
        session.runner.network = lambda inputs: held.append(threads._pixels._used) or network(inputs)
        try:
            result = await served.predict(image, Request.of(session.manifest, tile=SIDE), Client())
        finally:
            served.close()
            threads.close()
        assert (threads._pixels._used, served._load) == (0, [0])
        return result

    assert asyncio.run(ask()).boxes.tolist() == list(map(list, BOXES))
    assert held == [192 * 256] * 6  # 21 windows, in batches of 4
