import io
import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
from typer.testing import CliRunner

import trtbuild
from tests.support import shapes, videos
from tests.support.detections import assert_finds, json_rows
from tests.support.server import cli
from trtbuild.core.plots import check_plot_path, save_figure
from trtbuild_api.cli import app
from trtbuild_api.output import describe_device, one_line, say


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    done = cli(
        "build",
        shapes.WEIGHTS,
        "--size",
        160,
        "--names",
        "a,[bold]b,\x1b[2Jc",
        "--no-verify",
        "--max-batch",
        2,
        cwd=folder,
    )
    assert (done.returncode, done.stdout) == (0, "shapes.trt\n"), done.stderr
    (folder / "scene.jpg").write_bytes(shapes.encode(shapes.scene(0)[0], "JPEG", quality=95))
    return folder


def test_predict_goes_on_after_a_bad_image_and_never_overwrites_an_input(folder):
    (folder / "bad.jpg").write_bytes(b"text")
    original = (folder / "scene.jpg").read_bytes()
    done = cli("predict", "shapes.trt", "bad.jpg", "scene.jpg", "--json", "--save", ".", cwd=folder)
    assert done.returncode == 1
    assert "bad.jpg is not an image" in done.stderr
    assert "reference executor" in done.stderr
    assert_finds(json_rows(json.loads(done.stdout)["results"][0]), *shapes.scene(0)[1:])
    assert (folder / "scene.jpg").read_bytes() == original != (folder / "scene-2.jpg").read_bytes()


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.mark.parametrize("target", [".", "out", "../out"])
def test_predict_saves_the_same_files_each_time_and_spares_the_users(folder, tmp_path, target):
    photos, scene = tmp_path / "photos", (folder / "scene.jpg").read_bytes()
    for path in (photos / "a.jpg", photos / target / "a.jpg", photos / target / "a/a-0.jpg"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(scene)
    before, after = contents(tmp_path), []
    for _ in range(3):
        done = run(
            "predict",
            folder / "shapes.trt",
            photos,
            "--save",
            photos / target,
            "--save-crops",
            photos / target,
        )
        assert done.exit_code == 0, done.output
        after.append(contents(tmp_path))
    assert after[0] == after[1] == after[2] and before.items() < after[0].items()
    assert (photos / target / "a-2.jpg").read_bytes() != scene
    assert ("that an earlier run saved, which are left out" in done.stderr) == (target != "../out")


def test_labels_and_plots_replace_no_file_of_the_users(folder, tmp_path):
    for name in ("labels.json", "photo.png"):
        (tmp_path / name).write_bytes(b"mine")
    done = run(
        "predict", folder / "shapes.trt", folder / "scene.jpg", "--save-coco", tmp_path / "labels.json"
    )
    assert "labels.json exists, and labels are never replaced" in str(done.exception)
    for command in (["inspect", folder / "shapes.trt"], ["eval", folder / "shapes.trt", tmp_path]):
        assert "is not an earlier plot" in str(run(*command, "--plot", tmp_path / "photo.png").exception)
    assert set(contents(tmp_path).values()) == {b"mine"}


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf", ".jpg"])
def test_a_plot_may_replace_an_earlier_one(tmp_path, suffix):
    from matplotlib.figure import Figure

    save_figure(Figure((1, 1)), path := tmp_path / f"a{suffix}")
    assert check_plot_path(path) is None and path.stat().st_size


@pytest.mark.parametrize("degrees", [0, 90])
def test_a_saved_video_keeps_the_shape_of_its_pixels_and_replaces_only_its_own(folder, tmp_path, degrees):
    wide = Fraction(4, 3)
    clip = videos.write(tmp_path / "a.mp4", videos.moving(2), turn=(degrees, 0, 0), sample_aspect_ratio=wide)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.mp4").write_bytes(b"mine")
    for _ in range(2):
        assert run("predict", folder / "shapes.trt", clip, "--save", tmp_path / "out").exit_code == 0
    saved = contents(tmp_path / "out")
    assert sorted(saved) == ["a-2.mp4", "a.mp4"] and saved["a.mp4"] == b"mine"
    with av.open(str(tmp_path / "out/a-2.mp4")) as container:
        assert container.streams.video[0].sample_aspect_ratio == (1 / wide if degrees else wide)


def test_predict_tries_a_camera_for_as_long_as_it_is_told(folder):
    done = run("predict", folder / "shapes.trt", 987, "--reconnect", 0.1)
    assert done.exit_code == 1 and "not back in 0.1 seconds" in done.stderr


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("build a.pt --imgsz 320", "Use --size."),
        ("build a.pt --half", "Use --precision fp16."),
        ("build a.pt --batch=8", "Use --max-batch."),
        ("build a.pt int8=True", "Use --precision int8."),
        ("build a.pt format=engine", "leave it out"),
        ("predict a b --half", "Use --precision fp16 when you build the engine."),
        ("predict a b --json conf=0.5", "Use --conf."),
        ("predict a b --save-txt", "Use --save-yolo."),
        ("predict a source=b", "Give it with no name"),
        ("eval a b --batch 4", "Use --max-batch when you build the engine."),
        ("eval a b --plots", "Use --plot."),
        ("bench a --batch-size 4", "Use --batch."),
        ("inspect a --imgsz 320", "Use --size."),
        ("serve --imgsz 320", "Use --size when you build the engine."),
    ],
)
def test_ultralytics_arguments_are_answered_with_ours(command, advice):
    done = run(*command.split())
    assert done.exit_code == 2 and advice in done.stderr


