import numpy as np
import pytest
import torch

import trtbuild
from examples.shapes.network import Conv
from tests.support import shapes
from tests.support.invented import NOISE, invented_model
from tests.support.networks import run_read_back, run_reference
from trtbuild.builder.frontends.read import read_model
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.core.bundle.options import BuildOptions


class Mystery(torch.nn.Module):
    pass


def lowered(model, **options):
    source = read_model(
        model, BuildOptions.parse({"size": (128, 192), "precision": "fp32", "nms": "none"} | options)
    )
    return for_tensorrt(source.graph, source.options).with_taps()


def refusal(model, **options):
    with pytest.raises(trtbuild.InputError) as caught:
        trtbuild.build(model, **options)
    return str(caught.value)


def test_pruned_and_edited_models_match_pytorch(tmp_path):
    model = shapes.torch_model()
    unit = model.model[4].m[0]
    unit.cv1, unit.cv2, unit.add = Conv(16, 13, 3), Conv(13, 16, 5), False
    unit.cv1.bn.running_var.fill_(1e-4)
    unit.cv2.bn.eps = 0.1
    torch.save(model.eval(), tmp_path / "a.pt")
    (found,) = run_read_back(lowered(tmp_path / "a.pt"), {"images": NOISE})
    for name, expected in zip(("box_logits", "class_logits"), model(torch.from_numpy(NOISE)), strict=True):
        np.testing.assert_allclose(found[name], expected.detach(), atol=2e-3)


def test_every_bad_weight_is_listed_at_once():
    weights = {key: value.astype(np.float32) for key, value in shapes.state_dict().items()}
    del (
        weights["model.1.conv.weight"],
        weights["model.22.cv3.0.2.bias"],
        weights["model.4.cv1.bn.running_mean"],
    )
    weights["model.3.conv.weight"] = weights["model.3.conv.weight"][:, :9]
    weights["model.5.conv.weight"] = weights["model.5.conv.weight"][:40]
    weights["model.7.bn.bias"][3] = np.nan
    weights["model.16.conv.weight"][0, 0, 0, 0] = 1e9
    weights["model.9.module.extra"] = np.ones(2, np.float32)
    lines = [line.removeprefix("  - ") for line in refusal(weights).splitlines()[1:]]
    expected = [
        "model.1.conv.weight is missing",
        "model.3.conv.weight has shape [32, 9, 3, 3], expected [32, 16, 3, 3]",
        "model.4.cv1.bn.running_mean is missing",
        "model.5.conv.weight has shape [40, 32, 3, 3], expected [48, 32, 3, 3]",
        "model.7.bn.bias contains NaN",
        "model.16.conv.weight reaches",
        "model.22.cv3.0.2.bias is missing",
        "model.9.module.extra belongs to no supported block",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


@pytest.mark.parametrize(
    "lost",
    ["model.0.", "model.4.m.0.cv2.", "model.5.", "model.9.cv1.", "model.22.cv2.1.", "model.22.cv3.0.2."],
)
def test_a_lost_block_is_named(lost):
    message = refusal({key: value for key, value in shapes.state_dict().items() if not key.startswith(lost)})
    assert all(lost in line for line in message.splitlines()[1:]), message
    assert "is missing" in message


def test_each_kind_of_unknown_block_gets_one_line_and_the_way_round(tmp_path):
    model = shapes.torch_model()
    model.model[4].m[0] = Mystery()
    convs = [module for module in model.modules() if isinstance(module, Conv)]
    for conv in convs:
        conv.act = torch.nn.Softsign()
    torch.save(model, tmp_path / "my best.pt")
    heading, *lines, advice = refusal(tmp_path / "my best.pt").splitlines()
    assert heading.startswith("This YOLOv8 model")
    assert lines == [
        f"  - model.0.act is a Softsign, which is not supported ({len(convs)} in all)",
        "  - model.4.m.0 is a Mystery, which is not supported",
    ]
    assert "`yolo export model='my best.pt' format=onnx`, then `trtbuild build 'my best.onnx'`" in advice


def test_a_known_name_with_other_children_is_refused(tmp_path):
    model = shapes.torch_model()
    model.model[2].m[0].gate = Mystery()  # no weight gives it away
    unit = model.model[4].m[0]
    unit.first = unit.cv1
    del unit.cv1
    torch.save(model, tmp_path / "a.pt")
    assert refusal(tmp_path / "a.pt").splitlines()[1:-1] == [
        "  - model.2.m.0 is a Bottleneck with gate, which is not supported",
        "  - model.4.m.0 is a Bottleneck with first and without cv1, which is not supported",
    ]


def test_other_models_are_refused(tmp_path):
    torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2)), tmp_path / "a.pt")
    assert "holds a Sequential, which is not an Ultralytics" in refusal(tmp_path / "a.pt")
    assert "match none of yolov8" in refusal({"fc.weight": np.ones((2, 2), np.float32)})
    assert "model.24.cv1.conv.weight is missing" in refusal(shapes.WEIGHTS, family="yolov8-p2")
    assert "Unknown family 'yolov3'" in refusal(shapes.WEIGHTS, family="yolov3")


@pytest.mark.parametrize(
    "key, name",
    [
        ("model.6.m.0.0.attn.qk.conv.weight", "the YOLO12 of its authors' fork"),
        ("module.model.22.savpe.cv3.weight", "YOLOE"),
        ("model.22.enc_score_head.weight", "RT-DETR"),
        ("model.24.anchors", "YOLOv5 or YOLOv7 with anchors"),
    ],
)
def test_a_relatives_state_dict_is_refused_by_name(key, name):
    assert f"is from {name} (" in refusal(shapes.state_dict() | {key: np.ones(1, np.float32)})


def remove_a_bottleneck(model):
    block = model.model[4]
    del block.m[1]
    block.cv2 = type(block.cv2)(3 * block.c, block.cv2.conv.out_channels)
    block.cv2.bn.eps = 1e-3


@pytest.mark.parametrize(
    "config, classes",
    [
        ("yolov8n.yaml", 1),
        ("yolov8s.yaml", 101),
        ("yolov8m.yaml", 10),
        ("yolov8n-p2.yaml", 80),
        ("yolov8n-p6.yaml", 3),
        ("yolov5n.yaml", 2),
        ("yolov5n-p6.yaml", 2),
        ("yolo11n.yaml", 101),
        ("yolo11m.yaml", 2),
        ("yolo26s.yaml", 2),
        ("yolo26n-p2.yaml", 2),
        ("yolo26n-p6.yaml", 2),
    ],
)
def test_scales_heads_and_class_counts_match_ultralytics(config, classes, ultralytics, tmp_path):
    model = invented_model(config, classes, edit=remove_a_bottleneck if classes == 1 else None)
    torch.save({"model": model}, tmp_path / "a.pt")
    with torch.no_grad():
        rows = model(torch.from_numpy(NOISE))[0].transpose(1, 2).numpy()
    boxes = np.concatenate([rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2], axis=2)
    assert rows[..., 4:].std(axis=1).min() > 0.005
    for weights, run in ((tmp_path / "a.pt", run_read_back), (model.state_dict(), run_reference)):
        (found,) = run(lowered(weights, head="one2many"), {"images": NOISE})
        np.testing.assert_allclose(found["bboxes"], boxes, atol=0.2)
        np.testing.assert_allclose(found["scores"], rows[..., 4:], atol=1e-3)
