"""INT8 and FP8 builds of ONNX and torch models."""

import numpy as np
import onnx
import pytest
import torch

import trtbuild
from tests.frontends.onnx.models import model
from tests.quantize.conftest import SCENES
from trtbuild import InputError
from trtbuild.builder.frontends.onnx.qdq import Quantizer
from trtbuild.builder.stages import prepare
from trtbuild.core.tasks import TASKS
from trtbuild.runtime.onnx.session import import_onnxruntime

RANDOM = np.random.default_rng(0)
SHAPES = {
    "w0": (16, 3, 3, 3),
    "w1": (16, 16, 3, 3),
    "w2": (16, 16, 3, 3),
    "w3": (32, 16, 1, 1),
    "w4": (16, 32, 1, 1),
}
WEIGHTS = {name: RANDOM.normal(0, (2 / np.prod(x[1:])) ** 0.5, x) for name, x in SHAPES.items()}
WEIGHTS |= {
    name: RANDOM.normal(0, 0.2, x)
    for name, x in {"m": (32, 16), "g": (32, 16), "fc": (32, 5), "b": 16}.items()
}
BODY = """
    c0 = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w0)  r0 = Relu(c0)
    c1 = Conv<pads=[1,1,1,1]>(r0, w1, b)  r1 = Relu(c1)
    c2 = Conv<pads=[1,1,1,1]>(r1, w2)  sum = Add(c2, r0)  r2 = Relu(sum)
    c3 = Conv(r2, w3)  r3 = Relu(c3)"""
CLASSES = """pooled = ReduceMean<axes=[2,3], keepdims=0>(r3)
    h = MatMul(pooled, m)  r4 = Relu(h)  k = Gemm<transB=1>(r4, g)  y = MatMul(k, fc)"""
BOXES = "c4 = Conv(r3, w4)  rows = Reshape(c4, table)  s = Sigmoid(rows)  y = Mul(s, sizes)"
TENSORS = np.float32(RANDOM.normal(size=(24, 3, 32, 32)))


def save(folder, end=CLASSES, opset=17, dtype=np.float32, **changed):
    kind = "float" if dtype == np.float32 else "float16"
    weights = {name: x.astype(dtype) for name, x in (WEIGHTS | changed).items()}
    weights |= {"table": np.int64([0, 16, -1]), "sizes": np.float32([32] * 4 + [0.4] * 12).reshape(1, -1, 1)}
    made = model(f"({kind}[n,3,32,32] x) => ({kind}[] y) {{ {BODY} {end} }}", opset, **weights)
    onnx.save(made, folder / "net.onnx")
    return folder / "net.onnx"


def build(source, **options):
    defaults = {
        "precision": "int8",
        "calibration": TENSORS,
        "min_agreement": 0,
        "target": "sm89",
        "verify": False,
    }
    return trtbuild.build(source, **defaults | options)


def run(bundle, x):
    with trtbuild.load(bundle, "cpu") as loaded:
        return np.concatenate([loaded.infer({"x": row[None]})["y"] for row in x])


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    return build(save(tmp_path_factory.mktemp("onnx")), max_batch=2, verify=True)


@pytest.mark.parametrize(
    "precision, form", [("int8", {"opset": 11}), ("fp8", {}), ("int8", {"dtype": np.float16})], ids=str
)
def test_the_cpu_simulates_a_model_of_tensors_and_agreement_is_its_own(tmp_path, precision, form):
    path, x = save(tmp_path, **form), TENSORS.astype(form.get("dtype", np.float32))
    bundle = build(path, precision=precision, verify=True)
    manifest, report = bundle.manifest, bundle.manifest.quantization
    assert (manifest.options.precision, manifest.verification.status) == (precision, "passed")
    assert manifest.verification.network_run and manifest.self_check
    assert (list(report.scales), report.unsuited_layers) == (["c1", "c2", "c3", "h", "k"], ("c0", "y"))
    eight_bit = 256 * (2 * 16 * 16 * 9 + 32 * 16) + 2 * 32 * 16
    assert report.share == pytest.approx(eight_bit / (eight_bit + 256 * 16 * 27 + 32 * 5))
    assert (report.calibration_images, report.held_out_images) == (12, 12)
    exact, found = (run(each, x[1::2]) for each in (trtbuild.build(path, verify=False), bundle))
    error = np.sqrt(np.mean(np.float64(found - exact) ** 2)) / exact.std(dtype=float)
    assert 0 < error < 0.15 and report.agreement == pytest.approx(1 - error, abs=1e-4)


