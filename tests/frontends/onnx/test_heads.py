"""Each model gives rows that are written here, plus nothing times a convolution, so the right answer is known."""

import numpy as np
import pytest

import trtbuild
from tests.frontends.onnx.models import draw, model
from tests.support.detections import assert_same, rows
from tests.support.manual import examples
from trtbuild import InputError, VerificationError
from trtbuild.builder.frontends.onnx import images
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.heads import HEAD_FORMATS

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8)  # twice the input
# Centres and sizes in the input's pixels. The second overlaps the first.
BOXES = np.float32([[20, 12, 16, 8], [20, 12, 16, 9], [44, 20, 8, 16]])
SCORES = np.float32([[0.9, 0.01, 0.02], [0.8, 0.01, 0.02], [0.02, 0.05, 0.6]])
FIRST, SECOND, THIRD = [24, 16, 56, 32, 0.9, 0], [24, 15, 56, 33, 0.8, 0], [80, 24, 96, 56, 0.6, 2]
RELATIVE = BOXES / np.float32([64, 32, 64, 32])


def giving(outputs, opset=17, image="float[n,3,32,64] images", **metadata):
    ends = ", ".join(f"float[n,{','.join(map(str, y.shape))}] {name}" for name, y in outputs.items())
    adds = " ".join(f"{name} = Add(zeros, rows_{name})" for name in outputs)
    body = f"c = Conv({image.split()[1]}, w) g = GlobalAveragePool(c) f = Flatten(g) p = MatMul(f, nothing)"
    weights = {f"rows_{name}": np.float32(y)[None] for name, y in outputs.items()}
    text = f"({image}) => ({ends}) {{ {body} zeros = Reshape(p, column) {adds} }}"
    made = model(text, opset, nothing=np.zeros((4, 1), np.float32), column=np.int64([-1, 1, 1]), **weights)
    for key, value in metadata.items():
        made.metadata_props.add(key=key, value=str(value))
    return made


def filled(table, count=42):
    return np.pad(table, [(0, count - len(table)), (0, 0)])


def yolox_rows():
    table = np.zeros((42, 8), np.float32)
    for box, scores, (row, x, y, stride) in zip(
        BOXES, SCORES, [(10, 2, 1, 8), (33, 1, 0, 16), (41, 1, 0, 32)], strict=True
    ):
        table[row] = [*(box[:2] / stride - (x, y)), *np.log(box[2:] / stride), 0.95, *scores / 0.95]
    return table


HEADS = {
    "yolo": {"scores": filled(np.hstack([BOXES, SCORES])).T},
    "yolov5": {"y": filled(np.hstack([BOXES, np.full((3, 1), 0.95), SCORES / 0.95]))},
    "yolox": {"class_logits": yolox_rows()},
    "detr": {"logits": np.log(np.hstack([SCORES, 1 - SCORES.sum(1, keepdims=True)])), "boxes": RELATIVE},
    "rtdetr": {"a": np.log(SCORES / (1 - SCORES)), "b": RELATIVE},
}


