"""A secondary model, on each detection's crop."""

import json

import numpy as np
import pytest

import trtbuild
from tests.runtime.test_calls import PICTURES, assert_equal, small
from tests.support import shapes, videos
from tests.support.invented import invent
from tests.support.outputs import PICTURE, model_for
from tests.support.server import Server, assert_problem
from trtbuild_client import Client

MANY = {"conf": 0, "iou": 1, "max_det": 300}


@pytest.fixture(scope="module")
def classifier(ultralytics, tmp_path_factory):
    checkpoint = invent("yolov8n-cls.yaml", tmp_path_factory.mktemp("classifier"))
    return trtbuild.build(checkpoint, precision="fp32", size=32, max_batch=16, verify=False)


@pytest.fixture(scope="module")
def second(classifier):
    return trtbuild.load(classifier, "cpu")


def assert_of_crops(result, image, second):
    expected = [x.probabilities for x in second.predict(result.crops(image))]
    assert len(expected)
    np.testing.assert_allclose([x.probabilities for x in result.secondary], expected, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", ["cpu cpu", "cuda cuda", "cuda cpu", "cpu cuda"])
def test_it_gives_what_it_gives_on_the_crops(devices, bundle, classifier, second):
    first_device, second_device = devices.split()
    with trtbuild.load(bundle, first_device) as first, trtbuild.load(classifier, second_device) as then:
        tiled = first.predict(PICTURES[:1], secondary=then, tile=128)
        for results in (
            first.predict(PICTURES, secondary=then),
            first.stream(PICTURES, secondary=then),
            tiled,
        ):
            for result, image in zip(results, PICTURES, strict=False):
                assert_of_crops(result, image, second)
        assert first.predict(np.zeros((50, 50, 3), np.uint8), secondary=then)[0].secondary == []


def test_crops_never_leave_the_gpu_and_fill_its_batches(classifier, simulated):
    with trtbuild.load(small(), "cuda") as first, trtbuild.load(classifier, "cuda") as then:
        batches = []
        then._session.queue.on_batch = lambda jobs, *_: batches.append(sum(job.rows for job in jobs))
        before = simulated.counts()
        (result,) = first.predict(PICTURES[0], secondary=then, **MANY)
        work = simulated.counts() - before
    assert len(result.secondary) == 300 and sorted(batches) == [12] + [16] * 18
    assert work["bytes host to device"] == PICTURES[0].nbytes
    assert work["bytes device to host"] == 304 * 3 * 4  # the probabilities


def test_two_gpus(classifier, second, simulated):
    simulated.change(gpus=["L4", "L4"])
    with trtbuild.load(small(), "cuda:0") as first, trtbuild.load(classifier, "cuda:1") as then:
        assert_of_crops(first.predict(PICTURES[0], secondary=then)[0], PICTURES[0], second)


def test_a_rotated_box_is_levelled(bundle, second):
    assert_of_crops(model_for("obb", bundle).predict(PICTURE, secondary=second)[0], PICTURE, second)


def test_a_detector_can_be_second_even_to_itself(model):
    (result,) = model.predict(PICTURES[0], secondary=model)
    expected = model.predict(result.crops(PICTURES[0]))
    assert [x.names for x in result.secondary] == [x.names for x in expected]
    assert_equal(filter(len, result.secondary), list(filter(len, expected)))
    assert any(map(len, expected))


def test_it_stays_with_its_row_through_classes_indexing_and_json(model, second):
    (every,) = model.predict(PICTURES[0], secondary=second, **MANY | {"max_det": 40})
    (some,) = model.predict(
        PICTURES[0], secondary=second, secondary_classes=every.names[0], **MANY | {"max_det": 40}
    )
    chosen = every.labels == every.labels[0]
    assert [x is not None for x in some.secondary] == chosen.tolist() and not chosen.all()
    assert_of_crops(some[chosen], PICTURES[0], second)
    again = trtbuild.Result.from_dict(json.loads(json.dumps(some.to_dict())))
    assert again.to_dict() == some.to_dict()
    assert trtbuild.Result.from_dict(some[:0].to_dict()).secondary == []
    with pytest.raises(trtbuild.InputError, match="`secondary` has 1 entries, for 40"):
        trtbuild.Result.from_dict(some.to_dict() | {"secondary": [None]})
    assert (every[:1].draw(PICTURES[0]) != model.predict(PICTURES[0])[0][:1].draw(PICTURES[0])).any()


def test_what_cannot_work_is_refused(model, second):
    raw = trtbuild.load(small(nms="none"), "cpu")
    for first, keywords, message in [
        (second, {"secondary": model}, "the first model is for classify"),
        (model, {"secondary": raw}, "raw tensors"),
        (model, {"secondary": "cls.trt"}, "Give a model from trtbuild.load"),
        (model, {"secondary_classes": [0]}, "Give secondary too"),
        (model, {"secondary": second, "secondary_classes": "cirle"}, "Did you mean 'circle'"),
    ]:
        with pytest.raises(trtbuild.InputError, match=message):
            first.predict(PICTURES[0], **keywords)


def test_over_http(bundle, classifier, second, tmp_path):
    bundle.save(tmp_path / "shapes"), classifier.save(tmp_path / "kinds")
    file = shapes.encode(PICTURES[0])
    videos.write(tmp_path / "a.mp4", videos.moving(1))
    with Server(tmp_path, max_images=1) as server, Client(str(server.http.base_url)) as client:
        client.build(tmp_path / "shapes", name="shapes", verify=False)
        client.build(tmp_path / "kinds", name="kinds", verify=False)
        (found,) = client.predict("shapes", file, secondary="kinds")
        (frame,) = client.video("shapes", tmp_path / "a.mp4", secondary="kinds")
        kinds = server.http.get("/v1/engines/kinds").json()["id"]
        assert found.secondary[0].engine_id == frame.secondary[0].engine_id == kinds
        assert_of_crops(trtbuild.Result.from_dict(found.to_dict()), PICTURES[0], second)
        assert_problem(server.predict("shapes", file, secondary="kinds", **MANY), 413, "300 crops")
        assert_problem(server.predict("shapes", file, secondary="nobody"), 404, "nobody")
        with client.stream("shapes", secondary="kinds") as stream:
            server.http.put(
                "/v1/names/kinds", json={"build_id": server.http.get("/v1/names/shapes").json()["build_id"]}
            ).raise_for_status()
            found = stream.predict(file)
        assert found.secondary[0].engine_id == kinds
        assert_of_crops(trtbuild.Result.from_dict(found.to_dict()), PICTURES[0], second)


@pytest.mark.models
def test_vehicles_are_found_and_then_classified(data, coco):
    detector, then = (
        trtbuild.load(trtbuild.build(data / "weights" / name, max_batch=4, verify=False), "cpu")
        for name in ("yolov8n.pt", "yolo11n-cls-7class.pt")
    )
    for result, photo in zip(detector.predict(coco[:2], secondary=then), coco, strict=False):
        assert_of_crops(result, photo, then)