def test_pairs_are_in_fp16_and_where_tensorrt_fuses_them(int8):
    source, toolchain, *_ = prepare(int8, None, None, {})
    nodes = {node.name: node for node in source.given.graph}
    makers = {
        name: [x.producer() and x.producer().op_type for x in nodes[name].inputs]
        for name in ("c0", "c1", "k")
    }
    pair = ["DequantizeLinear"] * 2
    assert makers == {"c0": ["Cast", None], "c1": [*pair, None], "k": pair}
    assert nodes["sum"].inputs[1] is nodes["c1"].inputs[0]
    with source.define(toolchain) as net:
        layers = map(net.definition.get_layer, range(net.definition.num_layers))
        assert {x.get_output(0).dtype.name for x in layers if x.type.name == "DEQUANTIZE"} == {"HALF"}


def test_the_budget_finds_the_layer_that_rounding_ruins(tmp_path):
    w1, w2 = WEIGHTS["w1"].copy(), WEIGHTS["w2"].copy()
    w1[0] *= 1000
    w2[:, 0] /= 1000
    path = save(tmp_path, w1=w1, w2=w2)
    careless, careful = (build(path, min_agreement=x).manifest.quantization for x in (0, 0.97))
    assert (careless.sensitive_layers, careful.sensitive_layers[0]) == ((), "c2")
    assert careless.agreement < 0.97 <= careful.agreement


def test_a_rebuild_needs_no_samples(int8, tmp_path):
    again = trtbuild.build(int8.save(tmp_path / "old"), max_batch=3, verify=False)
    assert again.manifest.quantization == int8.manifest.quantization
    np.testing.assert_array_equal(run(again, TENSORS[:2]), run(int8, TENSORS[:2]))
    assert trtbuild.build(int8, precision="fp32", verify=False).manifest.quantization is None
    with pytest.raises(InputError, match="fp8 needs calibration"):
        trtbuild.build(int8, precision="fp8")


def test_verification_catches_a_wrong_scale(int8, monkeypatch):
    right = Quantizer.quantized

    def wrong(self, scales, half=None):
        return right(self, {**scales, "c2": scales["c2"] / (8 if half else 1)}, half)

    monkeypatch.setattr(Quantizer, "quantized", wrong)
    with pytest.raises(trtbuild.VerificationError, match="y: RMS"):
        trtbuild.build(int8, calibration=TENSORS, max_batch=1)


@pytest.mark.parametrize(
    "head, end, metric",
    [("classifier", CLASSES, "top-1"), ("yolo", BOXES, "mAP50-95")],
    ids=["classifier", "yolo"],
)
def test_a_model_of_images_is_judged_by_its_task_and_checks_itself(simulated, tmp_path, head, end, metric):
    bundle = build(save(tmp_path, end), head=head, calibration=SCENES, verify=True, target="auto")
    report, verification = bundle.manifest.quantization, bundle.manifest.verification
    assert (report.metric, verification.status, verification.engine_run) == (metric, "passed", True)
    assert report.agreement > 0.5
    assert {"class scores", "probabilities as logits"} & {check.what for check in verification.checks}
    with trtbuild.load(bundle, "cuda") as engine, trtbuild.load(bundle, "cpu") as cpu:
        assert engine.predict(SCENES[:1])[0].scores[0] == pytest.approx(
            cpu.predict(SCENES[:1])[0].scores[0], abs=0.02
        )
    with pytest.raises(InputError, match="scales are for its own channels"):
        trtbuild.build(bundle, mean=0.1)
    simulated.change(gpus=["L40S"], wrong_by=0.5)
    with pytest.raises(trtbuild.DeviceError, match="engine failed its self-check"):
        trtbuild.load(bundle, "cuda")


@pytest.mark.parametrize("head", ["semantic", "depth", "embedding"])
def test_maps_and_embeddings_agree_in_their_own_terms(tmp_path, head):
    end = {
        "semantic": "y = Identity(c4)",
        "depth": "y = ReduceMax<axes=[1]>(c4)",
        "embedding": "y = ReduceMax<axes=[2,3], keepdims=0>(c4)",
    }
    manifest = build(
        save(tmp_path, f"c4 = Conv(r3, w4)  {end[head]}"), head=head, calibration=SCENES, verify=True
    ).manifest
    assert (manifest.verification.status, manifest.quantization.metric) == (
        "passed",
        TASKS[head].agreement_metric,
    )
    assert manifest.quantization.agreement > 0.9 and manifest.self_check


