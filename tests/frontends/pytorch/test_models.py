"""Small models with random weights, against their own libraries."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import trtbuild
from tests.frontends.pytorch.support import read_back, zipped
from tests.support.detections import rows
from trtbuild import InputError, VerificationError
from trtbuild.builder.samples import synthetic_images
from trtbuild.builder.stages import prepare
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import preprocessed

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("models_extra")]
IMAGE = synthetic_images()[0]
NAMES = {0: "cat", 1: "dog", 2: "émeu"}
LAYERS = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 8,
}  # fmt: skip
VIT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "layer_type": "basic"}
DETR = LAYERS | {"backbone_config": {"model_type": "resnet", **STAGES, "out_indices": [2, 3, 4]}}
# With a query for each anchor, a near tie only reorders them.
HYBRID = LAYERS | {
    "num_queries": 84,
    "encoder_in_channels": [16] * 3,
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
}
RT_DETR = HYBRID | {"backbone_config": {"model_type": "rt_detr_resnet", **STAGES, "out_indices": [2, 3, 4]}}
WINDOWED = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 8,
}
LIGHT = {
    "d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "num_queries": 8, "group_detr": 1,
    "decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2,
}  # fmt: skip
TIED = {"decoder_layers": 2}  # they share their heads between layers, so they need two
DETECTORS = {
    "rt_detr": RT_DETR,
    "detr": DETR,
    "table-transformer": DETR,
    "conditional_detr": DETR,
    "dab-detr": DETR | {"hidden_size": 32},
    "deformable_detr": DETR | TIED | {"num_feature_levels": 3},
    "rt_detr_v2": RT_DETR | TIED,
    "d_fine": RT_DETR | TIED,
    "deimv2": RT_DETR | TIED,
    "yolos": VIT | {"image_size": [64, 64], "num_detection_tokens": 8, "num_hidden_layers": 2},
    "lw_detr": LIGHT | {"projector_scale_factors": [1.0], "backbone_config": {
        "model_type": "lw_detr_vit", **WINDOWED, "num_windows": 4, "window_block_indices": [0], "out_indices": [1, 2]}},
    "rf_detr": LIGHT | {"backbone_config": {
        "model_type": "rf_detr_dinov2", **WINDOWED, "num_windows": 2, "out_indices": [1, 2]}},
}  # fmt: skip


def varied(module):
    """Libraries start heads at zero, and unnormalised layers fade the image out. Both hide mistakes."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, x in module.named_parameters():
            if x.ndim > 1:
                x.normal_(0, x[0].numel() ** -0.5)
            elif name.endswith("bias"):
                x.normal_(0, 0.1)
    return module.eval()


def assert_classifies_as(bundle, logits):
    with trtbuild.load(bundle, "cpu") as loaded:
        (result,) = loaded.predict(IMAGE)
    expected = logits.detach().softmax(1)[0]
    assert expected.std() > 0.01
    np.testing.assert_allclose(result.probabilities, expected, atol=2e-3)


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(), torch.nn.LayerNorm(6))

    def forward(self, a, b):
        torch._check_tensor_all(a >= 0)  # as transformers' models assert
        return {"sum": self.layers(a) + b, "mean": a.mean(1)}


def test_a_module_and_its_exported_program_build():
    module, a, b = Pair(), torch.rand(3, 4), torch.rand(3, 6)
    with pytest.raises(InputError, match="Give shapes="):
        trtbuild.build(module)
    with pytest.raises(InputError, match=r"cannot export the model for a \[1, 5\]"):
        trtbuild.build(module, shapes="a:1x5,b:1x6")
    bundles = [trtbuild.build(module, shapes="b:1..8x6,a:1..8x4")]
    assert module.training and bundles[0].manifest.batchable
    assert __file__.encode() not in bundles[0].source
    bundles.append(trtbuild.build(torch.export.export(module.eval(), (a, b))))
    for bundle in bundles:
        assert bundle.manifest.verification.status == "passed"
        with trtbuild.load(bundle, "cpu") as loaded:
            found = loaded.infer({"a": a.numpy(), "b": b.numpy()})
        for name, y in module(a, b).items():
            np.testing.assert_allclose(found[name], y.detach(), atol=1e-5)


def test_a_torchvision_state_dict_builds_by_its_architectures_name():
    import torchvision

    module = varied(torchvision.models.squeezenet1_1(num_classes=3))
    weights = {"state_dict": {f"module.{key}": x for key, x in module.state_dict().items()}}
    bundle = trtbuild.build(weights, family="squeezenet1_1", verify=False)
    steps = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert_classifies_as(bundle, module(steps(Image.fromarray(IMAGE))[None]))
    assert bundle.manifest.options.family == "torchvision/squeezenet1_1"
    assert trtbuild.build(bundle, precision="fp32", verify=False).manifest.task == "classify"


