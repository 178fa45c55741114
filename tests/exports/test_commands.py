"""Both commands on the simulated device, and DeepStream's contract without DeepStream."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import trtbuild
from tests.exports import support
from tests.exports.support import invoke, stated_in
from tests.support import shapes
from trtbuild import Bundle, InputError, VerificationError
from trtbuild.builder.exports import EXPORTS, deepstream, ultralytics, writing
from trtbuild.core.files import write_new
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.ultralytics import HEAD

COMMANDS = [("export-ultralytics", "out.engine"), ("export-deepstream", "out")]
NAMES = ["a;b", "", "猫\n[property]\0"]
SQUARES = [shapes.scene(seed, 200, 200)[0] for seed in range(2)]


@pytest.fixture
def gpu(simulated):
    simulated.change(tensorrt=True)
    return simulated


@pytest.fixture
def saved(bundle, tmp_path):
    """The demo's detector as if TensorRT had built it. An export reads only its source and its manifest."""

    def save(letterbox=(), **changes):
        manifest = bundle.manifest
        changes = {"flavor": "tensorrt", "targets": ("sm89",)} | changes
        changes["letterbox"] = manifest.letterbox.model_copy(update=dict(letterbox))
        return replace(bundle, manifest=manifest.model_copy(update=changes)).save(tmp_path / "best.trt")

    return save


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_deepstream_reads_the_boxes_of_predict_after_the_advised_rebuild(gpu, tmp_path):
    options = shapes.OPTIONS | {"names": NAMES, "max_batch": 2, "input": "uint8_bgr", "conf": 0.4}
    rtx = trtbuild.build(shapes.WEIGHTS, **options, flavor="rtx", verify=False).save(tmp_path / "my best.trt")
    with pytest.raises(InputError, match="only in TensorRT-RTX, and DeepStream") as refusal:
        invoke("export-deepstream", rtx, folder := tmp_path / "out")
    rebuilt = invoke(*shlex.split(str(refusal.value).splitlines()[-1])[1:], "--no-verify").stdout.strip()
    done = invoke("export-deepstream", rebuilt, folder)

    assert names_in(folder) == ["config_infer.txt", "labels.txt", "model.engine"]
    assert done.stdout == f"{folder / 'config_infer.txt'}\n"
    config = support.nvinfer_config(folder)
    settings = config["property"]
    assert settings["parse-bbox-func-name"] == "NvDsInferParseYoloV5CustomBatchedNMSTLT"
    assert (settings["cluster-mode"], settings["batch-size"]) == ("4", "2")
    assert dict(config["class-attrs-all"]) == {"pre-cluster-threshold": "0.4", "topk": "200"}
    assert support.nvinfer_labels(folder) == [r"a\x3bb", "", r"猫\n[property]\x00"]
    for said in ("class 0 and 1 more have escapes", "max_det is that, and not 300", "pads with black"):
        assert said in done.stderr
    assert "unverified" not in done.stderr

    inputs = [support.nvinfer_input(config, image) for image in SQUARES]
    outputs = support.nvinfer_outputs(folder, [pixels for pixels, _, _ in inputs])
    with trtbuild.load(rtx, "cpu") as model:
        results = model.predict(SQUARES)
    assert {1, 2} & {label for result in results for label in result.labels}, "0 is the same as an integer"
    for index, (expected, (_, scale, offset)) in enumerate(zip(results, inputs, strict=True)):
        rows = support.parsed_rows(config, [y[index] for y in outputs])
        found, wanted = np.argsort(rows[:, 0]), np.argsort(expected.boxes[:, 0])
        assert rows[found, 5].tolist() == expected.labels[wanted].tolist()
        boxes = ((rows[found, :4] - offset) / scale).clip(0, 200)
        np.testing.assert_allclose(boxes, expected.boxes[wanted], atol=0.5)
        np.testing.assert_allclose(rows[found, 4], expected.scores[wanted], atol=0.02)

    # A wide frame that ends just above an object's foot, as a camera's does for a person near it.
    frame = SQUARES[0][: int(results[0].boxes[:, 3].max()) - 4]
    pixels, scale, offset = support.nvinfer_input(config, frame)
    rows = support.parsed_rows(config, support.nvinfer_outputs(folder, [pixels]))
    assert ((rows[:, :4] - offset) / scale)[:, 3].max() > len(frame), "no box reaches into the padding"
    assert len(support.attached_boxes(config, rows, scale, offset, frame)) == len(rows)


@pytest.mark.parametrize(
    "letterbox",
    [
        {},
        {"fit": "top_left", "channels": "BGR", "divide_by": 1, "mean": (10, 20, 30), "deviation": (57,) * 3},
        {"fit": "stretch", "antialias": False, "size": (64, 96), "mean": (0.4, 0.5, 0.6)},
    ],
)
def test_the_config_prepares_a_frame_as_the_bundle_does(bundle, tmp_path, letterbox):
    preprocess = bundle.manifest.letterbox.model_copy(update={"fill": 0, "size": (96, 128)} | letterbox)
    manifest = bundle.manifest.model_copy(update={"letterbox": preprocess})
    write_new({tmp_path / name: x for name, x in EXPORTS["deepstream"].files(manifest, b"").items()})
    frame = shapes.scene(0, 128, 256)[0]
    pixels, _, _ = support.nvinfer_input(support.nvinfer_config(tmp_path), frame)
    np.testing.assert_allclose(pixels, preprocessed([frame], preprocess)[0][0], atol=1e-5)


