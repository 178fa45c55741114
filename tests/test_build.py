"""Options, and what they do to the engine."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds, assert_same, rows
from tests.support.networks import network_of, read_back_model
from trtbuild.builder.compiler import targets
from trtbuild.builder.reference.network.record import layers_of
from trtbuild.builder.stages import prepare
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.tensorrt.flavors import check_loadable


def build(**options):
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS | {"verify": False} | options)


def test_the_engine_has_the_four_outputs(bundle):
    manifest = bundle.manifest
    assert [(t.name, t.dtype, t.shape) for t in manifest.inputs + manifest.outputs] == [
        ("images", "float32", (-1, 3, 160, 160)),
        ("num_dets", "int32", (-1, 1)),
        ("bboxes", "float32", (-1, 300, 4)),
        ("scores", "float32", (-1, 300)),
        ("labels", "int32", (-1, 300)),
    ]
    with network_of(bundle) as net:
        made = map(net.definition.get_output, range(net.definition.num_outputs))
        assert [(t.name, t.dtype, tuple(t.shape)) for t in made] == [
            (t.name, net.dtype(t.dtype), t.shape) for t in manifest.outputs
        ]
    assert bundle.plan[1:4] == b"trt"
    assert "flavor=tensorrt" in manifest.notes[0]


@pytest.mark.parametrize("precision, dtype", [("fp16", "float16"), ("fp32", "float32")])
def test_the_convolutions_have_the_asked_precision(precision, dtype):
    with network_of(build(precision=precision)) as net:
        convolutions = [layer for kind, layer in layers_of(net.trt, net.definition) if kind == "CONVOLUTION"]
        assert {(layer.kernel.dtype.name, layer.get_input(0).dtype) for layer in convolutions} == {
            (dtype, net.dtype(dtype))
        }


@pytest.mark.parametrize("form", ["uint8", "uint8_bgr"])
def test_byte_inputs_cost_only_a_cast_and_a_transpose(form, model):
    built, picture = build(input=form, precision="fp32"), shapes.scene(0)[0]
    with read_back_model(built) as network, trtbuild.load(built, "cpu") as served:
        assert [layer.kind for layer in network._session.runner.network.__self__.layers[:3]] == [
            "CAST",
            "SHUFFLE",
            "CONVOLUTION",
        ]
        for candidate in (network, served):
            assert_same(rows(candidate.predict(picture)[0]), rows(model.predict(picture)[0]))
    assert built.manifest.inputs[0].shape == (1, 160, 160, 3)


def test_height_and_width_are_never_swapped():
    picture = np.full((64, 96, 3), 30, np.uint8)
    picture[6:38, 56:88] = (250, 200, 40)
    with read_back_model(build(size="64x96")) as network:
        assert_finds(rows(network.predict(picture)[0]), [[56, 6, 88, 38]], [1])


def test_a_dynamic_engine_works_down_to_its_smallest_size():
    built = build(min_size=32, max_size="256x320", max_batch=2, precision="fp32", conf=0.001)
    with read_back_model(built) as network, trtbuild.load(built, "cpu") as reference:
        for size in (32, "64x160", None, (256, 320)):
            picture = np.full((32, 32, 3), 30, np.uint8) if size == 32 else shapes.scene(0)[0]
            picture[6:26, 6:26] = 250
            assert_same(*(rows(m.predict(picture, size=size)[0]) for m in (network, reference)), conf=0.001)
        with pytest.raises(trtbuild.InputError, match="32x32 to 256x320"):
            reference.predict(picture, size=320)
        with pytest.raises(trtbuild.InputError, match="96 or 128"):
            reference.infer({"images": np.zeros((1, 3, 100, 128), np.float32)})


def test_nms_none_gives_raw_boxes_and_scores():
    with trtbuild.load(build(nms="none", verify=True), "cpu") as loaded:
        outputs = loaded.infer({"images": np.zeros((1, 3, 160, 160), np.float32)})
        assert {name: y.shape for name, y in outputs.items()} == {
            "bboxes": (1, 525, 4),
            "scores": (1, 525, 3),
        }
        with pytest.raises(trtbuild.InputError, match="raw tensors"):
            loaded.predict(shapes.scene(0)[0])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"size": "1080x1920"}, "height 1080 .* 1056 or 1088"),
        ({"size": "big"}, "'big' is not a size"),
        ({"size": 0}, "0 is not a size"),
        ({"min_size": 320}, "must not decrease"),
        ({"presicion": "fp16"}, "did you mean precision"),
        ({"precision": "fp64", "conf": 2}, "(?s)precision: .*conf: "),
        ({"conf": float("nan")}, "conf: "),
        ({"max_candidates": 5000}, "3840"),
        ({"opt_batch": 2}, "above max_batch"),
        ({"names": "a,b"}, "2 entries, and the model has 3"),
        ({"nms": "efficient"}, "Use nms=native"),
        ({"nms": "efficient", "plugins": "off"}, "plugins=off forbids"),
        ({"flavor": "tensorrt"}, "needs a GPU"),
        ({"target": "current"}, "needs a GPU"),
        ({"target": "sm90"}, "it offers sm75"),
        ({"calibration": [], "verify": True}, "holds no images"),
        ({"calibration": []}, "verify is off"),
    ],
    ids=str,
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(trtbuild.InputError, match=message):
        build(**options)


@pytest.mark.parametrize(
    "names", ["a, b c,d", "a\r\nb c\r\nd\r\n", '["a", "b c", "d"]', {2: "d", 0: "a", 1: "b c"}]
)
def test_names_in_any_usual_form(names):
    assert trtbuild.BuildOptions.parse({"names": names}).names == ("a", "b c", "d")


def test_targets():
    assert build(target="sm75").manifest.targets == ("sm75",)
    assert "sm75" not in build().manifest.targets


def test_rtx_refuses_a_gpu_that_it_cannot_run_on(monkeypatch):
    monkeypatch.setattr(targets, "gpus", lambda: (Gpu(0, "V100", "sm70"),))
    with pytest.raises(trtbuild.InputError, match=r"does not run on the V100 \(sm70\)"):
        build(flavor="rtx")
    assert targets.resolve_toolchain(trtbuild.BuildOptions(target="portable")).gpu is None


def test_a_foreign_plan_is_refused_naming_both_sides(bundle):
    old = bundle.manifest.model_copy(update={"tensorrt_version": "1.0.0"})
    with pytest.raises(
        trtbuild.DeviceError, match=f"rtx 1.0.0, and {bundle.manifest.tensorrt_version} is installed"
    ):
        check_loadable(old, Gpu(0, "L4", "sm89"))
    with pytest.raises(trtbuild.DeviceError, match=r"built for sm80.*the T4 is sm75"):
        check_loadable(bundle.manifest, Gpu(0, "T4", "sm75"))


def test_a_bundle_rebuilds_without_its_plan_and_keeps_its_options(bundle, tmp_path):
    folder = dataclasses.replace(bundle, plan=b"").save(tmp_path / "old")
    options = trtbuild.build(folder, size=96, conf=0.01, verify=False).manifest.options
    assert (options.size, options.max_batch, options.max_candidates) == ((96, 96), 4, 3840)
    assert options.names == bundle.manifest.names


def test_a_rebuilds_options_may_lean_on_the_bundles(bundle):
    requested = bundle.manifest.requested | {"patches": "2x2"}
    patched = dataclasses.replace(
        bundle, manifest=bundle.manifest.model_copy(update={"requested": requested})
    )
    options = prepare(patched, None, None, {"opt_batch": 2, "patch_layers": 3}).source.options
    assert (options.opt_batch, options.max_batch, options.patches, options.patch_layers) == (2, 4, (2, 2), 3)
    with pytest.raises(trtbuild.InputError, match="opt_batch 5 is above max_batch 4"):
        trtbuild.build(bundle, opt_batch=5)
    with pytest.raises(trtbuild.InputError, match="patch_layers needs patches"):
        trtbuild.build(bundle, patch_layers=3)


def test_an_unverified_build_imports_nothing_heavy():
    script = f"""if True:
        import sys, trtbuild, trtbuild_api.cli
        trtbuild.build({str(shapes.WEIGHTS)!r}, verify=False)
        print(sorted({{"torch", "fastapi", "cv2", "ultralytics", "matplotlib", "google.protobuf"}} & set(sys.modules)))
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
