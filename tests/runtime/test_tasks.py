"""Each task's extra outputs, through the GPU's slots and pre-processing."""

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.invented import invent

pytestmark = pytest.mark.gpu
PICTURES = [shapes.scene(seed, 150 + 40 * seed)[0] for seed in range(3)]


@pytest.mark.parametrize(
    ("suffix", "extra", "tolerance"),
    [
        ("seg", "masks", 0.01),
        ("pose", "keypoints", 1),
        ("obb", "angles", 0.02),
        ("cls", "probabilities", 0.01),
    ],
)
def test_the_engine_gives_the_references_extras(suffix, extra, tolerance, tmp_path, ultralytics, thorough):
    limits = {} if suffix == "cls" else {"conf": 0.01, "max_det": 1}
    checkpoint = invent(f"yolov8n-{suffix}.yaml", tmp_path)
    bundle = trtbuild.build(
        checkpoint, precision="fp32", size="128x192", max_batch=2, verify=thorough, **limits
    )
    with trtbuild.load(bundle, "cuda") as engine, trtbuild.load(bundle, "cpu") as reference:
        for found, expected in zip(engine.predict(PICTURES), reference.predict(PICTURES), strict=True):
            assert len(found) == len(expected) > 0
            assert np.abs(getattr(found, extra).astype(float) - getattr(expected, extra)).mean() < tolerance


@pytest.fixture(scope="module")
def segmenter(ultralytics, tmp_path_factory):
    checkpoint = invent("yolov8n-seg.yaml", tmp_path_factory.mktemp("seg"))
    return trtbuild.build(checkpoint, precision="fp32", size="128x192", max_batch=2, max_det=20, verify=False)


def test_masks_are_cut_on_the_gpu_unless_prototypes_are_less_to_copy(segmenter, simulated):
    tiny = np.ascontiguousarray(PICTURES[0][::16, ::16])
    cases = [
        (PICTURES, {}, False),
        (PICTURES[:1], {"conf": 0, "iou": 1, "max_det": 900}, True),
        ([tiny], {}, True),
    ]
    with trtbuild.load(segmenter, "cuda") as engine, trtbuild.load(segmenter, "cpu") as reference:
        for images, wanted, copies_prototypes in cases:
            before = simulated.counts()
            found = engine.predict(images, **{"conf": 0.01} | wanted)
            assert bool((simulated.counts() - before)["bytes device to host"]) == copies_prototypes
            for ours, theirs in zip(found, reference.predict(images, **{"conf": 0.01} | wanted), strict=True):
                assert len(ours) == len(theirs) and theirs[:10].masks.any()
                assert (ours[:10].masks != theirs[:10].masks).sum() <= 1e-3 * theirs[:10].masks.sum()


def test_the_self_check_refuses_a_wrong_masks_kernel(segmenter, simulated):
    simulated.change(wrong="masks: the last prototype is left out")
    with pytest.raises(trtbuild.DeviceError, match="The masks kernel failed its self-check"):
        trtbuild.load(segmenter, "cuda")
