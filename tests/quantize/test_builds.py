"""INT8 and FP8 builds, from images to a bundle."""

import io
import weakref
import zipfile

import numpy as np
import pytest

import trtbuild
from tests.quantize.conftest import SCENES, build
from tests.support import shapes
from tests.support.detections import assert_same, rows
from tests.support.graphs import document, node
from tests.support.invented import PICTURES, SIZE, invent
from tests.support.networks import network_of, read_back_model
from tests.support.server import Server, assert_problem, cli
from trtbuild.builder import samples
from trtbuild.builder.compiler import targets
from trtbuild.builder.frontends import graphs
from trtbuild.builder.graph import rewrite
from trtbuild.builder.passes.pipeline import as_layers
from trtbuild.builder.quantize.budget import _fewest
from trtbuild.builder.reference.network.record import layers_of
from trtbuild.runtime.device.gpu import Gpu

UNSEEN = shapes.scene(9)[0]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_network_is_8_bit_and_finds_what_fp32_does(precision, request, model):
    bundle = request.getfixturevalue(precision)
    manifest, report = bundle.manifest, bundle.manifest.quantization
    assert (manifest.verification.status, report.calibration_images, report.held_out_images) == (
        "passed",
        2,
        2,
    )
    assert report.agreement >= 0.9
    with network_of(bundle) as net:
        layers = list(layers_of(net.trt, net.definition))
        assert {layer.to_type for kind, layer in layers if kind == "QUANTIZE"} == {net.dtype(precision)}
        restored = {layer.get_output(0).name for kind, layer in layers if kind == "DEQUANTIZE"}
        narrow = [layer for kind, layer in layers if kind == "CONVOLUTION" and layer.num_inputs == 2]
        assert len(narrow) == len(report.scales) > 20
        assert {layer.get_input(index).name for layer in narrow for index in (0, 1)} <= restored
    with read_back_model(bundle) as network, trtbuild.load(bundle, "cpu") as simulated:
        built, served, exact = (rows(m.predict(UNSEEN)[0]) for m in (network, simulated, model))
    assert_same(built, served, iou=0.9, score=0.05)
    assert_same(served, exact, iou=0.9, score=0.05)
    assert np.abs(served - exact).max() > 0.01  # the CPU does round


def test_the_first_and_last_layers_stay_in_fp16(int8):
    last = [f"model.22.{branch}.{level}.2" for branch in ("cv2", "cv3") for level in range(3)]
    assert sorted(int8.manifest.quantization.unsuited_layers) == ["model.0.conv", *last]
    assert 0.7 < int8.manifest.quantization.share < 0.95
    assert int8.manifest.batchable


def test_the_budget_finds_the_layer_that_rounding_ruins():
    """One channel that is huge and unused leaves no levels for the others, and changes nothing in FP32."""
    weights = {key: value.astype(np.float32) for key, value in shapes.state_dict().items()}
    for key in ("weight", "bias"):
        weights[f"model.3.bn.{key}"][0] = np.abs(weights[f"model.3.bn.{key}"][0]) * 1000 + 1
    weights["model.4.cv1.conv.weight"][:, 0] /= 1000
    options = shapes.OPTIONS | {"precision": "int8", "calibration": SCENES, "verify": False, "target": "sm89"}
    careless, careful = (
        trtbuild.build(weights, **options, min_agreement=minimum).manifest.quantization
        for minimum in (0, 0.97)
    )
    assert (careless.sensitive_layers, careful.sensitive_layers[0]) == ((), "model.4.cv1.conv")
    assert careless.agreement < 0.97 <= careful.agreement
    assert careless.share > careful.share


@pytest.mark.parametrize("passes_from", [0, 1, 7, 30])
def test_the_search_stops_at_the_first_count_that_is_enough(passes_from):
    tried = []
    found = [
        _fewest(lambda count: tried.append(count) or count >= passes_from, least, 20) for least in (0, 3)
    ]
    assert found == [min(passes_from, 20), min(max(passes_from, 3), 20)]
    assert len(tried) <= 14
    assert max(tried) < 20


def test_a_budget_that_no_layer_meets_is_refused(monkeypatch):
    monkeypatch.setattr("trtbuild.builder.quantize.agreement.Judge.agreement", lambda *_: 0.99)
    with pytest.raises(trtbuild.InputError, match=r"0.9900 with just one layer.*Lower min_agreement"):
        build(min_agreement=1, calibration=SCENES[:2])


def test_agreement_is_inconclusive_if_fp32_finds_nothing():
    manifest = build(calibration=[np.full((160, 160, 3), 114, np.uint8)] * 2).manifest
    assert manifest.quantization.agreement is None
    assert "inconclusive" in manifest.notes[-1]


def test_verification_catches_a_wrong_scale(int8, monkeypatch):
    def wrong_scale(g, node, inputs):
        wrong = node.op == "quantize" and node.scope == "model.3.conv"
        return [g.op("quantize", *inputs, format="int8", scale=node.attrs["scale"] / 8)] if wrong else None

    monkeypatch.setattr(graphs, "as_layers", lambda *given: rewrite(as_layers(*given), wrong_scale))
    with pytest.raises(trtbuild.VerificationError, match=r"(?s)quantised reference.*class_logits: RMS"):
        trtbuild.build(int8, target="sm89")


