"""Trained models, from a zipped folder to answers on JPEGs over HTTP. They are downloaded, so only with --full."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trtbuild
from tests.frontends.pytorch.support import read_back, zipped
from tests.support.detections import assert_same, json_rows
from tests.support.server import Server, wait_for
from trtbuild.builder.reference.network.tf32 import TF32_LAYERS
from trtbuild.core.images.preprocessing import preprocessed

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("models_extra")]


@pytest.fixture(scope="module")
def served(full, coco, tmp_path_factory):
    """Gives the folder, the server's answers for three JPEGs, its bundle, and the images."""
    if not full:
        pytest.skip("only with --full")
    from huggingface_hub import snapshot_download

    scratch, photos = tmp_path_factory.mktemp("trained"), coco[:3]

    def run(name, **options):
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
        submitted = server.submit(("model.zip", zipped(folder)), wait=False, **options).json()
        wait_for(lambda: server.status(submitted["id"]) not in ("queued", "running"), 900, every=1)
        (engine,) = (ended := server.ended(submitted["id"]))["engine_ids"] or pytest.fail(str(ended))
        answers = server.predict(engine, *(photo.read_bytes() for photo in photos)).json()["results"]
        (scratch / "bundle.zip").write_bytes(server.http.get(f"/v1/engines/{engine}/bundle").content)
        bundle = trtbuild.Bundle.open(scratch / "bundle.zip")
        assert (bundle.manifest.options.precision, bundle.manifest.verification.status) == ("fp16", "passed")
        return folder, answers, bundle, [Image.open(photo).convert("RGB") for photo in photos]

    with Server(scratch) as server:
        server.http.timeout = 900
        yield run


def prepared(image, bundle):
    return preprocessed([np.asarray(image)], bundle.manifest.letterbox)


@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
@torch.no_grad()
def test_a_classifier_matches_its_library(served, name):
    import timm
    import transformers

    folder, answers, bundle, images = served(name)
    if name.startswith("timm"):
        module = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        steps = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        logits = module(torch.stack(list(map(steps, images))))
    else:
        inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
        logits = transformers.AutoModelForImageClassification.from_pretrained(folder)(**inputs).logits
    expected, network = logits.softmax(1).numpy(), read_back(bundle)
    in_fp32 = np.array([answer["probabilities"] for answer in answers])
    in_fp16 = np.concatenate(
        [network.infer({"images": prepared(x, bundle)[0]})["probabilities"] for x in images]
    )
    print(
        f"{name}: largest errors {np.abs(in_fp32 - expected).max():.2g}, {np.abs(in_fp16 - expected).max():.2g}"
    )
    # transformers resizes with torchvision, which rounds unlike Pillow, and this ResNet is sensitive to that.
    np.testing.assert_allclose(in_fp32, expected, atol=0.005 if name.startswith("microsoft") else 0.002)
    np.testing.assert_allclose(in_fp16, expected, atol=0.02)
    assert answers[1]["classes"][0]["name"].startswith("brown bear")


@pytest.mark.parametrize("options", [{}, {"size": 320}], ids=["default", "320"])
@torch.no_grad()
def test_detr_matches_transformers(served, options):
    import transformers

    folder, answers, bundle, images = served("facebook/detr-resnet-50", conf=0.7, **options)
    module = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    network, report = read_back(bundle, TF32_LAYERS), bundle.manifest.verification
    assert report.engine_run or any("rounded to TF32" in note for note in report.notes)
    limits = {check.what: check.limit for check in report.checks if check.metric == "RMS error / spread"}
    assert limits["box_logits"] == limits["output pred_boxes"] == 0.03 and bundle.manifest.self_check

    def detections(outputs, at):
        (found,) = transformers.DetrImageProcessor().post_process_object_detection(outputs, 0.7, [at.size])
        return np.column_stack([at.restore(found["boxes"].numpy()), found["scores"], found["labels"]])

    for image, answer in zip(images, answers, strict=True):
        inputs, (at,) = prepared(image, bundle)
        expected = detections(outputs := module(torch.tensor(inputs)), at)
        assert_same(json_rows(answer), expected, conf=0.7)
        in_fp16 = type(outputs)(
            **{name: torch.tensor(y) for name, y in network.infer({"images": inputs}).items()}
        )
        assert_same(detections(in_fp16, at), expected, conf=0.7, iou=0.95, score=0.02)
    assert [found["name"] for found in answers[1]["detections"]] == ["bear"]
