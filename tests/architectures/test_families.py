"""The smallest of each family, and what people change in them, against Ultralytics."""

import json

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import trtbuild
from tests.support import families
from tests.support.detections import rows
from tests.support.families import assert_close, create, expected_outputs, read, run_both
from tests.support.networks import network_of, read_back_model, run_reference
from tests.support.oracle import assert_results_match, oracle_results
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.stages import prepare

pytestmark = pytest.mark.models
BATCH = families.images()[:1]


def check(model, folder, batch=BATCH, saved=None):
    expected = expected_outputs(model, batch[:, :1] if model.yaml["channels"] == 1 else batch)
    torch.save(saved or {"model": model}, folder / "a.pt")
    source = read(folder / "a.pt", model.task)
    for found in run_both(source, batch):
        assert_close(found, expected)
    return source


@pytest.mark.parametrize(
    "name",
    [
        "yolov3-tiny",
        "yolov6",
        "yolov8-ghost",
        "yolo11-cls-resnet18",
        "yolov8-rtdetr",
        "yolov8-world",
        "yoloe-26-seg",
    ],
)
def test_a_checkpoint_matches(name, ultralytics, tmp_path):
    check(create(name), tmp_path)


@pytest.mark.parametrize(
    "name, family", [("yolov9t", "yolov9"), ("yolov10n", "yolov10"), ("yolo12", "yolo12")]
)
def test_checkpoints_and_state_dicts_match_with_their_branches_merged(name, family, ultralytics, tmp_path):
    model = create(name)
    expected, source = expected_outputs(model, BATCH), check(model, tmp_path)
    for weights in (model.state_dict(), model.fuse(verbose=False).state_dict()):
        bare = read(weights)
        assert bare.options.family == family
        assert_close(run_reference(bare.graph, {"images": BATCH.numpy()})[0], expected)
    counts = [
        sum(node.op == "conv" for node in graph.nodes)
        for graph in (for_tensorrt(source.graph, source.options), bare.graph)
    ]
    assert counts[0] == counts[1]


class C2f_v2(nn.Module):
    def __init__(self, block):
        super().__init__()
        conv, width = type(block.cv1), block.cv1.conv.in_channels
        self.cv0, self.cv1, self.cv2, self.m = conv(width, block.c), conv(width, block.c), block.cv2, block.m
        self.f, self.i = block.f, block.i

    def forward(self, x):
        first = self.cv1(x)
        return self.cv2(torch.cat([self.cv0(x), first, self.m[0](first)], 1))


def test_the_usual_edits(ultralytics, tmp_path):
    modules = ultralytics.nn.modules
    activations = [
        nn.LeakyReLU(0.1), nn.ReLU6(), nn.PReLU(), nn.ELU(0.5), nn.GELU(), nn.Hardswish(), nn.Hardsigmoid(), nn.Mish(),
    ]  # fmt: skip

    def edit(model):
        layers = model.model
        for conv, activation in zip(
            (m for m in model.modules() if type(m) is modules.Conv), activations, strict=False
        ):
            conv.act = activation
        layers[10].mode = "bilinear"
        grown = nn.Sequential(nn.ConvTranspose2d(128, 128, 3, 2, 1, 1, groups=2), modules.CBAM(128))
        grown.f, grown.i = -1, 13
        layers[13], layers[12] = grown, C2f_v2(layers[12])

    model = create("yolov8", edit=edit)
    prune.l1_unstructured(model.model[3].conv, "weight", 0.3)
    check(model, tmp_path)


def test_a_saved_yolo_object_with_one_channel(ultralytics, tmp_path):
    wrapper = ultralytics.YOLO("yolov8n.yaml")
    wrapper.model = create("yolov8", channels=1)
    source = check(wrapper.model, tmp_path, BATCH[:, :1].repeat(1, 3, 1, 1), saved=wrapper)
    assert "one channel" in source.assumptions[0]


def test_dropped_scales_are_reported(ultralytics, tmp_path):
    model = create("yolov8")
    assert (
        "scales were dropped"
        in check(model, tmp_path, saved={"model": model, "modelopt": {"ranges": {}}}).assumptions[0]
    )
    weights = model.state_dict() | {"model.1.conv.input_quantizer._amax": torch.ones(1)}
    assert "scales were dropped" in read(weights).assumptions[0]


def test_yoloe_with_fused_prompts_and_with_none(ultralytics, tmp_path):
    model = create("yoloe-11")
    prompts = model.__dict__.pop("pe")
    torch.save(model, tmp_path / "a.pt")
    with pytest.raises(trtbuild.InputError, match=r"holds no prompts.*set_classes"):
        read(tmp_path / "a.pt")
    model.pe = nn.functional.normalize(prompts, dim=2)
    model.model[-1].fuse(model.pe)
    check(model, tmp_path)


