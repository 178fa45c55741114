"""Every kind of 8-bit bundle keeps answers for the check at load. Engines here run on the simulated device."""

import numpy as np
import onnx
import pytest
import torch

import trtbuild
from tests.frontends.onnx.models import model
from tests.support import shapes
from trtbuild.builder.reference.network.registry import MEANINGS
from trtbuild.runtime.selfcheck import check as selfcheck
from trtbuild.runtime.selfcheck import probes

LAYERS, WIDTH = 8, 16
ENDS = {
    "tensors": ("float[1,16,32,32]", "y = Identity(last)"),
    "classifier": ("float[1,16]", "pooled = MaxPool<kernel_shape=[32,32]>(last)  y = Flatten(pooled)"),
    "yolo": ("float[1,16,1024]", "rows = Reshape(last, table)  s = Sigmoid(rows)  y = Mul(s, sizes)"),
}


def quantised(kind):
    """Deep enough that a value which tips over to the next level tips many more."""
    random, weights, body = np.random.default_rng(0), {}, []
    for n in range(LAYERS):
        fan_in = WIDTH if n else 3
        weights[f"w{n}"] = np.float32(random.normal(0, (2 / 9 / fan_in) ** 0.5, (WIDTH, fan_in, 3, 3)))
        body.append(f"""q{n} = QuantizeLinear(x{n}, step, zero)  d{n} = DequantizeLinear(q{n}, step, zero)
            wq{n} = QuantizeLinear(w{n}, fine, zero)  wd{n} = DequantizeLinear(wq{n}, fine, zero)
            c{n} = Conv<pads=[1,1,1,1]>(d{n}, wd{n})  x{n + 1} = Relu(c{n})""")
    shape, end = ENDS[kind]
    text = f"(float[1,3,32,32] x0) => ({shape} y) {{ {' '.join(body)} last = Identity(c{LAYERS - 1}) {end} }}"
    numbers = {"step": np.float32(0.0571), "fine": np.float32(0.00613), "zero": np.int8(0)}
    sizes = np.float32([32] * 4 + [0.2] * 12).reshape(1, -1, 1)
    return model(text, table=np.int64([1, WIDTH, -1]), sizes=sizes, **numbers, **weights)


def build(kind, folder):
    if kind in ("int8", "fp8"):
        scenes = [shapes.scene(seed)[0] for seed in range(4)]
        return trtbuild.build(
            shapes.WEIGHTS, **shapes.OPTIONS, precision=kind, calibration=scenes, min_agreement=0
        )
    onnx.save(quantised(kind), folder / "net.onnx")
    return trtbuild.build(folder / "net.onnx", **{} if kind == "tensors" else {"head": kind})


def round_differently(monkeypatch):
    """As another GPU would: by about one step of FP16."""
    exact, random = MEANINGS["CONVOLUTION"], torch.Generator().manual_seed(0)

    def convolution(*operands):
        y = exact(*operands)
        return y * (1 + 5e-4 * torch.randn(y.shape[1], 1, 1, generator=random.manual_seed(0)))

    monkeypatch.setitem(MEANINGS, "CONVOLUTION", convolution)


@pytest.mark.parametrize("kind", [*ENDS, "int8", "fp8"])
def test_another_gpu_passes_with_room_and_a_wrong_engine_is_refused(simulated, tmp_path, monkeypatch, kind):
    bundle, seen = build(kind, tmp_path), []
    assert bundle.manifest.self_check

    def recorded(*arguments):
        seen.append(probes.compare_probes(*arguments))
        return seen[-1]

    with monkeypatch.context() as patch:
        patch.setattr(selfcheck, "compare_probes", recorded)
        round_differently(patch)
        trtbuild.load(bundle, "cuda").close()
    assert seen and all(seen)  # each plan had something to be compared on
    assert max(check.measured / check.limit for checks in seen for check in checks) <= 0.5
    simulated.change(gpus=["L40S"], wrong_by=0.5)
    with pytest.raises(trtbuild.DeviceError, match="engine failed its self-check"):
        trtbuild.load(bundle, "cuda")


@pytest.mark.parametrize("kind", ["classifier", "yolo"])
def test_a_build_that_only_rounds_differently_is_inconclusive_and_a_wrong_one_fails(
    simulated, tmp_path, monkeypatch, kind
):
    round_differently(monkeypatch)
    manifest = build(kind, tmp_path).manifest
    assert manifest.verification.status == "inconclusive" and manifest.self_check
    assert any("next 8-bit level" in note for note in manifest.verification.notes)
    simulated.change(wrong_by=0.5)
    with pytest.raises(trtbuild.VerificationError):
        build(kind, tmp_path)