def predicted(bundle, device="cpu", **thresholds):
    with trtbuild.load(bundle, device) as loaded:
        return rows(loaded.predict([IMAGE, IMAGE], **thresholds)[1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head", "opset"), [("yolo", 9), ("yolov5", 12), ("yolox", 11), ("detr", 11), ("rtdetr", 18)]
)
def test_each_head_gives_its_boxes_and_keeps_its_own_outputs(build, head, opset):
    bundle = build(giving(HEADS[head], opset, "float[n,3,32,64] x"), head=head, max_batch=2, verify=True)
    manifest = bundle.manifest
    assert (manifest.task, manifest.verification.status, manifest.names) == (
        "detect",
        "passed",
        ("0", "1", "2"),
    )
    older = manifest.model_dump(mode="json", exclude={"head_format"}) | {"format": 2}
    assert manifest.head_format == Manifest.model_validate(older).head_format == head
    older["options"]["head"] = "auto"  # as for a file that states its own, which none of YOLOX's does
    assert head == "yolox" or Manifest.model_validate(older).head_format == head
    assert manifest.self_check and f"as is usual for head={head}" in manifest.assumptions[0]
    expected = np.float32([FIRST, SECOND, THIRD] if "detr" in head else [FIRST, THIRD])
    for device in ("cpu", "cuda"):
        with trtbuild.load(bundle, device) as loaded:
            assert_same(rows(loaded.predict([IMAGE, IMAGE])[1]), expected)
            assert_same(rows(loaded.predict(IMAGE, classes=[2])[0]), np.float32([THIRD]))
            own = loaded.infer({"x": draw(1, 3, 32, 64)})
        assert list(own) == list(HEADS[head])
        for name, y in own.items():
            np.testing.assert_allclose(y[0], HEADS[head][name], atol=1e-5)


@pytest.mark.gpu
def test_the_manuals_new_head_format_is_one_class_and_one_entry(build, monkeypatch, tmp_path):
    centres, halves = RELATIVE[:, 1::-1], RELATIVE[:, :1:-1] / 2  # y before x
    made = giving({"y": filled(np.hstack([centres - halves, centres + halves, SCORES]))})
    with pytest.raises(InputError, match="head: 'ssd' is not one of auto"):
        build(made, head="ssd")
    module, entry = examples("development.md", "Adding a head format")
    exec(module, names := {})
    head = eval(entry, names)
    monkeypatch.setitem(HEAD_FORMATS, head.name, head)

    assert "ssd" in trtbuild.BuildOptions.model_json_schema()["properties"]["head"]["enum"]
    bundle = build(made, head="ssd", verify=True)
    manifest = bundle.manifest
    assert (manifest.task, manifest.head_format, manifest.verification.status) == ("detect", "ssd", "passed")
    assert (manifest.options.conf, manifest.options.iou, manifest.letterbox.mean) == (0.5, 0.6, (0.5,) * 3)
    for device in ("cpu", "cuda"):
        assert_same(predicted(bundle.save(tmp_path / "ssd.trt"), device), np.float32([FIRST, THIRD]))
    with pytest.raises(InputError, match=r"head=ssd gives \[batch, anchors, 4 \+ classes\]"):
        build(giving(HEADS["detr"]), head="ssd")


def test_a_rebuild_adds_a_head_keeps_it_and_can_make_it_the_only_plan(build, tmp_path):
    plain = build(giving(HEADS["yolo"], image="float[n,3,32,64] x"), shapes="x:1..2x3x32x64")
    assert (plain.manifest.task, plain.manifest.inputs[0].name) == ("tensors", "x")
    first = trtbuild.build(plain, head="yolo", names="a,b,c", iou=0.95, verify=False).save(tmp_path / "a.trt")
    again = trtbuild.build(first, nms="kernel")
    assert [y.name for y in again.manifest.outputs] == ["box_logits", "class_logits"]
    assert (again.manifest.names, again.manifest.verification.status) == (("a", "b", "c"), "passed")
    assert_same(predicted(again), np.float32([FIRST, SECOND, THIRD]))


def test_a_wrong_head_plan_fails_verification(build, monkeypatch):
    right = images.with_head
    monkeypatch.setattr(
        images,
        "with_head",
        lambda made, name, adapter, *rest: right(
            made, name, adapter.model_copy(update={"corners": True}), *rest
        ),
    )
    with pytest.raises(VerificationError, match=r"(?s)head plan disagrees.*the fault is not rounding"):
        build(giving(HEADS["yolo"]), head="yolo", verify=True)


@pytest.mark.parametrize(
    ("image", "first"),
    [
        ("float[1,3,4,4] x", "p = Identity(x)"),
        ("float16[1,3,4,4] x", "p = Cast<to=1>(x)"),
        ("float[1,4,4,3] x", "p = Transpose<perm=[0,3,1,2]>(x)"),
    ],
)
def test_a_classifier_takes_images_as_the_options_say(build, image, first):
    text = f"({image}) => (float[1,3] y) {{ {first}  y = ReduceMean<axes=[2,3], keepdims=0>(p) }}"
    options = {"channels": "bgr", "divide_by": 1, "mean": "10, 20, 30", "std": 50, "fit": "stretch"}
    bundle = build(text, head="classifier", names="blue,green,red", **options, verify=True)
    with trtbuild.load(bundle, "cpu") as loaded:
        (result,) = loaded.predict(np.full((9, 5, 3), (110, 70, 30), np.uint8))
    np.testing.assert_allclose(result.probabilities, np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum(), atol=1e-5)
    assert (result.names[0], bundle.manifest.assumptions) == ("red", ())
    assert [y.name for y in bundle.manifest.outputs] == ["y", "probabilities"]


@pytest.mark.parametrize(
    ("output", "last"),
    [("[n,1]", "Flatten(mean)"), ("[n,classes]", "Flatten(mean)"), ("[n,1,1,1]", "Relu(mean)")],
)
def test_a_classifier_with_one_logit_gives_its_sigmoid(build, output, last):
    text = f"(float[n,3,4,4] x) => (float{output} y) {{ mean = ReduceMean<axes=[1,2,3]>(x)  y = {last} }}"
    with trtbuild.load(build(text, head="classifier", mean=0, std=1, max_batch=2), "cpu") as loaded:
        (result,) = loaded.predict(np.full((4, 4, 3), 255, np.uint8))
    np.testing.assert_allclose(result.probabilities, [1 / (1 + np.exp(-1))], atol=1e-5)


def test_yolov5s_metadata_needs_no_options(build):
    bundle = build(giving(HEADS["yolov5"], stride=32, names={0: "a, b", 1: "é", 2: "c"}))
    assert bundle.manifest.names == ("a, b", "é", "c")
    assert_same(predicted(bundle), np.float32([FIRST, THIRD]))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"task": "flow", "names": {0: "a"}}, "Its task is 'flow'"),
        ({"task": "detect", "names": "__import__('os')"}, "names in its metadata cannot be read"),
        ({"task": "detect", "names": {0: "a"}, "kpt_shape": [-1]}, "Its metadata is damaged"),
        ({"task": "detect", "names": {0: "a"}}, "for 1 class names"),
    ],
)
def test_metadata_that_does_not_fit_leaves_an_engine_of_tensors_and_says_why(build, metadata, cause):
    manifest = build(giving(HEADS["yolo"], stride=32, **metadata)).manifest
    assert manifest.task == "tensors" and cause in manifest.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "detr"}, r"head=detr gives logits .* This model gives scores \[1, 7, 42\]"),
        ({"head": "classifier"}, "head=classifier gives one output"),
        ({"head": "yolo", "names": "a,b"}, "for 2 class names"),
        ({"head": "yolo", "nms": "native"}, "runs after its plan"),
        ({"head": "yolo", "std": "1,0,1"}, "std: Input should be greater than 0"),
        ({"head": "yolo", "mean": "1,2"}, "is not one number, or three"),
        ({"conf": 0.1}, "conf: this model gives raw tensors.*head=classifier"),
    ],
)
def test_options_that_do_not_fit_are_refused(build, options, message):
    with pytest.raises(InputError, match=message):
        build(giving(HEADS["yolo"]), **options)


def test_a_checkpoint_refuses_these_options(bundle):
    for options in ({"mean": 0.5}, {"fit": "pad"}):
        with pytest.raises(InputError, match="only for ONNX and PyTorch"):
            trtbuild.build(bundle, **options)
