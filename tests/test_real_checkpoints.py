"""Real checkpoints on COCO images, against Ultralytics. `--full` uses all 128."""

import functools
import io

import pytest
import torch

import trtbuild
from tests.support.detections import count_unmatched, json_rows, rows
from tests.support.networks import read_back_model
from tests.support.server import Server

CHECKPOINTS = ["yolov8n.pt", "yolov8n-10class.pt"]
FP16 = {"iou": 0.95, "score": 0.02}


@pytest.fixture(scope="module")
def oracle(ultralytics, data, coco_sample):
    model = functools.cache(lambda name: ultralytics.YOLO(data / "weights" / name))

    @functools.cache
    def detections(name, path):
        return model(name).predict(path, verbose=False, device="cpu")[0].boxes.data.numpy()

    return lambda name, paths=coco_sample: [detections(name, path) for path in paths]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("real")) as running:
        yield running


def share_unmatched(found, expected, at_least=100, **tolerance):
    total = sum(map(len, expected))
    assert total > at_least
    unmatched = sum(count_unmatched(*pair, **tolerance) for pair in zip(found, expected, strict=True))
    print(f"{unmatched} unmatched, of {sum(map(len, found))} + {total} detections")
    return unmatched / (total + sum(map(len, found)))


@pytest.mark.parametrize(
    "name, form",
    [*((name, "checkpoint") for name in CHECKPOINTS), ("yolov8n.pt", "bare"), ("yolov8n.pt", "fused")],
)
def test_service_returns_ultralytics_detections(name, form, server, oracle, ultralytics, data, coco_sample):
    upload = data / "weights" / name
    if form != "checkpoint":
        model, content = ultralytics.YOLO(upload).model, io.BytesIO()
        torch.save((model.fuse(verbose=False) if form == "fused" else model).state_dict(), content)
        upload = ("state.pth", content.getvalue())
    (engine,) = server.build(upload, files=[("calibration", coco_sample[0].read_bytes())])["engine_ids"]
    found = [
        json_rows(server.predict(engine, path.read_bytes()).json()["results"][0]) for path in coco_sample
    ]
    assert share_unmatched(found, oracle(name)) == 0


@pytest.mark.parametrize("precision, tolerance, allowed", [("fp32", {}, 0), ("fp16", FP16, 0.01)])
def test_network_read_back_returns_ultralytics_detections(
    precision, tolerance, allowed, oracle, data, coco, coco_sample, full
):
    # Every fourth image has too few detections to tell a share of 1%.
    images = coco[::2] if allowed and not full else coco_sample
    bundle = trtbuild.build(data / "weights/yolov8n.pt", precision=precision, verify=False)
    with read_back_model(bundle) as model:
        found = list(map(rows, model.predict(images)))
    assert share_unmatched(found, oracle("yolov8n.pt", images), **tolerance) <= allowed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, options",
    [
        ("yolov8n.pt", {}),
        ("yolov8n.pt", {"precision": "fp32"}),
        ("yolov8n-10class.pt", {"max_batch": 8, "input": "uint8"}),
    ],
    ids=str,
)
def test_engine_returns_the_references_detections(name, options, data, coco, thorough):
    images, checks = coco, {"calibration": coco[:2]}
    if not thorough:
        # One tie that FP16 breaks the other way leaves two unmatched, so a share of 1% needs 100 on each side.
        images, checks = coco[:20], {"verify": False, "size": 320}
    bundle = trtbuild.build(data / "weights" / name, **checks, **options)
    with trtbuild.load(bundle, "cuda") as engine, trtbuild.load(bundle, "cpu") as reference:
        found, expected = (list(map(rows, model.predict(images))) for model in (engine, reference))
    assert share_unmatched(found, expected, 100 if thorough else 10, **FP16) <= 0.01
