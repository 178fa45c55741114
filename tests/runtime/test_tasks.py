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