def test_ultralytics_keywords_are_answered_with_ours(folder):
    with pytest.raises(trtbuild.InputError, match=r"(?s)Use size\..*Use precision=fp16\..*Use max_batch\."):
        trtbuild.build(shapes.WEIGHTS, imgsz=320, half=True, batch=2)
    with trtbuild.load(folder / "shapes.trt") as model:
        for call in (model.predict, model.stream):
            with pytest.raises(TypeError, match=r"no keyword 'imgsz'\. Use size\."):
                call([], imgsz=320)


def test_ultralytics_attributes_are_answered_with_ours(folder, tmp_path):
    with trtbuild.load(folder / "shapes.trt") as model:
        (result,) = model.predict(folder / "scene.jpg")
        for owner, theirs, advice in [
            (model, "names", "Use model.manifest.names"),
            (model, "track", "Use model.stream"),
            (result, "plot", "Use result.draw"),
            (result, "other", "^'Result' object has no attribute 'other'$"),
        ]:
            with pytest.raises(AttributeError, match=advice):
                getattr(owner, theirs)
        for name in ("clip.mp4", "clip.mkv"):
            with pytest.raises(trtbuild.InputError, match=r"For a video, use model\.stream"):
                model.predict(videos.write(tmp_path / name, videos.moving(1)))


def test_what_ran_on_the_cpu_is_named_truly(folder):
    manifest = trtbuild.Bundle.open(folder / "shapes.trt").manifest
    assert "FP32 reference executor" in describe_device("cpu", manifest)
    onnx = SimpleNamespace(options=manifest.options, is_onnx=True)
    assert "(ONNX Runtime on" in describe_device("cpu", onnx)
    assert "reference executor or ONNX Runtime" in describe_device("cpu")


def test_predict_names_the_videos_in_a_folder_and_saves_only_into_one(folder, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"kept")
    (tmp_path / "scene.jpg").write_bytes((folder / "scene.jpg").read_bytes())
    done = cli("predict", folder / "shapes.trt", ".", "--save", "clip.mp4", cwd=tmp_path)
    assert "has 1 video(s), which are left out. To run one, name it: clip.mp4" in done.stderr
    assert (done.returncode, "clip.mp4 is a file. Give a folder" in done.stderr) == (1, True)


def test_inspect_keeps_names_as_text(folder):
    shown = cli("inspect", folder / "shapes.trt").stdout
    assert "images float32 [1..2, 3, 160, 160]" in shown
    assert r"a, [bold]b, \x1b[2Jc" in shown
    assert (
        json.loads(cli("inspect", folder / "shapes.trt", "--json").stdout)["verification"]["status"]
        == "skipped"
    )


def test_bench(folder):
    report = json.loads(cli("bench", folder / "shapes.trt", "--batch", 2, "--runs", 2, "--json").stdout)
    assert (report["device"], list(report["stages"])) == ("cpu", ["infer", "predict"])


def test_doctor_builds_and_says_what_is_missing():
    done = cli("doctor")
    assert "rtx made a plan" in done.stdout
    assert "absent  run" in done.stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["build", "missing.pt"], "No such file"),
        (["build", shapes.WEIGHTS, "--size", "1080"], "1056 or 1088"),
        (["build", shapes.WEIGHTS, "--conf", "high"], "conf: "),
        (["predict", ".", "a.jpg"], "not a bundle"),
        (["inspect", "missing"], "does not exist"),
        (["serve", "--port", "0", "--device", "cuda", "--data-dir", "d"], "NVIDIA driver"),
    ],
    ids=str,
)
def test_errors_have_no_traceback_and_write_nothing(arguments, message, tmp_path):
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_demo(tmp_path):
    command = [sys.executable, "-m", "examples.demo", "--output", tmp_path / "drawn.jpg"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "verification passed" in done.stdout, done.stderr
    assert all(name in done.stdout for name in shapes.NAMES)
    assert (tmp_path / "drawn.jpg").exists()


def test_names_stay_on_their_line_in_any_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    say(one_line("café\nforged"))
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\\nforged\n"
