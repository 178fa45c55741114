"""Every task and head against Ultralytics, through `predict`."""

import re

import numpy as np
import pytest
import torch

import trtbuild
from tests.support.graphs import document, node, read
from tests.support.invented import NOISE, PICTURES, SIZE, invent, invented_model
from tests.support.networks import assert_outputs_close, read_back_model
from tests.support.oracle import assert_results_match, oracle_results
from trtbuild.builder.passes import anchors

CONFIGS = [
    *("yolov8n-pose", "yolov8n-obb", "yolov8n-cls", "yolo11n-seg", "yolo11n-cls"),
    *("yolo26n", "yolo26n-seg", "yolo26n-pose", "yolo26n-obb"),
]
FP32 = {"precision": "fp32", "size": SIZE}


@pytest.fixture(scope="module")
def checkpoint(ultralytics, tmp_path_factory):
    folder = tmp_path_factory.mktemp("invented")
    return lambda name: path if (path := folder / f"{name}.pt").exists() else invent(f"{name}.yaml", folder)


def predictions(bundle):
    with trtbuild.load(bundle, "cpu") as model:
        return model.predict(PICTURES)


@pytest.mark.parametrize("name", CONFIGS)
def test_checkpoints_and_state_dicts_match_ultralytics(name, checkpoint):
    path = checkpoint(name)
    expected = oracle_results(path, PICTURES, imgsz=SIZE)
    bundle = trtbuild.build(path, calibration=PICTURES, max_batch=2, **FP32)
    assert bundle.manifest.verification.status == "passed"
    with read_back_model(bundle) as model:
        assert_results_match(model.predict(PICTURES), expected)
    model = torch.load(path, weights_only=False)["model"]
    for weights in (model.state_dict(), model.fuse(verbose=False).state_dict()):
        bare = trtbuild.build(weights, verify=False, **FP32)
        assert bare.manifest.options.family.startswith(name.partition("n")[0])
        assert_results_match(predictions(bare), expected)


