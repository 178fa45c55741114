"""Every way to store the same weights gives the same graph."""

import collections
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support import shapes
from trtbuild.builder.frontends.read import read_model
from trtbuild.builder.graph.storage import dump_graph
from trtbuild.core.bundle.options import BuildOptions


def contents(model, **options):
    graph = read_model(model, BuildOptions.parse({"size": 160} | options)).graph
    nodes = [(node.op, dict(node.attrs), [x.shape for x in node.outputs]) for node in graph.nodes]
    return nodes, [x.data.tobytes() for x in graph.constants()]


def prefixed(prefix):
    return {
        prefix + key.removeprefix("model."): value for key, value in shapes.torch_model().state_dict().items()
    }


def zeroed_model():
    model = shapes.torch_model()
    torch.nn.init.zeros_(model.model[0].conv.weight)
    return model


def pickled(protocol, convert=dict):
    return lambda path: path.write_bytes(pickle.dumps(convert(shapes.state_dict()), protocol))


def saved(make, **settings):
    return lambda path: torch.save(make(), path, **settings)


def npz(save):
    def write(path):
        with path.open("wb") as file:
            save(file, **{key: np.array(value, order="F") for key, value in shapes.state_dict().items()})

    return write


WRITERS = {
    "whole model": saved(shapes.torch_model),
    "checkpoint": saved(lambda: {"model": shapes.torch_model(), "ema": None, "epoch": 3}),
    "half ema, no model": saved(lambda: {"model": None, "ema": shapes.torch_model().half()}),
    "ema wins": saved(lambda: {"model": zeroed_model(), "ema": shapes.torch_model()}),
    "DataParallel": saved(lambda: {"model": torch.nn.DataParallel(shapes.torch_model())}),
    "channels last": saved(lambda: shapes.torch_model().to(memory_format=torch.channels_last)),
    "float64": saved(lambda: shapes.torch_model().double().state_dict()),
    "protocol 5": saved(shapes.torch_model, pickle_protocol=5),
    "legacy model": saved(shapes.torch_model, _use_new_zipfile_serialization=False),
    "legacy state dict": saved(lambda: prefixed("model."), _use_new_zipfile_serialization=False),
    "under state_dict": saved(lambda: {"state_dict": prefixed("model."), "step": torch.tensor(1)}),
    "under model": saved(lambda: {"model": prefixed("model.")}),
    **{
        f"prefix {p!r}": saved(lambda p=p: prefixed(p))
        for p in ("", "module.model.", "_orig_mod.model.", "model.model.")
    },
    **{f"pickle {protocol}": pickled(protocol) for protocol in (0, 2, 3, 4, 5)},
    "pickled OrderedDict": pickled(4, collections.OrderedDict),
    "npz": npz(np.savez),
    "compressed npz": npz(np.savez_compressed),
}


@pytest.mark.parametrize("form", WRITERS)
def test_file_forms(form, tmp_path):
    WRITERS[form](path := tmp_path / "no-suffix")
    assert contents(path) == contents(shapes.WEIGHTS)


def test_dicts_in_memory():
    expected = contents(shapes.WEIGHTS)
    assert contents(shapes.state_dict()) == expected
    assert contents(shapes.torch_model().state_dict(keep_vars=True)) == expected
    assert contents({"ema": shapes.torch_model()}) == expected


def test_bfloat16(tmp_path):
    rounded = shapes.torch_model().bfloat16().state_dict()
    torch.save(rounded, tmp_path / "a.pt")
    safetensors.torch.save_file(rounded, tmp_path / "a.safetensors")
    expected = contents({key: value.float() for key, value in rounded.items()})
    assert (
        contents(tmp_path / "a.pt") == contents(tmp_path / "a.safetensors") == contents(rounded) == expected
    )


def test_size_and_names_come_from_the_checkpoint(tmp_path):
    model = shapes.torch_model()
    model.names = {0: "é", 1: 7, 2: "c"}
    torch.save({"model": model, "train_args": {"imgsz": 300}}, tmp_path / "a.pt")
    source = read_model(tmp_path / "a.pt", BuildOptions())
    assert (source.options.size, source.options.names, source.assumptions) == (
        (320, 320),
        ("é", "7", "c"),
        (),
    )


def test_a_bare_state_dict_records_what_was_assumed():
    source = read_model(shapes.WEIGHTS, BuildOptions())
    assert (source.options.size, source.options.names, source.options.family) == (
        (640, 640),
        ("0", "1", "2"),
        "yolov8",
    )
    assert "yolov8, inferred from the keys" in source.assumptions[0]


def test_the_stored_graph_is_the_same_every_time():
    first, second = (dump_graph(read_model(shapes.WEIGHTS, BuildOptions()).graph) for _ in range(2))
    assert first == second
