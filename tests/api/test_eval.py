"""`trtbuild eval`, on the demo's detector. It runs in this process, which has torch imported already."""

import json
import shlex
from dataclasses import replace

import pytest
from PIL import Image
from typer.testing import CliRunner

import trtbuild
from examples.shapes.drawing import NAMES
from tests.support import shapes
from trtbuild_api.cli import app

SCENES = [shapes.scene(seed) for seed in range(6)]
BUNDLE = "it's a model.trt"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, bundle, monkeypatch):
    """The same labels as YOLO files, and as COCO JSON with other ids."""
    monkeypatch.chdir(tmp_path)
    bundle.save(tmp_path / BUNDLE)
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    images, annotations = [], []
    for index, (picture, boxes, labels) in enumerate(SCENES):
        height, width, _ = picture.shape
        (tmp_path / f"images/{index}.png").write_bytes(shapes.encode(picture))
        images.append({"id": index, "file_name": f"{index}.png", "height": height, "width": width})
        lines = []
        for (left, top, right, bottom), label in zip(boxes.tolist(), labels.tolist(), strict=True):
            w, h = right - left, bottom - top
            lines.append(
                f"{label} {(left + w / 2) / width} {(top + h / 2) / height} {w / width} {h / height}"
            )
            annotations.append({"image_id": index, "category_id": 9 - label, "bbox": [left, top, w, h]})
        (tmp_path / f"labels/{index}.txt").write_text("\n".join(lines))
    categories = [{"id": 9 - label, "name": name} for label, name in enumerate(NAMES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "coco.json").write_text(json.dumps(document))
    return tmp_path


def test_yolo_and_coco_labels_give_the_same_table_json_and_plot(folder):
    report = json.loads(run("eval", BUNDLE, "coco.json", "--json").stdout)
    box = report["metrics"]["box"]
    assert (report["device"], report["images"]) == ("cpu", 6)
    assert box["objects"] == sum(len(labels) for _, _, labels in SCENES)
    assert 0.7 < box["map50_95"] <= box["map50"] > 0.95

    done = run("eval", BUNDLE, ".", "--plot", "plots/curves.png")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert done.exit_code == 0
    for name, x in [("all", box), *zip(NAMES, box["classes"], strict=True)]:
        assert [name, str(x["objects"]), f"{x['map50_95']:.4f}", f"{x['map50']:.4f}"] in rows
    assert "reference executor" in done.stdout
    assert "6 of 6 images" in done.stderr
    with Image.open(folder / "plots/curves.png") as plot:
        assert (31, 119, 180) in {colour for _, colour in plot.convert("RGB").getcolors(1 << 20)}


def test_the_printed_rebuild_command_runs_and_ends_the_warning(folder, bundle):
    assert "Warning" not in run("eval", BUNDLE, ".").stderr
    trtbuild.Bundle(bundle.manifest, bundle.plan, bundle.source).save(BUNDLE)
    (command,) = (line for line in run("eval", BUNDLE, ".").stderr.splitlines() if "trtbuild build" in line)
    rebuilt = run(*shlex.split(command)[1:], "--no-verify").stdout.strip()
    assert trtbuild.Bundle.open(rebuilt).head_plan
    done = run("eval", rebuilt, ".")
    assert done.exit_code == 0
    assert "Warning" not in done.stderr


def test_pictures_that_cannot_be_scored_are_reported_and_the_rest_still_count(folder):
    (folder / "images/0.png").write_bytes(b"text")
    (folder / "images/1.png").write_bytes(shapes.encode(SCENES[1][0][:100]))
    done = run("eval", BUNDLE, "coco.json", "--json")
    assert (done.exit_code, json.loads(done.stdout)["images"]) == (1, 4)
    assert "0.png is not an image" in done.stderr
    assert "1.png is 260x100 when upright, and its labels are for 260x200" in done.stderr


def test_labels_with_no_image_are_reported_and_strict_counts_them(folder):
    (folder / "images/0.png").unlink()
    lenient, strict = (json.loads(run("eval", BUNDLE, ".", "--json", *x).stdout) for x in ([], ["--strict"]))
    assert "There is no image for 0.txt" in lenient["notes"][-1]
    assert strict["metrics"]["box"]["objects"] - lenient["metrics"]["box"]["objects"] == len(SCENES[0][2])
    assert strict["metrics"]["box"]["map50"] < 0.95 < lenient["metrics"]["box"]["map50"]


def box_map(*flags):
    return json.loads(run("eval", BUNDLE, ".", "--json", *flags).stdout)["metrics"]["box"]["map50_95"]


def test_thresholds_need_no_rebuild(folder):
    assert box_map() == box_map("--conf", 0.001) > max(box_map("--conf", 0.999), box_map("--max-det", 1))


def test_the_exit_status_says_whether_the_minimum_was_reached(folder):
    passed, failed = (run("eval", BUNDLE, ".", "--min-map", least) for least in (0.5, 0.999))
    assert (passed.exit_code, passed.stdout.splitlines()[-1]) == (0, "Passed.")
    assert (failed.exit_code, "under the minimum of 0.999" in failed.stdout) == (3, True)


def test_a_model_that_lost_a_class_fails_against_the_old_one(folder, bundle):
    names = ("other", *NAMES[1:], "spare")
    replace(bundle, manifest=bundle.manifest.model_copy(update={"names": names})).save("new.trt")
    compare = ("eval", "new.trt", "coco.json", "--against", BUNDLE)
    done = run(*compare, "--json", "--max-drop", 1)
    gate = json.loads(done.stdout)["gate"]
    assert (done.exit_code, gate["passed"]) == (3, False)
    assert [x["name"] for x in gate["classes"] if x["score"] != x["baseline"]] == [NAMES[0]]
    assert [f"of {NAMES[0]} fell" in why for why in gate["failures"]] == [True]
    assert "Failed: mAP50-95 of all classes fell" in run(*compare, "--max-class-drop", 1).stdout
    assert run("eval", BUNDLE, "coco.json", "--against", "new.trt").exit_code == 0


def test_a_model_that_reports_nothing_at_its_conf_fails(folder, bundle):
    options = bundle.manifest.options.model_copy(update={"conf": 0.9999})
    replace(bundle, manifest=bundle.manifest.model_copy(update={"options": options})).save("new.trt")
    done = run("eval", "new.trt", ".", "--against", BUNDLE, "--json")
    gate = json.loads(done.stdout)["gate"]
    assert (done.exit_code, gate["score"]) == (3, gate["baseline"])
    assert "above each model's conf, mAP50-95 of all classes fell" in gate["failures"][0]


def test_bundles_are_compared_only_at_one_conf(folder, bundle):
    trtbuild.Bundle(bundle.manifest, bundle.plan, bundle.source).save("old.trt")
    with pytest.raises(trtbuild.InputError, match=r"old\.trt drops.*Add --conf 0\.25"):
        run("eval", BUNDLE, ".", "--against", "old.trt")
    assert run("eval", BUNDLE, ".", "--against", "old.trt", "--conf", 0.25).exit_code == 0


def test_predict_takes_thresholds(folder):
    def names(*flags):
        (result,) = json.loads(run("predict", BUNDLE, "images/0.png", "--json", *flags).stdout)["results"]
        return [x["name"] for x in result["detections"]]

    usual = names()
    assert min(len(names("--conf", 0.0001)), len(names("--iou", 1))) > len(usual) > 1
    assert names("--max-det", 1, "--agnostic") == usual[:1]
    assert set(names("--conf", 0, "--classes", f"{NAMES[0]}, 2")) == {NAMES[0], NAMES[2]}


def test_a_plot_cannot_be_any_file(folder):
    with pytest.raises(trtbuild.InputError, match=r"ends in \.png"):
        run("eval", BUNDLE, ".", "--plot", "coco.json")
