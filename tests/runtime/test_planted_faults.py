"""Mistakes that a real GPU would often forgive, planted one by one. The simulated device must show each."""

import dataclasses

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds, rows
from tests.support.graphs import document, node
from trtbuild.core.images.placement import Placement
from trtbuild.runtime.device.buffers import DeviceBlock, DriverAllocator
from trtbuild.runtime.device.gpu import driver, gpus
from trtbuild.runtime.device.images import DeviceImage, upright_view
from trtbuild.runtime.runner import ImageJob
from trtbuild_plugins import plugin

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]
PICTURE, BOXES, LABELS = shapes.scene(0)
ROW = PICTURE[0].nbytes


@pytest.fixture
def engine(bundle, simulated):
    with trtbuild.load(bundle, "cuda") as loaded:
        assert_finds(rows(loaded.predict(PICTURE)[0]), BOXES, LABELS)
        yield loaded


def allocate(size):
    with gpus()[0].current():
        return DriverAllocator(gpus()[0]).device(size)


def run_on(engine, block):
    image, runner = DeviceImage(gpus()[0], block, upright_view(*PICTURE.shape[:2])), engine._session.runner
    at = Placement.of(image.height, image.width, preprocess := engine.manifest.letterbox)
    return runner.predict([ImageJob(image, at, runner.built_thresholds)], preprocess, 1)


def test_a_missing_synchronisation_gives_the_last_answer(engine, monkeypatch):
    for wait in ("cuStreamSynchronize", "cuEventSynchronize"):
        monkeypatch.setattr(driver(), wait, lambda _: (driver().CUresult.CUDA_SUCCESS,))
    assert_finds(rows(engine.predict(np.zeros_like(PICTURE))[0]), BOXES, LABELS)


def test_an_image_one_row_short_faults_in_the_kernel(engine):
    run_on(engine, allocate(PICTURE.nbytes))
    with pytest.raises(trtbuild.DeviceError, match="ILLEGAL_ADDRESS"):
        run_on(engine, allocate(PICTURE.nbytes - ROW))


def test_an_engines_buffer_one_row_short_faults(monkeypatch):
    built = trtbuild.build(document({"x": [4, 64]}, node("relu", "x")), precision="fp32", verify=False)
    real, whole = driver().cuMemAlloc, 2 * 4 * 64 * 4  # the input, and then the output
    monkeypatch.setattr(driver(), "cuMemAlloc", lambda size: real(size - 64 * 4 * (size == whole)))
    with pytest.raises(trtbuild.DeviceError, match="ILLEGAL_ADDRESS"), trtbuild.load(built, "cuda") as loaded:
        loaded.infer({"x": np.ones((4, 64), np.float32)})


def test_a_freed_image_faults_in_the_kernel(engine):
    address = allocate(PICTURE.nbytes).address
    with pytest.raises(trtbuild.DeviceError, match="ILLEGAL_ADDRESS"):
        run_on(engine, DeviceBlock(address, None))


def test_freed_scratch_memory_faults_in_the_captured_graph(engine):
    del engine._session.runner.engine.slots[0]._scratch
    with pytest.raises(trtbuild.DeviceError, match="ILLEGAL_ADDRESS"):
        engine.predict(PICTURE)
    with pytest.raises(trtbuild.DeviceError, match="ILLEGAL_ADDRESS"):
        gpus()[0].check_health()


def test_swapped_plugin_fields_fail_verification(simulated, monkeypatch):
    """At this size the output's shape is the same either way, so only its values can tell."""
    simulated.change(tensorrt=True)
    dilation = node("Dilation2D", "x w", strides=[1, 2, 2, 1], rates=[1, 1, 1, 1], padding="VALID")
    graph, real = document({"x": [1, 4, 4, 4], "w": [2, 2, 4]}, dilation), plugin.to_fields
    assert trtbuild.build(graph, flavor="tensorrt").manifest.verification.status == "passed"

    def swapped(trt, operator):
        return real(trt, dataclasses.replace(operator, strides=operator.rates, rates=operator.strides))

    monkeypatch.setattr(plugin, "to_fields", swapped)
    with pytest.raises(trtbuild.VerificationError, match="disagrees"):
        trtbuild.build(graph, flavor="tensorrt")
