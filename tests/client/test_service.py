"""The client against a real server."""

import asyncio
import functools
import importlib.metadata
import io
import json
import os
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

import trtbuild
import trtbuild_client as tc
from examples.shapes.drawing import NAMES
from tests.support import shapes
from tests.support.manual import examples
from tests.support.server import Server
from trtbuild_client import catalog

ROOT = Path(__file__).parents[2]
KEY = "a-key-for-the-client-tests"
OPTIONS = {"size": (shapes.SIZE, shapes.SIZE), "names": NAMES, "verify": False, "nms": "auto"}
SCENE = shapes.scene(1)[0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("client"), api_keys=KEY, max_frame_mb=1, max_upload_mb=64) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with tc.Client(server.url, KEY, trust_env=False) as client:
        client.steps = []
        client.first = client.build(
            shapes.WEIGHTS, name="first", tags=["a", "b=1"], progress=client.steps.append, **OPTIONS
        )
        yield client


@pytest.fixture(scope="module")
def files(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("images", "labels"):
        (folder / "val" / name).mkdir(parents=True)
    (folder / "val/data.yaml").write_text(json.dumps({"val": "images", "names": list(NAMES)}))
    for seed in range(3):
        image, boxes, labels = shapes.scene(seed, 200, 200)
        rows = zip(labels.tolist(), (boxes / 200).tolist(), strict=True)
        lines = [f"{k} {(a + c) / 2} {(b + d) / 2} {c - a} {d - b}" for k, (a, b, c, d) in rows]
        (folder / f"val/images/{seed}.png").write_bytes(shapes.encode(image))
        (folder / f"val/labels/{seed}.txt").write_text("\n".join(lines))
    (folder / "street.jpg").write_bytes(shapes.encode(SCENE, "JPEG"))
    (folder / "blank.png").write_bytes(shapes.encode(np.full((64, 64, 3), 114, np.uint8)))
    with av.open(folder / "clip.mp4", "w") as container:
        video = container.add_stream("mpeg4", rate=10, width=260, height=200, bit_rate=4_000_000)
        for frame in [*(av.VideoFrame.from_ndarray(SCENE, "rgb24") for _ in range(4)), None]:
            container.mux(video.encode(frame))
    client.download_bundle(
        "first", folder / "best.pt"
    )  # a bundle knows its size and classes, as a checkpoint does
    return folder


@pytest.fixture(scope="module")
def local(files):
    with trtbuild.load(files / "best.pt", "cpu") as model:
        yield model


@pytest.fixture
def environment(server, files, monkeypatch):
    monkeypatch.chdir(files)
    for name, value in {"TRTBUILD_URL": server.url, "TRTBUILD_API_KEY": KEY, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)


def test_a_build_reports_its_upload_and_then_its_stages(client):
    assert (client.first.status, client.first.tags) == ("succeeded", ["a", "b=1"])
    assert client.get_engine("first").manifest.names == tuple(NAMES)
    upload = [step.fraction for step in client.steps if step.message == "Uploading shapes.safetensors"]
    assert upload == sorted(upload) and upload[0] < upload[-1] == 1
    assert len(client.steps) > len(upload)
    assert client.get_build(client.first.id) == client.first


@pytest.mark.parametrize(
    "keywords", [{}, {"conf": 0.01, "iou": 0.9, "max_det": 4, "agnostic": True}, {"classes": [0, NAMES[1]]}]
)
def test_predictions_are_the_librarys(client, local, keywords):
    expected = local.predict([SCENE], **keywords)[0]
    results = client.predict("first", [SCENE, Image.fromarray(SCENE), shapes.encode(SCENE)], **keywords)
    assert len(results) == 3 and len(expected)
    for result in results:
        assert (result.names, result.engine_id) == (expected.names, client.first.engine_ids[0])
        np.testing.assert_allclose(result.boxes, expected.boxes, atol=0.01)


def test_an_open_file_or_a_record_is_refused_by_its_type(client, local, files):
    with (files / "street.jpg").open("rb") as file:
        with pytest.raises(TypeError, match="not BufferedReader"):
            client.predict("first", file)
        with pytest.raises(trtbuild.InputError, match="is a BufferedReader"):
            local.predict(file)
    with pytest.raises(TypeError, match="as text, not a Build"):
        client.predict(client.first, SCENE)


def test_names_come_from_a_utf16_file_and_never_from_yamls_lines(client, tmp_path):
    (file := tmp_path / "classes.txt").write_text("# Ours\nä\nb\nc\n", "utf-16")
    build = client.build(shapes.WEIGHTS, **OPTIONS | {"names": file})
    assert client.get_engine(build.engine_ids[0]).manifest.names == ("ä", "b", "c")
    file.write_text("train: a\nval: b\nnames: [x, y, z]\n")
    with pytest.raises(tc.InputError, match="are YAML"):
        client.build(shapes.WEIGHTS, **OPTIONS | {"names": file})


def test_tiles_are_the_librarys(client, local):
    expected = local.predict([SCENE], tile=160, overlap=0.3)[0]
    result = client.predict("first", SCENE, tile=(160, 160), overlap=0.3, size=(160, 160))[0]
    np.testing.assert_allclose(result.boxes, expected.boxes, atol=0.01)


def test_a_pillow_image_keeps_its_orientation(client):
    (exif := Image.Exif())[0x0112] = 6
    result = client.predict("first", Image.open(io.BytesIO(shapes.encode(SCENE, "JPEG", exif=exif))))[0]
    assert (result.width, result.height) == SCENE.shape[:2]


def test_tensors_go_as_they_are_whatever_their_layout(client):
    image = shapes.scene(1, 160, 160)[0]
    name = client.get_engine("first").manifest.inputs[0].name
    strided = (image / 255).astype(">f4").transpose(2, 0, 1)[None]
    outputs, expected = client.infer("first", {name: strided}), client.predict("first", image)[0]
    assert outputs["num_dets"].item() == len(expected) > 0
    np.testing.assert_allclose(outputs["scores"][0, : len(expected)], expected.scores, atol=1e-3)
    assert list(client.infer("first", {name: strided}, outputs="labels")) == ["labels"]
    with pytest.raises(tc.InputError, match="FP64"):
        client.infer("first", {name: strided.astype(float)})


def test_a_plan_is_the_bundles(client, files, tmp_path):
    with zipfile.ZipFile(files / "best.pt") as archive:
        stored = {Path(name).name: archive.read(name) for name in archive.namelist()}
    for name in ("model.engine", "head.engine"):
        assert client.download_plan("first", tmp_path / "new" / name, file=name).read_bytes() == stored[name]
    assert len(list((tmp_path / "new").iterdir())) == 2


def test_refusals_are_typed(server, client):
    with pytest.raises(tc.NotFoundError) as caught:
        client.get_engine("a?b#c")
    assert "a?b#c" in caught.value.detail and caught.value.request_id
    with pytest.raises(tc.InputError, match="did you mean max_batch"):
        client.build(shapes.WEIGHTS, max_batc=2)
    with pytest.raises(tc.InputError, match="max_batch"):
        client.rebuild("first", max_batch=0)
    with pytest.raises(tc.NotFoundError, match="absent"):
        client.upgrade("absent")
    with pytest.raises(tc.LimitError, match="MAX_UPLOAD_MB"):
        client.build(bytes(65 << 20))
    with pytest.raises(tc.ConflictError):
        client.rollback("first")
    with tc.Client(server.url, "wrong", trust_env=False) as stranger, pytest.raises(tc.AccessError):
        stranger.build(bytes(6 << 20))


def test_names_and_lists_page(client, monkeypatch):
    monkeypatch.setattr(catalog, "_PAGE_SIZE", 1)
    again = client.build(shapes.WEIGHTS, name="paged", tags="a", **OPTIONS)
    assert again.cached and client.move("paged", client.first.id).previous_build_id == again.id
    assert [move.build_id for move in client.history("paged")] == [client.first.id, again.id]
    assert [build.id for build in client.builds(tags="a")] == [again.id, client.first.id]
    assert [build.id for build in client.builds(tags=["a", "b=1"])] == [client.first.id]
    assert [engine.id for engine in client.engines(name="paged")] == again.engine_ids
    assert {"first", "paged"} <= {name.name for name in client.names()}
    for stale in (
        functools.partial(client.move, "paged", again),
        functools.partial(client.rollback, "paged"),
        functools.partial(client.build, shapes.WEIGHTS, name="paged", **OPTIONS),
    ):
        with pytest.raises(tc.ConflictError, match=f"is at {client.first.id}"):
            stale(expected_build_id=again.id)
    assert client.rollback("paged", expected_build_id=client.first.id).build_id == again.id
    assert client.protect("paged").protected and client.get_name("paged").protected
    with pytest.raises(tc.ConflictError, match="protected"):
        client.delete_name("paged")
    client.delete_name("paged", force=True)


def test_a_cancelled_job_raises(client, files):
    job = client.evaluate("first", files / "val", wait=False)
    assert client.cancel(job).status == "cancelled"
    with pytest.raises(tc.JobError, match="cancelled") as caught:
        client.wait(job)
    assert [caught.value.job] == list(client.evaluations("first", status="cancelled"))


def test_a_video_gives_every_frame(client, files):
    results = list(client.video("first", files / "clip.mp4", track=True))
    assert [(result.frame, result.time) for result in results] == [(n, n / 10) for n in range(4)]
    assert len(results[-1]) and (results[-1].track_ids >= 0).all()
    with pytest.raises(tc.InputError):
        list(client.video("first", b"not a video"))


def test_a_stream_outlives_a_bad_frame(client):
    with client.stream("first") as stream:
        for frame in (SCENE, b"not an image", SCENE):
            stream.send(frame)
        assert stream.receive().frame == 0
        with pytest.raises(tc.InputError):
            stream.receive()
        assert (stream.receive().frame, stream.outstanding) == (2, 0)
        assert len(stream.predict(SCENE).track_ids) > 0
        with pytest.raises(tc.LimitError, match="MAX_FRAME_MB"):
            stream.predict(bytes((1 << 20) + 1))
    with pytest.raises(tc.NotFoundError), client.stream("absent"):
        pass


def test_the_async_client_streams_video_and_frames(server, client, files):
    async def main():
        async with tc.AsyncClient(server.url, KEY, trust_env=False) as other:
            frames = [result.frame async for result in other.video("first", files / "clip.mp4")]
            async with other.stream("first", track=False) as stream:
                return frames, await stream.predict(SCENE)

    frames, result = asyncio.run(main())
    assert frames == [0, 1, 2, 3] and result.track_ids is None
    np.testing.assert_allclose(result.boxes, client.predict("first", SCENE)[0].boxes, atol=0.01)


def python_with_only_the_client(folder):
    """A clean environment, with links to the client and to what its pyproject.toml asks for."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    (site / "trtbuild_client").symlink_to(ROOT / "client/trtbuild_client")
    wanted = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in map(Requirement, wanted):  # it grows
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            package = importlib.metadata.distribution(requirement.name)
            assert requirement.specifier.contains(package.version)
            wanted += package.requires or []
            for top in {file.parts[0] for file in package.files} - {"..", *os.listdir(site)}:  # noqa: PTH208
                (site / top).symlink_to(package.locate_file(top))
    return [folder / "bin" / Path(sys.executable).name, "-I"]


@pytest.mark.models
def test_the_example_promotes_rolls_back_and_prunes(client, environment, tmp_path):
    python = python_with_only_the_client(tmp_path / "venv")
    absent = "from importlib.util import find_spec as f; assert not any(map(f, ['trtbuild', 'torch', 'cv2']))"
    subprocess.run([*python, "-c", absent], check=True)

    def promote(*arguments):
        command = [*python, ROOT / "examples/promote.py", shapes.WEIGHTS, "val", "--name=shop", *arguments]
        command += ["--option=size=160", f"--option=names={','.join(NAMES)}", "--option=verify=false"]
        done = subprocess.run([*command, "--option=nms=auto"], capture_output=True, text=True, timeout=300)
        assert not done.stderr
        return done.returncode, done.stdout

    status, said = promote("--check=street.jpg")
    assert status == 0 and (live := client.get_name("shop")).protected and f"Promoted {live.build_id}" in said
    spare = client.build(shapes.WEIGHTS, **OPTIONS)
    status, said = promote("--check=blank.png", "--keep=0")
    assert status == 3 and f"Rolled shop back to {live.build_id}" in said
    assert re.search(r"box\.map50_95 is \d\.\d{4}, and \d\.\d{4} for shop", said)
    assert next(iter(client.evaluations())).score.metrics["box"].map50 > 0.9
    assert [move.cause for move in client.history("shop")] == ["rollback", "put", "put"]
    assert len({evaluation.dataset_sha256 for evaluation in client.evaluations()}) == 1
    with pytest.raises(tc.NotFoundError):
        client.get_build(spare.id)


@pytest.mark.models
def test_the_manual(environment):
    scope = {}
    for heading in ("Build and predict", "Results", "Async", "Video"):
        for block in examples("client.md", heading):
            exec(block, scope)
    with scope["client"] as client:
        assert client.get_name("live").build_id == scope["build"].id
    assert scope["result"].frame == 3 and scope["candidate"].status == "succeeded"
