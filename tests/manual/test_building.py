"""The manual's U-Net builds from a module and from ONNX, and gives torch's labels."""

import shlex

import numpy as np
import pytest
import torch
from PIL import Image

import trtbuild
from tests.api.test_eval import run
from tests.frontends.pytorch.test_maps import UNet
from tests.support import shapes
from tests.support.manual import examples

pytestmark = pytest.mark.models
STREET = Image.fromarray(shapes.scene(0, 300, 400)[0])


@pytest.fixture
def unet(tmp_path, monkeypatch):
    """Untrained, with scores that are centred on this image so that each class wins somewhere."""
    monkeypatch.chdir(tmp_path)
    STREET.save("street.jpg")
    torch.manual_seed(0)
    model = UNet().eval()
    model.last.bias.data -= model(as_input()).mean((0, 2, 3)).detach()
    return model


def as_input():
    pixels = np.array(Image.open("street.jpg").resize((256, 256), Image.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def assert_is_torchs(result, unet):
    scores = torch.nn.functional.interpolate(unet(as_input()), (300, 400), mode="bilinear")
    assert sorted(result.names) == ["background", "car", "road"]
    assert np.mean(result.semantic_mask == scores[0].argmax(0).numpy()) > 0.99


def test_from_a_module(unet):
    pytest.importorskip("onnxscript")
    exec(*examples("pytorch.md", "Modules"), program := {"unet": unet})
    assert program["bundle"].manifest.verification.status == "passed"
    assert_is_torchs(program["result"], unet)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the older exporter is the faster
def test_from_onnx(unet, tmp_path):
    open_size = {"x": {2: "height", 3: "width"}}
    torch.onnx.export(
        unet, (as_input(),), "unet.onnx", input_names=["x"], dynamic_axes=open_size, dynamo=False
    )
    (commands,) = examples("onnx.md", "A U-Net", "sh")
    for command in commands.splitlines():
        assert run(*shlex.split(command)[1:]).exit_code == 0
    assert (tmp_path / "drawn/street.jpg").exists()
    assert_is_torchs(trtbuild.load("unet.trt").predict("street.jpg")[0], unet)
