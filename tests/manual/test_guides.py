"""The guides' examples run as written, and each line in "Coming from Ultralytics" equals the one beside it."""

import json
import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import pytest

import trtbuild
from examples.shapes.dataset import write_dataset
from tests.manual.commands import run_command
from tests.support import shapes, videos
from tests.support.invented import PICTURES, SIZE, invent
from tests.support.manual import DOCS, examples
from tests.support.server import Server

pytestmark = pytest.mark.models
PAGE = "from-ultralytics.md"
NAMES = ["person", "car", "triangle"]
"""Circles play people, and squares cars."""
STREET = next(videos.moving(1))
QUICK = {"verify": False, "nms": "kernel"}


def pairs(heading):
    """Ultralytics' line and ours, from each row of the table under a heading."""
    section = (DOCS / PAGE).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"(?m)^\| `(.+?)`.* \| `(.+?)` \|$", section)


EXPORT, LOAD, *CALLS, PREDICT_COMMAND, VAL_COMMAND = pairs("Export, predict, track and val")


def run(page, heading, replacing=None, **scope):
    """The variables that a heading's examples leave. `replacing` puts this test's files and server in them."""
    for block in examples(page, heading):
        for shown, local in (replacing or {}).items():
            block = block.replace(shown, local)
        assert not re.search(r"localhost|\.example", block)
        exec(block, scope)
    return scope


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    """The files that the examples name. A bundle stands in for the checkpoint, and also knows its size and classes."""
    with chdir(folder := tmp_path_factory.mktemp("guides")):
        trtbuild.build(shapes.WEIGHTS, size=shapes.SIZE, names=NAMES, verify=False).save("trained")
        Path(shutil.make_archive("best", "zip", "trained")).rename("best.pt")
        write_dataset(Path("scenes"))
        Path("data.yaml").write_text(json.dumps({"val": "scenes/images", "names": NAMES}))
        Path("photos").mkdir()
        for name in ("street.jpg", "yard.jpg", "photos/street.jpg"):
            Path(name).write_bytes(shapes.encode(STREET, "JPEG", quality=95))
        videos.write("clip.mp4", videos.moving(3))
        exec(EXPORT[1], {"trtbuild": trtbuild})
        yield folder


@pytest.fixture(scope="module")
def model(folder):
    exec(LOAD[1], scope := {"trtbuild": trtbuild})
    with scope["model"] as model:
        yield model


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, folder / "best.trt") as running, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield running


def test_the_commands_beside_ultralytics():
    assert "2 detection(s)" in run_command(PREDICT_COMMAND[1]).stdout
    assert Path("drawn/street.jpg").exists()
    assert re.search(r"(?m)^all +10 +0\.[89]\d+ +1\.0000$", run_command(VAL_COMMAND[1]).stdout)


def test_tracking_in_a_loop_of_ones_own():
    scope = run(PAGE, "Tracking")
    scope["model"].close()
    tracked = scope["tracked"]
    assert (tracked.frame, sorted(tracked.track_ids), sorted(tracked.names)) == (2, [1, 2], ["car", "person"])
    written, read = list(scope["frames"]("tracked.mp4")), list(scope["frames"]("clip.mp4"))
    assert len(written) == len(read) == 3
    x1, y1, x2, y2 = tracked.boxes[0].astype(int)
    centre = (y1 + y2) // 2, (x1 + x2) // 2
    np.testing.assert_allclose(written[2][centre], read[2][centre].astype(int), atol=20)  # not swapped


def test_counting_in_zones(capsys):
    def camera(name, *paths):
        """A person walks along each path, and a car stands in both zones."""
        frames = np.full((len(paths[0]), 480, 640, 3), (120, 170, 120), np.uint8)
        for frame, places in zip(frames, zip(*paths, strict=True), strict=True):
            cv2.rectangle(frame, (20, 330), (140, 450), videos.COLOURS[1], cv2.FILLED)
            for place in places:
                cv2.circle(frame, place, 60, videos.COLOURS[0], cv2.FILLED, cv2.LINE_AA)
        videos.write(f"{name}.mp4", frames)
        return {f"rtsp://{name}.example/main": f"{name}.mp4"}

    leaves = [(x, 120) for x in (290, 310, 330, 350)]
    enters = [(500, y) for y in (150, 170, 190, 210)]
    cameras = camera("gate", leaves) | camera("yard", enters, [(280, 380)] * 4)
    run(PAGE, "Counting in a zone, on several cameras", cameras)
    counts = re.findall(r"(\w+): (\d) now, (\d) so far", capsys.readouterr().out)
    assert [now + ever for name, now, ever in counts if name == "gate"] == ["11", "11", "01", "01"]
    assert [now + ever for name, now, ever in counts if name == "yard"] == ["11", "11", "22", "22"]


def test_their_client_on_our_server(ultralytics, server, model):
    remote = run(PAGE, "Their client, our server", {"http://localhost:8000": server.url})["model"]
    (theirs,), (ours,) = remote("scenes/images/0.jpg", device="cpu"), model.predict("scenes/images/0.jpg")
    assert sorted(theirs.names[label] for label in theirs.boxes.cls.tolist()) == sorted(ours.names) != []


@pytest.fixture(scope="module")
def both(ultralytics, folder):
    """For each task, a checkpoint in Ultralytics and in trtbuild."""
    loaded = {}
    for task in ("seg", "pose", "obb", "cls"):
        checkpoint = invent(f"yolov8n-{task}.yaml", folder)
        options = {"verify": False} if task == "cls" else QUICK
        bundle = trtbuild.build(checkpoint, size=SIZE, precision="fp32", **options)
        loaded[task] = ultralytics.YOLO(checkpoint), trtbuild.load(bundle, "cpu")
    yield loaded
    for _, ours in loaded.values():
        ours.close()


