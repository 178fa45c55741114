"""YOLO26's semantic and depth models, and any checkpoint's embedding, against Ultralytics with no options."""

import numpy as np
import pytest
import torch

import trtbuild
from tests.support import families, shapes
from tests.support.oracle import oracle_results

pytestmark = pytest.mark.models
PICTURES = [shapes.scene(0, 150, 333)[0], shapes.scene(1, 256, 128)[0]]


def saved(name, folder):
    torch.save({"model": families.create(name), "train_args": {"imgsz": 128}}, path := folder / "a.pt")
    return path


def agreement(ours, theirs):
    if theirs.semantic_mask is not None:
        assert len(ours) > 1
        return np.mean(ours.semantic_mask == theirs.semantic_mask.data)
    assert ours.depth.std() > 0.05 * ours.depth.mean()
    return np.mean(np.abs(ours.depth / theirs.depth.data - 1) < 0.01)


@pytest.mark.parametrize("name", ["yolo26-sem", "yolo26-depth"])
def test_a_checkpoint_and_its_export_give_ultralytics_map(name, ultralytics, tmp_path, full):
    path = saved(name, tmp_path)
    expected, bundles = oracle_results(path, PICTURES), [trtbuild.build(path, verify=full)]
    assert bundles[0].manifest.options.rect == (name == "yolo26-sem")
    if full:
        bundles.append(
            trtbuild.build(ultralytics.YOLO(path).export(format="onnx", dynamic=True, simplify=False))
        )
        assert {x.manifest.verification.status for x in bundles} == {"passed"}
        assert trtbuild.build(bundles[0], verify=False).manifest.letterbox == bundles[0].manifest.letterbox
    for bundle in bundles:
        found = list(map(agreement, trtbuild.load(bundle, "cpu").predict(PICTURES), expected))
        print(name, found, bundle.manifest.verification.checks)
        assert min(found) > 0.999


def test_a_checkpoint_gives_ultralytics_embedding(ultralytics, tmp_path):
    path = saved("yolov8", tmp_path)
    (expected,) = ultralytics.YOLO(path).embed(PICTURES[0][..., ::-1].copy(), verbose=False, device="cpu")
    (found,) = trtbuild.load(trtbuild.build(path, head="embedding", verify=False), "cpu").predict(PICTURES[0])
    np.testing.assert_allclose(found.embedding, expected, atol=1e-3)
    with pytest.raises(trtbuild.InputError, match="says for itself which head"):
        trtbuild.build(path, head="semantic")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_semantic_checkpoint_pads_to_the_stride_on_a_gpu(precision, ultralytics, tmp_path, full):
    if not full:
        pytest.skip("only with --full")
    path, photos = saved("yolo26-sem", tmp_path), [shapes.scene(seed)[0] for seed in range(16)]
    eight_bit = {"calibration": photos, "min_agreement": 0.8} if precision == "int8" else {}
    manifest = (bundle := trtbuild.build(path, precision=precision, **eight_bit)).manifest
    assert manifest.verification.status == "passed" and manifest.self_check
    assert not eight_bit or manifest.quantization.metric == "pixel agreement"
    with trtbuild.load(bundle, "cuda") as model:
        found = list(map(agreement, model.predict(PICTURES), oracle_results(path, PICTURES)))
    print(precision, found)
    assert min(found) > (0.8 if eight_bit else 0.99)