def test_rt_detr_is_verified_in_fp16_and_keeps_its_norms_in_fp32(ultralytics, tmp_path):
    settings = families.config("yolov8-rtdetr")
    settings["backbone"] = [[-1, 1, "Conv", [64, 3, 2]]] * 5
    settings["head"] = [
        [-1, 1, "AIFI", [32, 2]],
        [[2, 3, 5], 1, "RTDETRDecoder", ["nc", 32, 300, 4, 2, 2, 32]],
    ]
    torch.save({"model": create("yolov8-rtdetr", settings)}, tmp_path / "a.pt")
    pictures = list((families.images() * 255).byte().permute(0, 2, 3, 1).contiguous().numpy())
    bundle = trtbuild.build(tmp_path / "a.pt", size=families.SIZE, max_batch=2, calibration=pictures)
    assert bundle.manifest.verification.status == "passed"
    assert bundle.manifest.batchable
    assert bundle.manifest.letterbox.fit == "stretch"
    with network_of(bundle) as net:
        layers = [net.definition.get_layer(index) for index in range(net.definition.num_layers)]
        dtypes = {(layer.type.name, layer.get_output(0).dtype.name) for layer in layers}
    watched = ("NORMALIZATION", "SOFTMAX", "GRID_SAMPLE")
    assert {each for each in dtypes if each[0] in watched} == {
        ("NORMALIZATION", "FLOAT"),
        ("SOFTMAX", "FLOAT"),
    }


def test_anchor_based_yolov5_gives_its_own_packages_detections(data, coco, full):
    path = data / "weights/yolov5s-anchors-2class.pt"
    expected = json.loads(path.with_suffix(".json").read_text())
    bundle = trtbuild.build(path, size=(384, 640), conf=0.1, iou=0.7, precision="fp32", verify=False)
    files = [file for file in coco[:24] if full or file.name in list(expected)[3:5]]
    images = [cv2.resize(cv2.imread(str(file)), (640, 384))[..., ::-1].copy() for file in files]
    with trtbuild.load(bundle, "cpu") as served, read_back_model(bundle) as network:
        for model in (served, network):
            for file, result in zip(files, model.predict(images), strict=True):
                truth = np.reshape(expected.get(file.name, []), (-1, 6))
                np.testing.assert_allclose(rows(result)[:, :4], truth[:, :4], atol=0.05)
                np.testing.assert_allclose(rows(result)[:, 4:], truth[:, 4:], atol=5e-4)


def forked_attention(self, x):
    def by_area(y):
        return y.reshape(len(x), self.num_heads, self.head_dim, self.area, -1).permute(0, 1, 3, 4, 2)

    values = self.v(x)
    mixed = nn.functional.scaled_dot_product_attention(*map(by_area, (*self.qk(x).chunk(2, 1), values)))
    return self.proj(mixed.permute(0, 1, 4, 2, 3).reshape(x.shape) + self.pe(values))


def test_the_yolo12_of_its_authors_fork(ultralytics, data, monkeypatch):
    monkeypatch.setattr(ultralytics.nn.modules.block.AAttn, "forward", forked_attention)
    path = data / "weights/yolov12n-fork-2class.pt"
    model = torch.load(path, weights_only=False)["model"].float().eval()
    model.task = "detect"
    expected = expected_outputs(model, BATCH)
    for found in run_both(read(path), BATCH):
        assert families.are_small(families.errors(found, expected))


def test_anchor_based_yolov5_has_its_own_packages_thresholds(data):
    options = prepare(
        data / "weights/yolov5s-anchors-2class.pt", None, None, {"verify": False}
    ).source.options
    assert (options.conf, options.iou, options.max_det, options.agnostic) == (0.25, 0.45, 1000, False)


@pytest.mark.parametrize("name", ["yoloe-11", "yolov10n", "yolo12", "yolov8-world"])
def test_a_familys_default_answer_is_its_own_tools(name, ultralytics, tmp_path):
    torch.save({"model": create(name), "train_args": {"imgsz": 128}}, path := tmp_path / "a.pt")
    wide = np.ascontiguousarray((BATCH[0] * 255).byte().permute(1, 2, 0).numpy()[:60, :128])
    bundle = trtbuild.build(path, precision="fp32", verify=False)
    assert (bundle.manifest.options.rect, bundle.manifest.options.agnostic) == (True, name == "yoloe-11")
    assert_results_match(trtbuild.load(bundle, "cpu").predict(wide), oracle_results(path, [wide]))
    assert trtbuild.build(bundle, verify=False).manifest.options == bundle.manifest.options