def test_a_timm_folder_and_its_state_dict_build(tmp_path):
    import timm

    module = varied(timm.create_model("test_resnet", num_classes=3))
    timm.models.save_for_hf(module, tmp_path, model_config={"label_names": list(NAMES.values())})
    (tmp_path / "model.safetensors").unlink(missing_ok=True)  # which leaves the pickled weights
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    expected = module(steps(Image.fromarray(IMAGE))[None])
    bundle = trtbuild.build(tmp_path, verify=False)
    assert (bundle.manifest.names, bundle.manifest.assumptions) == (tuple(NAMES.values()), ())
    assert_classifies_as(bundle, expected)
    assert_classifies_as(
        trtbuild.build(module.state_dict(), family="timm/test_resnet", verify=False), expected
    )


def test_a_zipped_hugging_face_classifier_builds(tmp_path):
    import transformers

    config = transformers.ViTConfig(**VIT, image_size=32, patch_size=8, id2label=NAMES)
    module, folder = varied(transformers.ViTForImageClassification(config)), tmp_path / "vit"
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.3, 0.4, 0.5])
    module.save_pretrained(folder, max_shard_size="20KB")
    processor.save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text()) | {"attn_implementation": "someone/kernel"}
    (folder / "config.json").write_text(json.dumps(stored), "utf-8-sig")
    (tmp_path / "upload").write_bytes(zipped(folder))
    bundle = trtbuild.build(tmp_path / "upload", max_batch=2)
    manifest = bundle.manifest
    assert (manifest.names, manifest.assumptions) == (tuple(NAMES.values()), ())
    assert (manifest.verification.status, manifest.verification.batches) == ("passed", (1, 2))
    assert_classifies_as(bundle, module(**processor(Image.fromarray(IMAGE), return_tensors="pt")).logits)


@pytest.mark.parametrize(
    "name",
    [
        "ConvNext",
        "DeiT",
        "CLIP",
        "Bit",
        "Beit",
        "MobileNetV2",
        "MobileViT",
        "PoolFormer",
        "EfficientNet",
        "Levit",
        "Detr",
        "DeformableDetr",
        "RTDetr",
        "RfDetr",
        "Yolos",
    ],
)
def test_images_are_prepared_as_each_processor_does(name):
    from trtbuild.builder.frontends.pytorch.processors import read_processor

    sizes = {"size": {"shortest_edge": 288}} if name == "MobileViT" else {}  # as its published models have
    sizes |= {"size": {"shortest_edge": 224}} if name == "ConvNext" else {}
    described, processor = read_processor("", {"image_processor_type": f"{name}ImageProcessor", **sizes})
    assert processor.difference(described["preparation"]) is None
    if name == "ConvNext":  # torchvision's rounding is one pixel off
        assert "pixels differ" in processor.difference(described["preparation"] | {"floor_crop": False})


def test_proportions_are_rounded_as_transformers_does():
    from transformers.image_transforms import get_size_with_aspect_ratio

    form = {"size": (1400, 1400), "stride": 1, "layout": "NCHW", "channels": "RGB", "divide_by": 1}
    preprocess = Preprocess(fit="proportional", edges=(800, 1333, 1), **form)
    for image in np.random.default_rng(0).integers(100, 3000, (2000, 2)).tolist():
        assert Placement.of(*image, preprocess).size == get_size_with_aspect_ratio(image, 800, 1333)


def test_a_step_that_is_not_followed_fails_the_build_unless_fit_is_given(tmp_path):
    import transformers

    config = transformers.ViTConfig(**VIT, image_size=32, patch_size=8)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32, do_resize=False).save_pretrained(tmp_path)
    with pytest.raises(VerificationError, match="ViTImageProcessor has a step that trtbuild lacks"):
        trtbuild.build(tmp_path)
    assert "has a step" in prepare(tmp_path, None, None, {"fit": "stretch"}).source.assumptions[0]


@pytest.mark.parametrize(
    "settings", [{"input_size": (3, 96, 160)}, {"crop_mode": "squash"}, {"crop_pct": 1}], ids=str
)
def test_images_are_prepared_as_timm_does(settings):
    import timm

    from trtbuild.builder.frontends.pytorch.timm_models import from_name

    weights = {key: x.numpy() for key, x in timm.create_model("test_resnet").state_dict().items()}
    loaded = from_name("test_resnet", weights, None, False, own=settings)
    assert loaded.processor.difference(loaded.description.preparation) is None


def tiny_detector(family, folder):
    import transformers

    config = transformers.AutoConfig.for_model(family, **DETECTORS[family], id2label=NAMES)
    module = varied(transformers.AutoModelForObjectDetection.from_config(config))
    module.save_pretrained(folder)
    return module