@pytest.mark.parametrize(
    "name, options, theirs",
    [
        *((f"yolo26n-{task}", {"head": "one2one"}, {"nms": False}) for task in ("seg", "pose", "obb")),
        ("yolo26n", {"head": "one2one", "agnostic": True}, {"nms": False, "agnostic_nms": True}),
        ("yolo26n", {"head": "one2one", "max_det": 3, "max_candidates": 50}, {"nms": False, "max_det": 3}),
        ("yolov8n-obb", {"iou": 0.3, "agnostic": True}, {"iou": 0.3, "agnostic_nms": True}),
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_ultralytics(name, options, theirs, checkpoint):
    bundle = trtbuild.build(checkpoint(name), verify=False, **FP32, **options)
    expected = oracle_results(checkpoint(name), PICTURES, imgsz=SIZE, **theirs)
    with read_back_model(bundle) as model:
        assert_results_match(model.predict(PICTURES), expected)
    assert_results_match(predictions(bundle), expected)


def test_weights_that_were_fused_to_the_one_to_one_head_build_with_it(checkpoint):
    model = torch.load(checkpoint("yolo26n"), weights_only=False)["model"]
    model.end2end = True  # fusing keeps only the branches in use
    bundle = trtbuild.build(model.fuse(verbose=False).state_dict(), verify=False, **FP32)
    assert_results_match(
        predictions(bundle), oracle_results(checkpoint("yolo26n"), PICTURES, imgsz=SIZE, nms=False)
    )


def test_keypoints_without_scores(ultralytics, tmp_path):
    path = invent("yolo11n-pose.yaml", tmp_path, data_kpt_shape=(6, 2))
    bundle = trtbuild.build(path, verify=False, **FP32)
    assert bundle.manifest.outputs[4].shape == (1, 300, 6, 2)
    with read_back_model(bundle) as model:
        assert_results_match(model.predict(PICTURES), oracle_results(path, PICTURES, imgsz=SIZE))


@pytest.mark.parametrize(
    "name, nms",
    [
        ("yolo26n-seg", "auto"),
        ("yolo26n-pose", "none"),
        ("yolov8n-pose", "auto"),
        ("yolov8n-obb", "none"),
        ("yolov8n-cls", "auto"),
    ],
)
def test_dynamic_engines_hold_at_their_smallest_and_largest(name, nms, checkpoint):
    few = {} if name.endswith("cls") else {"max_det": 5}  # among hundreds, rounding swaps some ranks
    options = FP32 | few | {"min_size": (32, 64), "max_batch": 2, "nms": nms}
    bundle = trtbuild.build(checkpoint(name), verify=False, **options)
    assert bundle.manifest.batchable
    with read_back_model(bundle) as network, trtbuild.load(bundle, "cpu") as reference:
        for images in (NOISE[..., :32, :64], np.concatenate([NOISE, NOISE])):
            assert_outputs_close(*(model.infer({"images": images}) for model in (network, reference)), 5e-3)


@pytest.mark.parametrize(
    "name, extras",
    [
        ("yolo26n", {}),
        ("yolo11n-seg", {"mask_coefficients": (1, 300, 32), "prototypes": (1, 32, 32, 48)}),
        ("yolov8n-pose", {"keypoints": (1, 300, 17, 3)}),
        ("yolo26n-obb", {"angles": (1, 300)}),
    ],
)
def test_extras_follow_the_four_outputs_and_survive_a_rebuild(name, extras, checkpoint):
    first = trtbuild.build(checkpoint(name), size=64, verify=False)
    outputs = trtbuild.build(first, size=SIZE, input="uint8", verify=False).manifest.outputs
    assert [y.name for y in outputs[:4]] == ["num_dets", "bboxes", "scores", "labels"]
    assert [(y.name, y.shape) for y in outputs[4:]] == list(extras.items())
    assert {y.dtype for y in outputs[4:]} <= {"float32"}


def test_verification_sees_misplaced_keypoints(checkpoint, monkeypatch):
    def shifted(g, *arguments):
        return g.add(anchors.decode_extra(g, *arguments), 1)

    monkeypatch.setattr("trtbuild.builder.passes.detection.decode_extra", shifted)
    with pytest.raises(trtbuild.VerificationError, match="keypoints: median error"):
        trtbuild.build(checkpoint("yolov8n-pose"), calibration=PICTURES, **FP32)


def test_a_classifiers_own_normalisation_is_built_in(ultralytics, tmp_path):
    model = invented_model("yolov8n-cls.yaml")
    model.transforms = ultralytics.data.augment.classify_transforms(64, (0.1, 0.2, 0.3), (0.9, 0.8, 0.7))
    torch.save({"model": model, "train_args": {"imgsz": 64}}, path := tmp_path / "a.pt")
    bundle = trtbuild.build(path, precision="fp32", input="uint8_bgr")
    assert_results_match(predictions(bundle), oracle_results(path, PICTURES))


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("yolov8n-cls", {"conf": 0.5, "agnostic": True}, "conf, agnostic: only for detectors"),
        ("yolo26n", {"head": "one2one", "iou": 0.5}, "has no NMS. head=one2many has"),
        ("yolo26n", {"head": "one2one", "nms": "efficient"}, "needs no NMS"),
        ("yolov8n-pose", {"nms": "efficient"}, "cannot carry keypoints"),
        ("yolov8n-pose", {"head": "one2one"}, "has no one2one branches"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(name, options, message, checkpoint):
    with pytest.raises(trtbuild.InputError, match=message):
        trtbuild.build(checkpoint(name), **options)


@pytest.mark.parametrize(
    "name, lost",
    [
        ("yolo26n-seg", "model.23.proto.upsample.weight"),
        ("yolo26n-pose", "model.23.cv4_kpts.1.bias"),
        ("yolo26n", "model.10.m.0.attn.qkv.conv.weight"),
        ("yolo26n", "model.23.cv3.0.0.0.conv.weight"),
        ("yolo11n-cls", "model.10.linear.weight"),
    ],
)
def test_a_lost_weight_is_named(name, lost, checkpoint):
    weights = torch.load(checkpoint(name), weights_only=False)["model"].state_dict()
    del weights[lost]
    with pytest.raises(trtbuild.InputError) as caught:
        trtbuild.build(weights)
    assert str(caught.value).splitlines()[1:] == [f"  - {lost} is missing"]


def weights_without(path, lost):
    weights = torch.load(path, weights_only=False)["model"].state_dict()
    return {key: tensor for key, tensor in weights.items() if not key.startswith(lost)}


@pytest.mark.parametrize("lost", ["model.6.m.0.m.0.", "model.10.m.0.", "model.22.m.0.0.", "model.22.m.0.1."])
def test_a_lost_unit_that_changes_no_width_is_named(lost, checkpoint):
    with pytest.raises(trtbuild.InputError, match="is missing") as caught:
        trtbuild.build(weights_without(checkpoint("yolo26n"), lost))
    assert all(lost in line for line in str(caught.value).splitlines()[1:]), caught.value


def test_a_segmenter_that_lost_its_prototypes_is_remarked_on(checkpoint):
    source = read(weights_without(checkpoint("yolo11n-seg"), "model.23.proto."))
    assert "apart from proto" in source.assumptions[-1]


@pytest.mark.parametrize("lost", ["nothing", "model.23.one2one_"])
def test_graph_json_knows_yolo26s_angles(lost, checkpoint):
    layers = [
        node("Conv", "x", "a", prefix="model.0", stride=2),
        node("Conv", "a", "b", prefix="model.1", stride=2),
        node("C3k2", "b", "c", prefix="model.2"),
        node("Detect", "c", "bboxes scores angles", prefix="model.23"),
    ]
    other_levels = re.compile(r"model\.23\.\w+\.[12]\.")
    weights = {
        k: v for k, v in weights_without(checkpoint("yolo26n-obb"), lost).items() if not other_levels.match(k)
    }
    graph = read(document({"x": [1, 3, 32, 32]}, *layers), weights).graph
    assert [n.attrs["direct"] for n in graph.nodes if n.op == "decode"] == [True]