def test_a_rebuild_needs_no_images(int8, tmp_path):
    folder, quick = int8.save(tmp_path / "old"), {"verify": False, "target": "sm75"}
    again = trtbuild.build(folder, min_size=64, size=96, max_size=192, **quick).manifest
    assert (again.quantization, again.options.min_agreement) == (int8.manifest.quantization, 0.9)
    assert "of size 160x160" in again.notes[-1]
    plain = trtbuild.build(int8, precision="fp16", **quick).manifest
    assert (plain.quantization, plain.options.min_agreement) == (None, None)
    for options, message in (
        ({"min_agreement": 0.99}, "are for min_agreement=0.9"),
        ({"precision": "fp8"}, "needs calibration"),
        ({"target": "sm86", "precision": "fp8"}, "sm86 has no FP8"),
    ):
        with pytest.raises(trtbuild.InputError, match=message):
            trtbuild.build(folder, **options)


def test_fp8_is_only_for_gpus_that_have_it(fp8, monkeypatch):
    assert fp8.manifest.targets[0] == "sm89"
    monkeypatch.setattr(targets, "gpus", lambda: (Gpu(0, "A10", "sm86"),))
    with pytest.raises(trtbuild.InputError, match=r"the A10 \(sm86\) has no FP8"):
        build(precision="fp8", target="auto", flavor="rtx")
    portable = targets.resolve_toolchain(trtbuild.BuildOptions(precision="fp8", target="portable"))
    assert (portable.targets, portable.gpu) == (fp8.manifest.targets, None)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"calibration": None}, "needs calibration"),
        ({"calibration": []}, "holds no images"),
        ({"calibration": SCENES[:1]}, "at least 2"),
        ({"calibration": [*SCENES * 3, b"text"]}, "not an image"),
        ({"calibration": "nowhere"}, "Cannot read nowhere"),
        ({"min_agreement": 97}, "min_agreement: "),
        ({"precision": "fp16", "min_agreement": 0.9}, "is for int8 and fp8"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_bad_requests_name_the_cause(options, message):
    with pytest.raises(trtbuild.InputError, match=message):
        build(**options)


def test_a_graph_with_no_images_is_refused():
    with pytest.raises(trtbuild.InputError, match="calibrated on images"):
        trtbuild.build(document({"x": [1, 4]}, node("relu", "x")), precision="int8", calibration=SCENES)


def test_images_are_not_kept_and_a_large_set_is_sampled_evenly(monkeypatch):
    decoded, alive = [], []

    def read_image(image, *_, **__):
        alive.append(sum(picture() is not None for picture in decoded))
        decoded.append(weakref.ref(picture := image.copy()))
        return picture

    monkeypatch.setattr(samples, "read_image", read_image)
    monkeypatch.setattr(samples, "MAX_SAMPLES", 1)
    monkeypatch.setattr(samples, "MAX_CALIBRATION_IMAGES", 6)
    report = build(calibration=SCENES * 5, size=64, min_agreement=0).manifest.quantization
    assert (report.calibration_images, report.held_out_images, max(alive)) == (3, 3, 1)
    assert samples.spread(range(20), 4) == [0, 5, 10, 15]


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolov8n-cls", "yolo26n-obb", "yolov8n-pose"])
def test_other_tasks(name, ultralytics, full, tmp_path):
    if not full and name.endswith(("obb", "pose")):
        pytest.skip("needs --full")
    path, classifies = invent(f"{name}.yaml", tmp_path), name.endswith("cls")
    for precision in ("int8", "fp8") if full else ("int8",):
        options = {"precision": precision, "calibration": PICTURES, "min_agreement": 0, "target": "sm89"}
        manifest = trtbuild.build(path, size=SIZE[0] if classifies else SIZE, **options).manifest
        assert manifest.verification.status == "passed"
        assert manifest.quantization.metric == ("top-1" if classifies else "mAP50-95")
        assert manifest.quantization.share > 0.6


def test_inspect_reports_the_budget(int8, tmp_path):
    shown = cli("inspect", int8.save(tmp_path / "int8.trt")).stdout
    assert "% of the multiply-adds in int8, calibrated on 2 image(s)" in shown
    assert "simulated on 2 held-out image(s); min_agreement 0.9" in shown


def test_over_http(tmp_path):
    def submit(*files):
        files = [("calibration", file) for file in files]
        return server.submit(files=files, precision="int8", size=64, min_agreement=0, target="sm89")

    image, content = shapes.encode(SCENES[0]), io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in ("a.png", str(tmp_path / "absolute.png"), "../../../../../../outside.png"):
            archive.writestr(name, image)
        for name in (".DS_Store", "__MACOSX/._a.png", "labels/a.txt", "folder.png/"):
            archive.writestr(name, "")
    with Server(tmp_path, max_pixels=60_000) as server:
        first, again = (submit(("set.zip", content.getvalue())).json() for _ in range(2))
        (engine,) = first["engine_ids"]
        assert again["engine_ids"] == [engine]
        report = server.http.get(f"/v1/engines/{engine}").json()["manifest"]["quantization"]
        assert (report["calibration_images"], report["held_out_images"]) == (1, 1)
        # Other images are not a cache hit, so they are checked.
        assert_problem(submit(image, shapes.encode(np.zeros((300, 300, 3), np.uint8))), 413, "60,000")
    assert not list(tmp_path.rglob("*.png"))
