import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
from tests.support.server import cli
from trtbuild_api.cli import app
from trtbuild_api.output import one_line, say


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


def test_predict_spares_the_files_beside_its_input_and_replaces_its_own_elsewhere(folder, tmp_path):
    (tmp_path / "a.png").write_bytes(shapes.encode(shapes.scene(0)[0]))
    (tmp_path / "drawn").mkdir()
    for name in ("a.jpg", "a-2.jpg", "drawn/a.jpg"):
        (tmp_path / name).write_bytes(b"there before")
    for target in (".", "drawn"):
        done = CliRunner().invoke(
            app,
            ["predict", *map(str, [folder / "shapes.trt", tmp_path / "a.png", "--save", tmp_path / target])],
        )
        assert done.exit_code == 0, done.output
    assert (tmp_path / "a.jpg").read_bytes() == (tmp_path / "a-2.jpg").read_bytes() == b"there before"
    assert (tmp_path / "a-3.jpg").read_bytes() == (tmp_path / "drawn/a.jpg").read_bytes() != b"there before"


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
