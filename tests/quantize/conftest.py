import pytest

import trtbuild
from tests.support import shapes

SCENES = [shapes.scene(seed)[0] for seed in range(4)]


def build(**options):
    defaults = {"precision": "int8", "calibration": SCENES, "verify": False, "target": "sm89"}
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS | defaults | options)


@pytest.fixture(scope="session")
def int8():
    return build(verify=True, max_batch=2, min_agreement=0.9)


@pytest.fixture(scope="session")
def fp8():
    return build(precision="fp8", verify=True, target="auto", input="uint8_bgr", min_agreement=0.9)