def test_deepstream_says_when_it_scales_frames_in_another_way(saved):
    for antialias in (True, False):
        manifest = Bundle.open(saved({"fit": "stretch", "antialias": antialias})).manifest
        assert ("antialias" in " ".join(EXPORTS["deepstream"].notes(manifest, manifest))) == antialias


@pytest.mark.parametrize(("stride", "step"), [(16, 32), (64, 64)])
def test_a_dynamic_engine_takes_every_size_that_ultralytics_pads_to(stride, step, bundle):
    """That is a checkpoint's stride, which is at least 32, and in `val()` one stride more than 640."""
    export, sizes = EXPORTS["ultralytics"], dict.fromkeys(["size", "min_size", "max_size"], (640, 640))
    changes = {
        "options": bundle.manifest.options.model_copy(update=sizes | {"rect": True}),
        "letterbox": bundle.manifest.letterbox.model_copy(update={"stride": stride}),
        "targets": ("sm89",),
    }
    manifest = bundle.manifest.model_copy(update=changes)
    assert export.rebuild_options(manifest)["max_size"] == (640 + step, 640 + step)
    assert stated_in(export.files(manifest, b"")["model.engine"])["stride"] == step
    assert "give it rect=False" in " ".join(export.notes(manifest, manifest))


def test_an_engine_file_with_edited_names(gpu, saved, tmp_path):
    done = invoke("export-ultralytics", saved(names=tuple(NAMES)), file := tmp_path / "new/best.engine")
    stated = stated_in(file.read_bytes())
    assert stated["names"] == {str(label): name for label, name in enumerate(NAMES)}
    assert (stated["task"], stated["batch"], stated["imgsz"]) == ("detect", 1, [shapes.SIZE] * 2)
    assert "args" not in stated and "one at a time" in done.stderr and "rect=False" in done.stderr
    assert (done.stdout, names_in(file.parent)) == (f"{file}\n", ["best.engine"])


@pytest.mark.parametrize(("command", "name"), COMMANDS)
def test_a_plan_with_wrong_outputs_is_not_written(gpu, saved, tmp_path, monkeypatch, command, name):
    """Only the export's own plan is wrong: its boxes are moved, or its low scores raised."""
    kind = deepstream.DeepStream if name == "out" else ultralytics.Ultralytics
    tail = kind.tail

    def wrong(self, g, manifest):
        outputs = tail(self, g, manifest)
        if name == "out":
            return outputs | {"bboxes": g.add(outputs["bboxes"], 8)}
        return {HEAD: g.binary("maximum", outputs[HEAD], 0.01)}

    monkeypatch.setattr(kind, "tail", wrong)
    with pytest.raises(VerificationError, match=f"The plan for {kind.runtime} disagrees"):
        invoke(command, saved(), tmp_path / name)
    assert names_in(tmp_path) == ["best.trt"]


@pytest.mark.parametrize(
    ("command", "changes", "reason"),
    [
        (0, {"flavor": "rtx"}, r"(?s)only in TensorRT-RTX.*trtbuild build .* --flavor tensorrt"),
        (0, {"task": "depth"}, "Its task is depth"),
        (0, {"letterbox": {"fit": "stretch"}}, "another fit"),
        (0, {}, r"(?s)builds a plan for sm89, and no GPU here is one.*trtbuild build"),
        (1, {"task": "segment", "flavor": "rtx"}, "Its task is segment, and the stock parser"),
        (1, {"letterbox": {"deviation": (0.2, 0.3, 0.3)}}, r"own std \(0.2,0.3,0.3\)"),
        (1, {"letterbox": {"fit": "proportional"}}, "Its fit is proportional"),
        (1, {"letterbox": {"fit": "stretch", "interpolation": "box"}}, "the box filter"),
        (1, {"letterbox": {"planes": 4}}, "four channels"),
    ],
)
def test_refusals(saved, tmp_path, command, changes, reason):
    command, name = COMMANDS[command]
    with pytest.raises(InputError, match=reason):
        invoke(command, saved(**changes), tmp_path / name)
    assert names_in(tmp_path) == ["best.trt"]


@pytest.mark.parametrize(
    ("export", "path", "reason"),
    [
        (writing.export_to_ultralytics, "mine.engine", "mine.engine exists"),
        (writing.export_to_ultralytics, "best.plan", r"must end in \.engine"),
        (writing.export_to_ultralytics, "best.trt/new.engine", "inside the bundle"),
        (writing.export_to_deepstream, ".", "labels.txt exists"),
        (writing.export_to_deepstream, "labels.txt/out", "labels.txt is not a folder"),
    ],
)
def test_a_bad_destination_is_refused_before_the_build(saved, tmp_path, export, path, reason):
    (tmp_path / "labels.txt").write_text("mine")
    (tmp_path / "mine.engine").symlink_to("nowhere")
    with pytest.raises(InputError, match=reason):
        export(saved(), tmp_path / path)
    assert names_in(tmp_path) == ["best.trt", "labels.txt", "mine.engine"]


def test_a_file_that_appears_during_the_build_stays_and_nothing_is_written(tmp_path):
    (tmp_path / "b").write_text("mine")
    with pytest.raises(InputError, match=r"Cannot write .*b: File exists"):
        write_new({tmp_path / name: b"new" for name in "abc"})
    assert (names_in(tmp_path), (tmp_path / "b").read_text()) == (["b"], "mine")
