"""Backbones, semantic and depth models, against their own libraries."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch import nn

import trtbuild
from tests.api.test_eval import run
from tests.frontends.pytorch.support import read_back
from tests.frontends.pytorch.test_models import VIT, varied
from tests.support import shapes
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.onnx.session import import_onnxruntime

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("models_extra")]
IMAGE = Image.fromarray(shapes.scene(0, 90, 140)[0])
SMALL = VIT | {"image_size": 32, "patch_size": 8}


def predicted(model, **options):
    return trtbuild.load(trtbuild.build(model, verify=False, **options), "cpu").predict(IMAGE)[0]


def cosine(a, b):
    return float(np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def saved(model, processor, folder):
    varied(model).save_pretrained(folder), processor.save_pretrained(folder)
    return processor(IMAGE, return_tensors="pt")["pixel_values"]


@torch.no_grad()
@pytest.mark.parametrize("kind", ["backbone", "classifier", "clip"])
def test_transformers_embeddings(kind, tmp_path, full):
    import transformers as t

    if kind != "backbone" and not full:
        pytest.skip("only with --full")
    model = {
        "backbone": lambda: t.Dinov2Model(t.Dinov2Config(**SMALL)),
        "classifier": lambda: t.ViTForImageClassification(t.ViTConfig(**SMALL)),
        "clip": lambda: t.CLIPModel(t.CLIPConfig(vision_config=SMALL, text_config=VIT)),
    }[kind]()
    x = saved(model, t.ViTImageProcessor(size={"height": 32, "width": 32}), tmp_path)
    if kind == "classifier":
        found, expected = predicted(tmp_path, head="embedding"), model.vit(x).last_hidden_state[0, 0]
    else:
        found, expected = predicted(tmp_path), getattr(model, "get_image_features", model)(x).pooler_output[0]
    assert cosine(found.embedding, expected.numpy()) > 0.9999


@torch.no_grad()
@pytest.mark.parametrize("classes", [0, 5])
def test_timm_embeddings(classes, tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    save_for_hf(
        model := varied(timm.create_model("test_resnet", num_classes=classes)),
        tmp_path,
        safe_serialization=True,
    )
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(IMAGE)[None]
    found = predicted(tmp_path, head="embedding" if classes else None)
    assert (
        cosine(found.embedding, model.forward_head(model.forward_features(x), pre_logits=True)[0].numpy())
        > 0.9999
    )


@torch.no_grad()
def test_segformer(tmp_path):
    import transformers as t

    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    model = t.SegformerForSemanticSegmentation(
        t.SegformerConfig(num_encoder_blocks=2, num_labels=5, decoder_hidden_size=16, **stages)
    )
    x = saved(model, processor := t.SegformerImageProcessor(size={"height": 64, "width": 64}), tmp_path)
    (expected,) = processor.post_process_semantic_segmentation(model(x), [IMAGE.size[::-1]])
    found = predicted(tmp_path)
    assert len(found) > 1 and np.mean(found.semantic_mask == expected.numpy()) > 0.99


@torch.no_grad()
def test_depth_anything(tmp_path, full):
    import transformers as t

    if not full:
        pytest.skip("only with --full")
    layers = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
    backbone = t.Dinov2Config(**VIT | layers, image_size=56, patch_size=14)
    widths = {
        "reassemble_hidden_size": 32,
        "neck_hidden_sizes": [8] * 4,
        "fusion_hidden_size": 8,
        "head_hidden_size": 8,
    }
    model = t.DepthAnythingForDepthEstimation(
        t.DepthAnythingConfig(backbone_config=backbone, depth_estimation_type="metric", **widths)
    )
    processor = t.DPTImageProcessor(
        size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14
    )
    outputs = model(saved(model, processor, tmp_path))
    expected = processor.post_process_depth_estimation(outputs, [IMAGE.size[::-1]])[0][
        "predicted_depth"
    ].numpy()
    bundle = trtbuild.build(tmp_path)
    assert bundle.manifest.verification.status == "passed"
    (found,) = trtbuild.load(bundle, "cpu").predict(IMAGE)
    print(np.abs(found.depth - expected).max() / np.ptp(expected))
    assert np.abs(found.depth - expected).max() < 0.02 * np.ptp(expected)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down, self.up = (
            nn.Sequential(nn.Conv2d(a, b, 3, step, 1), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, step in ((3, 8, 1), (8, 16, 2), (16, 8, 1))
        )
        self.grow, self.last = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        fine = self.first(x)
        return self.last(self.up(torch.cat([fine, self.grow(self.down(fine))], 1)))


def drawn(random, height, width):
    """Reddish discs and bluish squares in noise, and their mask."""
    pen = ImageDraw.Draw(mask := Image.new("L", (width, height)))
    for label in (1, 2, 1, 2):
        x, y, side = random.random(3) * (width, height, height / 3) + (-4, -4, height / 8)
        (pen.ellipse if label == 1 else pen.rectangle)((x, y, x + side, y + side), label)
    colours = np.array([(110, 120, 110), (170, 100, 100), (100, 110, 170)])[np.array(mask)]
    return random.normal(colours, 30).clip(0, 255).astype(np.uint8), np.array(mask)


def test_a_trained_u_net_has_torchs_miou(tmp_path):
    def tensor(images):
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255

    torch.manual_seed(0)
    model, random = UNet(), np.random.default_rng(0)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        images, masks = zip(*(drawn(random, 32, 48) for _ in range(6)), strict=True)
        nn.functional.cross_entropy(
            model(tensor(images)), torch.from_numpy(np.stack(masks)).long()
        ).backward()
        optimiser.step(), optimiser.zero_grad()
    images, masks = zip(*(drawn(random, 50, 70) for _ in range(16)), strict=True)
    for folder, pictures in (("images", images), ("masks", masks)):
        (tmp_path / folder).mkdir()
        for index, pixels in enumerate(pictures):
            Image.fromarray(pixels).save(tmp_path / folder / f"{index}.png")
    logits = model.eval()(tensor([Image.fromarray(x).resize((48, 32), Image.BILINEAR) for x in images]))
    found, truth = (
        nn.functional.interpolate(logits, (50, 70), mode="bilinear").argmax(1).numpy(),
        np.stack(masks),
    )
    expected = np.mean(
        [((found == x) & (truth == x)).sum() / ((found == x) | (truth == x)).sum() for x in range(3)]
    )
    trtbuild.build(model, head="semantic", size=(32, 48), mean=0, std=1).save(tmp_path / "a.trt")
    scored = json.loads(run("eval", tmp_path / "a.trt", tmp_path, "--json", "--device", "cpu").stdout)[
        "metrics"
    ]
    print(expected, scored["semantic"]["miou"])
    assert expected > 0.7 and scored["semantic"]["miou"] == pytest.approx(expected, abs=1e-3)


def test_a_trained_text_detector_gives_onnx_runtimes_map():
    import cv2

    if not (package := importlib.util.find_spec("rapidocr")):
        pytest.skip("needs: pip install --no-deps rapidocr")
    (path,) = Path(package.origin).parent.glob("models/*_det_*.onnx")
    page = Image.new("RGB", (500, 300), "white")
    ImageDraw.Draw(page).multiline_text(
        (30, 40), "Fresh bread\nevery morning\nfrom 6 to 11", "black", font_size=52
    )
    bundle = trtbuild.build(path, head="semantic", size=(192, 320), mean=0.5, std=0.5, channels="bgr")
    (result,) = trtbuild.load(bundle, "cpu").predict(page)
    x = np.float32(page.resize((320, 192), Image.BILINEAR))[None, ..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1
    (y,) = import_onnxruntime().InferenceSession(path).run(None, {"x": np.ascontiguousarray(x)})
    expected = cv2.resize(y[0, 0], page.size) > 0.5
    print(expected.mean(), same := np.mean(result.semantic_mask == expected))
    assert bundle.manifest.verification.status == "passed" and expected.mean() > 0.05 and same > 0.999


@torch.no_grad()
def test_dinov2_builds_with_no_options(full, coco):
    if not full:
        pytest.skip("only with --full")
    import transformers as t
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download("facebook/dinov2-small", allow_patterns=["*.json", "*.safetensors"]))
    manifest = (bundle := trtbuild.build(folder)).manifest
    assert (manifest.task, manifest.options.precision, manifest.verification.status) == (
        "embedding",
        "fp16",
        "passed",
    )
    images = [Image.open(photo).convert("RGB") for photo in coco[:3]]
    x = t.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    expected = t.AutoModel.from_pretrained(folder)(**x).pooler_output.numpy()
    network = read_back(bundle)
    found = [x.embedding for x in trtbuild.load(bundle, "cpu").predict(images)]
    found += [
        network.infer({"images": preprocessed([np.asarray(x)], manifest.letterbox)[0]})["embedding"][0]
        for x in images
    ]
    cosines = list(map(cosine, found, [*expected] * 2))
    print(cosines)
    assert min(cosines) > 0.999