@pytest.mark.parametrize(("their_line", "our_line"), CALLS)
def test_a_call_finds_what_the_one_beside_it_finds(ultralytics, both, tmp_path, their_line, our_line):
    checkpoint, ours = both["pose"]
    theirs = ultralytics.YOLO(checkpoint.ckpt_path)  # a model that has tracked goes on tracking
    theirs.overrides |= {"device": "cpu", "imgsz": SIZE, "tracker": "bytetrack.yaml"}
    with chdir(tmp_path):
        Path("street.jpg").write_bytes(shapes.encode(PICTURES[0], "JPEG"))
        videos.write("clip.mp4", PICTURES[:1])
        (expected,) = eval(their_line, {"model": theirs, "cv2": cv2})
        (found,) = eval(our_line, {"model": ours, "cv2": cv2})
    if expected.boxes.is_track:
        assert found.track_ids.tolist() == expected.boxes.id.tolist()
    assert len(found) > 0
    np.testing.assert_allclose(found.scores, expected.boxes.conf, atol=0.002)


@pytest.mark.parametrize(("their_line", "our_line"), pairs("Results"))
def test_a_field_equals_the_one_beside_it(both, their_line, our_line):
    tasks = {"masks": "seg", "obb": "obb", "probs": "cls"}
    theirs, ours = both[tasks.get(their_line.split(".")[1], "pose")]
    Path("scene.png").write_bytes(shapes.encode(PICTURES[0]))
    (expected,) = theirs("scene.png", imgsz=SIZE, retina_masks=True, device="cpu")
    (found,) = ours.predict("scene.png")
    assert len(found) > 0
    expected = eval(their_line, {"result": expected.numpy()})
    found = eval(our_line.replace("street.jpg", "scene.png"), {"result": found})
    if "plot" in their_line:
        assert found.shape == expected.shape
    elif "masks" in their_line:
        assert (found & (expected > 0)).sum() / (found | (expected > 0)).sum() > 0.98
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(found, expected, atol=0.002 if "conf" in their_line else 0.5)
    else:
        assert found == expected


def test_python_and_results(model, monkeypatch):
    built = []
    monkeypatch.setattr(
        trtbuild, "build", lambda *x, **y: built.append((x, y)) or trtbuild.Bundle.open("best.trt")
    )
    assert sorted(run("python.md", "Python")["result"].names) == ["car", "person"]
    assert built == [(("best.pt",), {"max_batch": 8})]  # the fixture has made that very build

    result = run("tasks.md", "Thresholds", model=model)["result"]
    chosen = run("tasks.md", "Choosing rows", result=result)
    assert (len(chosen["best"]), len(chosen["wide"]), chosen["person"].names) == (1, 0, ["person"])
    saved = run("tasks.md", "Drawing and saving", result=result, trtbuild=trtbuild)
    assert saved["drawn"].shape == STREET.shape
    assert {len(saved[x]) for x in ("crops", "annotations", "detections", "copy")} == {2}
    run_command(*examples("tasks.md", "Drawing and saving", "sh"))
    assert Path("labels/street.txt").read_text().count("\n") == saved["label_file"].count("\n") == 2


def test_a_secondary_model(both, model):
    classifier = both["cls"][1]
    scope = run(
        "tasks.md", "A secondary model", {'trtbuild.load("makes.trt")': "cls"}, model=model, cls=classifier
    )
    assert len(scope["makes"]) == 1 and scope["makes"][0] in classifier.manifest.names


def test_video_and_tiles(model):
    result = run("video.md", "Video and tracking", model=model)["result"]
    assert (result.frame, result.time, sorted(result.track_ids)) == (2, pytest.approx(0.08), [1, 2])
    run_command(*examples("video.md", "Video and tracking", "sh"))
    assert Path("drawn/clip.mp4").exists()
    Path("drone.jpg").write_bytes(shapes.encode(shapes.scene(0, 640, 1000)[0], "JPEG"))
    assert len(run("tiles.md", "Small objects in large images", model=model)["result"]) > 0


def test_a_model_passes_against_itself():
    Path("new.trt").symlink_to("best.trt")
    assert "Passed" in run_command(*examples("evaluation.md", "Pass or fail", "sh")).output


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_http(server):
    def curl(line):
        local = line.replace("localhost:8000", server.url).replace("curl", "curl --noproxy '*' -s")
        return [json.loads(x) for x in subprocess.check_output(local, shell=True).splitlines()]

    command, _, shown = examples("http.md", "Predictions", "console")[0].removeprefix("$ ").partition("\n")
    (answer,), shown = curl(command), json.loads(shown)
    (found,), (expected,) = (x["results"][0]["detections"] for x in (answer, shown))
    assert (answer.keys(), found.keys(), found["name"]) == (shown.keys(), expected.keys(), "person")
    *frames, last = curl(*examples("video.md", "Over HTTP", "sh"))
    assert [len(frame["detections"]) for frame in frames] == [2, 2, 2] and last["done"]
    batch = np.zeros((1, 3, shapes.SIZE, shapes.SIZE), np.float32)
    scope = run("http.md", "Tensors", {"localhost:8000": server.url.removeprefix("http://")}, batch=batch)
    assert scope["boxes"].shape == (1, 300, 4)