@pytest.mark.parametrize(
    "options, message",
    [
        ({"calibration": None}, "needs calibration"),
        ({"calibration": TENSORS[:1]}, "at least 2"),
        ({"calibration": [*TENSORS[:9], TENSORS[0] * np.nan]}, "NaN"),
        ({"calibration": [*TENSORS[:9], TENSORS[0, :2]]}, "calibration: "),
        ({"calibration": SCENES}, "does not say how it takes them"),
        ({"precision": "fp16", "calibration": None}, "is for int8 and fp8"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_bad_requests_name_the_cause(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        build(save(tmp_path), **options)


def test_a_model_with_no_layer_to_quantise_is_refused(tmp_path):
    onnx.save(model("(float[n,3,32,32] x) => (float[n,3,32,32] y) { y = Relu(x) }"), tmp_path / "net.onnx")
    with pytest.raises(InputError, match="No layer of this model can run in int8"):
        build(tmp_path / "net.onnx")


def test_tune_tries_8_bits(simulated, tmp_path):
    present = trtbuild.build(save(tmp_path))
    simulated.change(pace={"QUANTIZE": 0.6})
    tuned = trtbuild.tune(present, calibration=TENSORS[:4], allow=["int8"], min_agreement=0.5).manifest
    assert (tuned.tuning.kept, tuned.options.precision) == (("int8",), "int8")


def quantised_elsewhere(folder, **settings):
    import_onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rows = iter(TENSORS[:2])

        def get_next(self):
            return next(({"x": row[None]} for row in self.rows), None)

    quantization.quantize_static(save(folder), folder / "int8.onnx", Reader(), **settings)
    return folder / "int8.onnx"


def test_onnx_runtimes_defaults_are_refused_with_the_settings_that_build_and_keep_their_scales(tmp_path):
    with pytest.raises(InputError, match=r"a quantised bias.*zero point that is not 0") as refusal:
        trtbuild.build(quantised_elsewhere(tmp_path))
    from onnxruntime.quantization import QuantFormat, QuantType

    with pytest.raises(InputError, match=r"integer ops.*QuantFormat.QDQ"):
        trtbuild.build(quantised_elsewhere(tmp_path, quant_format=QuantFormat.QOperator))
    advice = str(refusal.value).partition("quantize_static with ")[2].removesuffix(".")
    path = quantised_elsewhere(
        tmp_path, **eval(f"dict({advice})", {"QuantFormat": QuantFormat, "QuantType": QuantType})
    )
    bundle = build(path, min_agreement=None, verify=True)
    assert (bundle.manifest.quantization, bundle.source) == (None, path.read_bytes())
    assert any("keeps their scales" in note for note in bundle.manifest.notes)
    with pytest.raises(InputError, match=r"min_agreement: .*keeps their scales"):
        build(path)


@pytest.mark.models
def test_a_torch_transformer_is_calibrated():
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), torch.nn.Linear(32, 4)
    )
    manifest = build(module, shapes="input:1..2x32x32", calibration=TENSORS[:, 0], verify=True).manifest
    assert (manifest.verification.status, len(manifest.quantization.scales)) == ("passed", 4)
    assert manifest.quantization.agreement > 0.97


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated")
def test_a_module_that_was_trained_with_quantisation_keeps_its_scales():
    from torch.ao import quantization as ao

    torch.manual_seed(0)
    signed = {
        "dtype": torch.qint8,
        "qscheme": torch.per_tensor_symmetric,
        "quant_min": -128,
        "quant_max": 127,
    }
    module = torch.nn.Sequential(ao.QuantStub(), torch.nn.Conv2d(3, 8, 3))
    module.qconfig = ao.QConfig(
        ao.FusedMovingAvgObsFakeQuantize.with_args(**signed), ao.default_per_channel_weight_fake_quant
    )
    module = ao.prepare_qat(module)
    module(torch.tensor(TENSORS))
    module[
        1
    ].weight.data *= 0.9  # each largest weight lies between two levels, where torch may round otherwise
    bundle, x = trtbuild.build(module, size=32), TENSORS[:1] / 4
    assert (bundle.manifest.options.precision, bundle.manifest.verification.status) == ("int8", "passed")
    expected = module.apply(ao.disable_observer)(torch.tensor(x)).detach().numpy()
    with trtbuild.load(bundle, "cpu") as loaded:
        assert np.mean(np.abs(loaded.infer({"input": x})["output"] - expected) > 1e-5) < 0.001


@pytest.mark.models
def test_a_trained_resnet_passes_from_64_photos(full, coco):
    if not full:
        pytest.skip("only with --full")
    pytest.importorskip("timm")
    from huggingface_hub import snapshot_download

    folder = snapshot_download("timm/resnet50.a1_in1k", allow_patterns=["*.json", "*.safetensors"])
    manifest = trtbuild.build(folder, precision="int8", calibration=coco[:64]).manifest
    print(manifest.quantization, manifest.verification)
    assert manifest.verification.status == "passed" and manifest.self_check
    assert manifest.quantization.agreement >= 0.97 and manifest.quantization.share > 0.5
