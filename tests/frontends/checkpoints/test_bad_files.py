import io
import os
import pickle
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import torch

import trtbuild
from tests.support import shapes
from trtbuild.builder.frontends.checkpoints.checkpoint import read_checkpoint


def torch_file(value):
    content = io.BytesIO()
    torch.save(value, content)
    return content.getvalue()


def torchscript():
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), content)
    return content.getvalue()


def archive(entries):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as opened:
        for name, data in entries.items():
            opened.writestr(name, data)
    return content.getvalue()


def with_short_storage():
    with zipfile.ZipFile(io.BytesIO(torch_file({"w": torch.ones(1000, 1000)}))) as opened:
        return archive(
            {name: opened.read(name)[: 8 if "/data/" in name else None] for name in opened.namelist()}
        )


def npy_claiming(shape):
    content = io.BytesIO()
    np.lib.format.write_array_header_1_0(content, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return archive({"w.npy": content.getvalue()})


def bomb():
    content = io.BytesIO()
    with (
        zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as opened,
        opened.open("a/data.pkl", "w") as entry,
    ):
        for _ in range(300):
            entry.write(bytes(1 << 20))
    return content.getvalue()


def self_containing():
    module = torch.nn.Sequential()
    module._modules["again"] = module
    return torch_file(module)


FILES = {
    "empty": (lambda: b"", "is empty"),
    "LFS": (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS pointer"),
    "HTML": (lambda: b"\xef\xbb\xbf\n <!DOCTYPE html><html>", "HTML"),
    "image": (lambda: shapes.encode(shapes.scene(0)[0]), "PNG image"),
    "text": (lambda: b"hello there", "not in a known weights format"),
    "truncated zip": (lambda: torch_file(shapes.torch_model())[:50_000], "truncated or damaged zip"),
    "truncated pickle": (lambda: pickle.dumps(shapes.state_dict())[:50_000], "truncated or damaged"),
    "truncated safetensors": (lambda: shapes.WEIGHTS.read_bytes()[:100_000], "truncated or damaged"),
    "TorchScript": (torchscript, "TorchScript"),
    "zip of a checkpoint": (lambda: archive({"best.pt": b"x"}), r"other files \(best.pt\)"),
    "no weights": (lambda: torch_file({"epoch": 3}), "holds no weights, only the keys epoch"),
    "bomb": (bomb, "would expand to 300 MiB"),
    "short storage": (with_short_storage, r"w claims shape \[1000, 1000\]"),
    "expanded view": (
        lambda: torch_file({"w": torch.ones(1).expand(60000, 60000)}),
        r"claims shape \[60000, 60000\]",
    ),
    "shared storage": (
        lambda: torch_file(dict.fromkeys(map(str, range(1000)), torch.ones(10**5))),
        "more than the file",
    ),
    "npy header": (lambda: npy_claiming((60000, 60000)), r"claims shape \[60000, 60000\]"),
    "huge length": (lambda: b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little"), "truncated or damaged"),
    "huge memo index": (lambda: b"\x80\x02}r\xff\xff\xff\x7f.", "holds no weights"),
    "cycle": (self_containing, "levels of nesting"),
}


@pytest.mark.parametrize("kind", FILES)
def test_refused_by_name_before_memory_is_allocated(kind, tmp_path):
    make, message = FILES[kind]
    (path := tmp_path / "best.pt").write_bytes(make())
    build = trtbuild.build
    tracemalloc.start()
    try:
        with pytest.raises(trtbuild.InputError, match=message):
            build(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_pickled_callable_is_never_called(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    torch.save({"model": shapes.torch_model(), "extra": Trap()}, tmp_path / "a.pt")
    assert read_checkpoint(tmp_path / "a.pt").root.kind == "Detector"
    (tmp_path / "b.pt").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(trtbuild.InputError, match="mkdir, which was not imported or called"):
        read_checkpoint(tmp_path / "b.pt")
    assert not (tmp_path / "called").exists()


def test_a_pickled_module_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a.pt").write_bytes(b"\x80\x02ctrap\nrun\n)R.")
    with pytest.raises(trtbuild.InputError, match=r"trap\.run"):
        read_checkpoint(tmp_path / "a.pt")


def test_a_missing_file(tmp_path):
    with pytest.raises(trtbuild.InputError, match=r"nothing\.pt: No such file"):
        trtbuild.build(tmp_path / "nothing.pt")


@pytest.mark.parametrize("name", ["yolov8n-seg.pt", "yolo11n-cls-7class.pt", "yolo26n-1class.pt"])
def test_old_paths_getattr_and_transforms_open(name, data):
    checkpoint = read_checkpoint(data / "weights" / name)
    assert checkpoint.root["model"][0]["conv"].tensors["weight"].shape == (16, 3, 3, 3)
    assert checkpoint.names
