"""Folders and archives that must be refused, before any library acts on them."""

import importlib.util
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import trtbuild
from trtbuild import InputError


def folder_of(path, config):
    (path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    save_file({"fc.weight": np.zeros((2, 512), np.float32)}, path / "model.safetensors")
    return path


def test_a_saved_program_is_refused_with_the_python_that_builds_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        archive.writestr("net/archive_format", "pt2")
    with pytest.raises(InputError, match=r"trtbuild.build\(torch.export.load\('net.pt2'\)\)"):
        trtbuild.build(tmp_path / "net.pt2")


def test_without_the_extra_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        "trtbuild.core.install.find_spec", lambda name: None if name == "onnxscript" else find(name)
    )
    for model in (torch.nn.ReLU(), folder_of(tmp_path, {"model_type": "vit"})):
        with pytest.raises(InputError, match=r"needs onnxscript. Run: pip install 'trtbuild\[models\]'"):
            trtbuild.build(model)


@pytest.mark.models
@pytest.mark.usefixtures("models_extra")
class TestWithTheLibraries:
    @pytest.fixture(autouse=True)
    def _no_requests(self, monkeypatch):
        """Whatever a config says, the hub's client is never asked to send anything."""
        import huggingface_hub

        def refuse(*_, **__):
            pytest.fail("a request was about to be made")

        monkeypatch.setattr(type(huggingface_hub.get_session()), "send", refuse)

    @pytest.mark.parametrize(
        ("config", "message"),
        [
            ("{", "config.json is not valid JSON"),
            ({}, "has no model_type"),
            ({"model_type": "bert"}, "Load any other in Python"),
            ({"model_type": "detr", "architectures": ["DetrForSegmentation"]}, "This is DetrForSegmentation"),
            (
                {"model_type": "vit", "auto_map": {"AutoModel": "own.Model"}},
                "code of its own, which is never run",
            ),
            ({"model_type": "detr", "backbone": "someone/resnet"}, "Nothing is downloaded"),
            (
                {
                    "model_type": "detr",
                    "backbone_config": {"model_type": "timm_backbone", "backbone": "hf-hub:a/b"},
                },
                "Nothing is downloaded",
            ),
            ({"architecture": "local-dir:weights"}, "no other file is read"),
            (
                {"architecture": "resnet18", "model_args": {"checkpoint_path": "other.pth"}},
                "'checkpoint_path'",
            ),
            ({"architecture": "resnet18", "model_args": {"pretrained": True}}, "'pretrained'"),
            ({"architecture": "resnet19"}, "has no architecture 'resnet19'"),
            ({"architecture": "resnet10t"}, r"(?s)not those of timm's resnet10t.*conv1.0.weight is missing"),
            (
                {"model_type": "resnet", "depths": [1], "hidden_sizes": [8]},
                "(?s)not those of ResNet.* is missing",
            ),
        ],
    )
    def test_a_config_is_refused_with_its_cause(self, tmp_path, config, message):
        with pytest.raises(InputError, match=message):
            trtbuild.build(folder_of(tmp_path, config))

    def test_pickled_weights_are_not_loaded(self, tmp_path):
        class Marker:
            def __reduce__(self):
                return open, (str(tmp_path / "ran"), "w")

        (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
        with pytest.raises(InputError, match=r"no model.safetensors or pytorch_model.bin"):
            trtbuild.build(tmp_path)
        (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))
        with pytest.raises(InputError, match="not imported or called"):
            trtbuild.build(tmp_path)
        assert not (tmp_path / "ran").exists()

    @pytest.mark.parametrize(
        ("family", "message"),
        [("resnet_18", "Did you mean resnet18"), ("timm/hf-hub:a/b", "Nothing is downloaded")],
    )
    def test_a_family_is_only_an_installed_architecture(self, family, message):
        with pytest.raises(InputError, match=message):
            trtbuild.build({"fc.weight": np.zeros((2, 512), np.float32)}, family=family)
