"""Masks, poses, turned boxes and classes over HTTP and on the command line."""

import json

import jsonschema
import numpy as np
import pytest
from faster_coco_eval import mask as coco_mask
from PIL import Image
from typer.testing import CliRunner

import trtbuild
from tests.support import shapes
from tests.support.invented import invent
from tests.support.outputs import PICTURE, model_for
from tests.support.server import Server, assert_problem
from trtbuild.core.images.decode import read_image
from trtbuild_api.cli import app

SCENE = shapes.scene(0)[0]
CONFIGS = {"segment": "yolov8n-seg.yaml", "classify": "yolov8n-cls.yaml"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, ultralytics):
    """With the two tasks that take paths of their own through the service."""
    folder = tmp_path_factory.mktemp("tasks")
    with Server(folder) as running:
        for task, config in CONFIGS.items():
            limits = {"conf": 0.01, "max_det": 5} if task == "segment" else {}
            running.build(
                invent(config, folder), name=task, size="64x96", max_batch=2, verify=False, **limits
            )
        yield running


@pytest.mark.parametrize("task", CONFIGS)
def test_the_service_answers_as_the_library_does(task, server, tmp_path):
    pictures = [SCENE, shapes.scene(1, 300, 170)[0], np.zeros((1, 1, 3), np.uint8)]
    (tmp_path / "bundle.zip").write_bytes(server.http.get(f"/v1/engines/{task}/bundle").content)
    with trtbuild.load(tmp_path / "bundle.zip", "cpu") as model:
        expected = model.predict(pictures)
    answer = server.predict(task, *map(shapes.encode, pictures)).json()
    components = server.http.get("/openapi.json").json()["components"]
    jsonschema.validate(answer, {"$ref": "#/components/schemas/Prediction", "components": components})
    assert len(expected[0]) > 0
    for record, result in zip(answer["results"], expected, strict=True):
        if task == "classify":
            np.testing.assert_allclose(record["probabilities"], result.probabilities, atol=1e-4)
        for found, mask in zip(record["detections"], result.masks if task == "segment" else [], strict=True):
            assert (coco_mask.decode(found["mask"]) != mask).mean() < 1e-3
    drawn = read_image(server.predict(task, shapes.encode(SCENE), render=True).content)
    assert np.abs(drawn.astype(int) - expected[0].draw(SCENE)).mean() < 8  # it is a JPEG


def test_a_classifier_takes_any_conf_and_ranks_the_classes_asked_for(server):
    photo = shapes.encode(SCENE)
    (record,) = server.predict("classify", photo, conf=0, classes="0,2").json()["results"]
    assert sorted(found["label"] for found in record["classes"]) == [0, 2]
    assert server.predict("classify", photo, conf=1).json()["results"][0]["classes"] == []
    assert_problem(server.predict("classify", photo, classes="3"), 422, "a label from 0 to 2")


def test_an_animation_gets_a_note(server):
    animation = shapes.encode(SCENE, "GIF", save_all=True, append_images=[Image.fromarray(~SCENE)])
    (note,) = server.predict("classify", animation).json()["results"][0]["notes"]
    assert "only the first" in note
    assert server.predict("classify", animation, render=True).headers["X-Notes"] == note


def test_names_are_never_read_from_the_servers_disk(server, tmp_path):
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    answer = server.http.post(
        "/v1/builds",
        files={"model": shapes.WEIGHTS.read_bytes()},
        data={"names": str(tmp_path / "classes.txt")},
    )
    assert_problem(answer, 422, "no file is read here")


def test_predict_reads_or_reports_everything_in_a_folder(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(trtbuild, "load", lambda *_: model_for("detect", bundle))
    monkeypatch.chdir(tmp_path)
    for name in ("photos", "more"):
        (tmp_path / name).mkdir()
    (tmp_path / "photos/linked").symlink_to("../more")
    (tmp_path / "photos/a.avif").write_bytes(shapes.encode(PICTURE, "AVIF"))
    (tmp_path / "photos/b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "more/c\n.jfif").write_bytes(shapes.encode(PICTURE, "JPEG"))
    pages = shapes.encode(PICTURE, "TIFF", save_all=True, append_images=[Image.fromarray(PICTURE)])
    (tmp_path / "more/d.tif").write_bytes(pages)
    done = CliRunner().invoke(app, ["predict", ".", "photos"])
    read = [line.partition(":")[0] for line in done.stdout.splitlines() if "detection" in line]
    assert (done.exit_code, read) == (1, ["photos/a.avif", r"photos/linked/c\n.jfif", "photos/linked/d.tif"])
    assert "b.heic is HEIC" in done.stderr
    assert "d.tif: The file has several frames or pages" in done.stderr


@pytest.mark.parametrize(
    ("task", "phrase"),
    [
        ("segment", "2 detection(s)"),
        ("pose", "dog"),
        ("obb", "turned 36.9 degrees"),
        ("classify", "a.png: dog"),
    ],
)
def test_the_predict_command(task, phrase, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(trtbuild, "load", lambda *_: model_for(task, bundle))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(shapes.encode(PICTURE))
    assert phrase in CliRunner().invoke(app, ["predict", ".", "a.png", "--save", "drawn"]).stdout
    assert read_image(tmp_path / "drawn/a.jpg").max() > 200
    printed = json.loads(CliRunner().invoke(app, ["predict", ".", "a.png", "--json"]).stdout)
    assert printed["results"] == [{"image": "a.png", **model_for(task, bundle).predict(PICTURE)[0].to_dict()}]
