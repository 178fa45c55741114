"""A real Triton reads the exported config. It has no TensorRT backend, so its Python backend stands in for the plan."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tritonclient.http as client

import trtbuild
from tests.support import shapes, triton
from trtbuild.builder.exports.triton.repository import export_to_triton

pytestmark = pytest.mark.skipif(not triton.is_installed(), reason=triton.MISSING)
NAMES = ['a"} backend: "x\\ # é猫', "b", "c"]


def test_triton_reads_the_exported_config(tmp_path):
    bundle = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, max_batch=4, verify=False)
    relabelled = {
        "flavor": "tensorrt",
        "targets": ("sm89",),
        "tensorrt_version": "10.13.3.9",
        "names": tuple(NAMES),
    }
    path = replace(bundle, manifest=bundle.manifest.model_copy(update=relabelled)).save(tmp_path / "net.trt")
    models, outputs = tmp_path / "models", {y.name: y for y in bundle.manifest.outputs}
    for name in ("exported", "stand_in"):
        export_to_triton(path, models, name, None)
    config = models / "stand_in/config.pbtxt"
    config.write_text(config.read_text().replace('platform: "tensorrt_plan"', 'backend: "python"'))
    ones = (f"pb.Tensor({y.name!r}, np.ones({(2, *y.shape[1:])}, {y.dtype!r}))" for y in outputs.values())
    triton.add_python_model(config.parent, f"[{', '.join(ones)}]")

    flags = ("--exit-on-error", "false", "--model-control-mode", "explicit")
    with (
        triton.triton_server(models, *flags) as server,
        client.InferenceServerClient(f"127.0.0.1:{server.port}") as connected,
    ):
        with pytest.raises(client.InferenceServerException, match="backend library for backend 'tensorrt'"):
            connected.load_model("exported")
        connected.load_model("stand_in")
        read = connected.get_model_config("stand_in")
        images = np.zeros((2, 3, shapes.SIZE, shapes.SIZE), np.float32)
        given = client.InferInput("images", images.shape, "FP32").set_data_from_numpy(images)
        answer = connected.infer("stand_in", [given])
    assert (read["max_batch_size"], read["cc_model_filenames"]) == (4, {"8.9": "model.sm89.plan"})
    assert json.loads(read["parameters"]["names"]["string_value"]) == NAMES
    for name, y in outputs.items():
        assert answer.as_numpy(name).shape == (2, *y.shape[1:])
