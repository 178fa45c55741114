"""Each planted fault changes an answer without an error, from the moment that it is set until it is taken away."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import trtbuild
from tests.simulated.faults import FAULTS, Edit
from tests.support import shapes
from tests.support.detections import rows
from trtbuild.core.images.image import HostImage
from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.device.gpu import call, gpus
from trtbuild.runtime.runner import ImageJob

pytestmark = pytest.mark.gpu
PICTURE, OTHER = (shapes.scene(seed)[0] for seed in range(2))


def with_gaps_between_rows(picture):
    wide = np.hstack([picture, np.zeros_like(picture)])
    with gpus()[0].current():
        call("cuMemcpyHtoD", address := int(call("cuMemAlloc", wide.nbytes)), wide, wide.nbytes)
    interface = wide[:, : picture.shape[1]].__array_interface__
    return SimpleNamespace(__cuda_array_interface__=interface | {"data": (address, False)})


def in_one_batch(model, picture, *confs):
    preprocess = model.manifest.letterbox
    at = Placement.of(*picture.shape[:2], preprocess)
    jobs = [ImageJob(HostImage(picture), at, Thresholds.of(model.manifest, conf=conf)) for conf in confs]
    return model._session.runner.predict(jobs, preprocess, len(jobs))


def test_every_fault(bundle, simulated):
    special = {
        "preprocessing: rows with gaps are taken to be packed": with_gaps_between_rows(PICTURE),
        "decoder: red and blue are swapped": shapes.encode(PICTURE, "JPEG", subsampling=0),
        "decoder: subsampled chroma is misplaced": shapes.encode(PICTURE, "JPEG", subsampling=2),
        "decoder: grey fills only the red channel": shapes.encode(Image.fromarray(PICTURE).convert("L"), "JPEG"),
    }  # fmt: skip

    def answer(case, fault=None):
        simulated.change(wrong=None)
        in_one_batch(model, OTHER, 0.5, 0.5)  # what a fault leaves in place must not be right already
        simulated.change(wrong=fault)
        if case:
            return rows(model.predict(special[case], conf=0.001)[0]).tolist()
        return [rows(result).tolist() for result in in_one_batch(model, PICTURE, 0.001, 0.99999)]

    with trtbuild.load(bundle, "cuda") as model:
        right = {case: answer(case) for case in (None, *special)}
        for name in (
            x for x in FAULTS if not re.search("antialiasing|one chunk|video|masks|maps|hardware", x)
        ):  # for other inputs
            case = name if name in special else None
            assert answer(case, name) != right[case], name
        assert {case: answer(case) for case in right} == right


def test_a_fault_that_cannot_be_planted_is_an_error(simulated):
    with pytest.raises(ValueError, match="There is no fault"):
        simulated.change(wrong="upload")
    with pytest.raises(AssertionError, match="no longer has"):
        Edit("upload.cu", "a line that is gone", "")("")
