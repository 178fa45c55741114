"""The option `rect`: each image is padded only to the stride."""

import numpy as np
import pytest

import trtbuild
from tests.runtime.test_calls import assert_equal, small
from tests.support import shapes
from trtbuild.core.images.image import HostImage
from trtbuild.runtime.request import Request


def input_size(bundle, height, width, **keywords):
    image = HostImage(np.zeros((height, width, 3), np.uint8))
    return Request.of(bundle.manifest, **keywords).place(image)[1].size


def test_the_head_plan_takes_every_padded_size_and_the_other_stays_square(bundle):
    manifest = bundle.manifest
    assert manifest.options.rect and manifest.padding == "to the stride, within 160x160 (rect=true)"
    assert manifest.inputs[0].profile == ((1, 3, 160, 160), (4, 3, 160, 160), (4, 3, 160, 160))
    assert manifest.head_inputs[0].profile == ((1, 3, 32, 32), (4, 3, 160, 160), (4, 3, 160, 160))
    images = [(1080, 1920), (640, 480), (1, 5000), (7, 7), (96, 160), (97, 160)]
    expected = [(96, 160), (160, 128), (32, 160), (160, 160), (96, 160), (128, 160)]
    assert [input_size(bundle, *image) for image in images] == expected


def test_it_follows_a_requests_size():
    assert input_size(small(max_size=320), 1080, 1920, size=320) == (192, 320)


@pytest.mark.parametrize(
    "options, reason", [({"nms": "native"}, "no head plan"), ({"patches": 2}, "one size")]
)
def test_a_build_that_cannot_have_it_says_so(options, reason):
    built = small(**options)
    assert input_size(built, 1080, 1920) == (160, 160)
    assert [note for note in built.manifest.notes if "not to the stride" in note and reason in note]
    with pytest.raises(trtbuild.InputError, match=f"rect does not apply: .*{reason}"):
        small(rect=True, **options)


def test_a_rebuild_keeps_the_choice_and_the_default():
    square = trtbuild.build(small(rect=False), verify=False)
    assert input_size(square, 1080, 1920) == (160, 160) and square.manifest.head_inputs is None
    assert trtbuild.build(small(nms="native"), nms="auto", verify=False).manifest.options.rect


@pytest.mark.gpu
@pytest.mark.parametrize("nms", ["auto", "kernel"])
def test_an_answer_does_not_depend_on_its_neighbours(nms):
    sides = [(90, 260), (260, 260), (260, 120), (95, 260), (200, 260), (260, 125), (90, 260)]
    built, images = small(max_batch=4, nms=nms), [shapes.scene(n, *x)[0] for n, x in enumerate(sides)]
    with trtbuild.load(built, "cuda") as on_gpu, trtbuild.load(built, "cpu") as on_cpu:
        alone = [on_cpu.predict(image)[0] for image in images]
        for model in (on_gpu, on_cpu):
            assert_equal(model.predict(images), alone)
            assert_equal(model.predict(images[:3]), alone[:3])
            assert_equal(list(model.stream(images)), alone)


def test_twenty_shapes_in_turn_are_captured_once(simulated):
    simulated.change(idle=True)
    wide = [np.zeros((rows, 640, 3), np.uint8) for rows in range(320, 640, 32)]
    images = wide + [x.swapaxes(0, 1) for x in wide]
    built = trtbuild.build(shapes.WEIGHTS, size=640, max_batch=3, verify=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTBUILD_SELF_CHECK", "off")
        with trtbuild.load(built, "cuda") as model:
            captures = []
            for _ in range(2):
                before = simulated.counts()
                for image in images:
                    for rows in (1, 2, 3):
                        model.predict([image] * rows)
                captures.append((simulated.counts() - before)["cuStreamBeginCapture"])
    assert captures == [60, 0]


@pytest.mark.parametrize("side", [96, 128, 32])
def test_verification_fails_an_engine_that_is_wrong_at_one_padded_size(simulated, side):
    simulated.change(wrong_by=0.5, wrong_at_side=side)
    with pytest.raises(trtbuild.VerificationError, match="head plan disagrees"):
        trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS)


@pytest.mark.parametrize("side, size", [(96, "96x160"), (128, "160x128")])
def test_the_self_check_refuses_one_too(simulated, bundle, side, size):
    simulated.change(wrong_by=0.5, wrong_at_side=side)
    with pytest.raises(trtbuild.DeviceError, match=f"at batch 1 and size {size}"):
        trtbuild.load(bundle, "cuda")