def assert_same_rows(found, theirs, image):
    """Random weights give rows that are nearly alike, or have no area, so they are not paired by overlap."""
    boxes = theirs["boxes"].numpy().clip(0, image.shape[1::-1] * 2)
    expected = np.column_stack([boxes, theirs["scores"], theirs["labels"]])
    gaps = (np.abs(found[:, None] - expected) / [0.1, 0.1, 0.1, 0.1, 2e-4, 0.5]).max(axis=2)
    assert len(found) == len(expected) > 0 and max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) < 1


EDGES = {"size": {"shortest_edge": 64, "longest_edge": 112}}
CANVAS = {
    "size": {"max_height": 64, "max_width": 64},
    "do_pad": True,
    "pad_size": {"height": 64, "width": 64},
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("detr", "Detr", EDGES),
        ("detr", "Detr", CANVAS),
        ("rt_detr", "RTDetr", CANVAS),
        ("table-transformer", "Detr", EDGES),
        ("conditional_detr", "ConditionalDetr", EDGES),
        ("dab-detr", "ConditionalDetr", EDGES),
        ("deformable_detr", "DeformableDetr", EDGES),
        ("yolos", "Yolos", EDGES),
    ],
)
def test_each_image_gets_its_processors_proportions_and_padding(tmp_path, family, name, settings, full):
    if (family, settings) != ("detr", EDGES) and not full:
        pytest.skip("only with --full")
    import transformers

    module, processor = (
        tiny_detector(family, tmp_path),
        getattr(transformers, f"{name}ImageProcessor")(**settings),
    )
    processor.save_pretrained(tmp_path)
    bundle = trtbuild.build(tmp_path, precision="fp32", nms="kernel", max_batch=1 + (family == "detr"))
    assert (bundle.manifest.options.conf, bundle.manifest.assumptions) == (0.5, ())
    images = [IMAGE[:300, :451].copy(), IMAGE[:640, :250].copy(), IMAGE[99:399, :451].copy()]
    most = {"rt_detr": {"max_det": 84}}.get(family, {})
    for device in ("cpu", "cuda"):
        with trtbuild.load(bundle, device) as loaded:
            results = loaded.predict(images, conf=0.1, **most)
        for image, result in zip(images, results, strict=True):
            inputs = processor(Image.fromarray(image), return_tensors="pt")
            # Within a level, and then the same: random weights amplify a difference in the resizing's rounding.
            ours, (at,) = preprocessed([image], bundle.manifest.letterbox)
            part = inputs["pixel_values"][..., : at.size[0], : at.size[1]]
            np.testing.assert_allclose(ours, part, atol=2.1 / 255 / 0.224)
            part[:] = torch.tensor(ours)
            with torch.no_grad():
                outputs = module(**inputs)
            extent = np.array(image.shape[:2]) * (64 / np.array(at.size) if family == "rt_detr" else 1)
            (theirs,) = processor.post_process_object_detection(outputs, 0.1, [tuple(extent)])
            assert_same_rows(rows(result), theirs, image)


@pytest.mark.parametrize("family", DETECTORS)
def test_a_detector_gives_transformers_detections(tmp_path, family, full):
    if family != "rt_detr" and not full:
        pytest.skip("only with --full")
    import transformers

    module = tiny_detector(family, tmp_path)
    if family in ("dab-detr", "d_fine", "rt_detr_v2"):  # they have no processor of their own
        transformers.RTDetrImageProcessor().save_pretrained(tmp_path)
    queries = DETECTORS[family].get("num_queries", 8)
    bundle = trtbuild.build(tmp_path, size=64, fit="stretch", conf=0.1, max_det=queries, verify=False)
    images = preprocessed([IMAGE], bundle.manifest.letterbox)[0]
    with torch.no_grad():
        outputs = module(pixel_values=torch.tensor(images))
    by_softmax = bundle.manifest.adapter.activation == "softmax"
    assert by_softmax == (outputs.logits.shape[2] > len(NAMES))
    processor = transformers.DetrImageProcessor() if by_softmax else transformers.RTDetrImageProcessor()
    (theirs,) = processor.post_process_object_detection(outputs, 0.1, [IMAGE.shape[:2]])
    with trtbuild.load(bundle, "cpu") as loaded:
        assert_same_rows(rows(loaded.predict(IMAGE)[0]), theirs, IMAGE)

    network = read_back(bundle)
    kinds = {(layer.kind, layer.outputs[0].dtype) for layer in network.layers if layer.outputs}
    assert {("NORMALIZATION", "FLOAT"), ("SOFTMAX", "FLOAT"), ("MATRIX_MULTIPLY", "HALF")} <= kinds
    assert not kinds & {("NORMALIZATION", "HALF"), ("SOFTMAX", "HALF"), ("GRID_SAMPLE", "FLOAT")}
    for name, y in network.infer({"images": images}).items():  # near ties may reorder the queries
        np.testing.assert_allclose(np.sort(y, axis=1), np.sort(outputs[name], axis=1), atol=0.03)
