"""Damaged models are built or refused, and nothing else. TRTBUILD_FUZZ_CASES is the count for each kind."""

import copy
import functools
import io
import json
import os
import pickle
import random
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from examples import ssd_head
from tests.support import shapes
from tests.support.graphs import document, node
from trtbuild.builder.frontends.graph_json.ops import OFFERED, signature

ROOT = Path(__file__).parents[3]
CASES = int(os.environ.get("TRTBUILD_FUZZ_CASES", "100"))
SLOW = 10  # a whole detector takes so much longer that it gets one case in this many
ARRAYS = {
    "w": np.ones((2, 2, 3, 3), np.float32),
    "b": np.ones(2, np.float16),
    "i": np.array([1, 0]),
    "taps": np.ones((2, 2, 4), np.float32),
    "stem": np.ones((3, 3, 3, 2), np.float32),
    "offsets_filter": np.ones((1, 1, 2, 16), np.float32),
    "logits_filter": np.ones((1, 1, 2, 12), np.float32),
}
SMALL = {key: ARRAYS[key] for key in ("w", "b", "i")}
NET = document({"x": [1, 2, 4, 4]}, node("conv", "x w b", "c"), node("gather", "c i", axis=1))
GRAPHS = [
    NET,
    ssd_head.GRAPH,
    document(
        {"x": [4, 2], "n": [1], "m": [1, 2]},
        node("PoolingModuleNoProj", "x n m", "p n2 m2"),
        node("Stack", "p p", "s", axis=1),
        node("TensorAsStrided", "s", "t", sizes=[2, 3], strides=[1, 2]),
        node("Raster", "t", shape=[8], regions=[[0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 3]]),
    ),
    document(
        {"x": [-1, 2, 4, 4]},
        node("batch_norm", "x b b b b", "n", epsilon=0.001),
        node("pad", "n", "p", before=[0, 0, 1, 0], after=[0, 0, 0, 0], value=1),
        node("Dilation2D", "p taps", "d", padding="SAME", strides=[1, 2, 2, 1]),
        node("max_pool", "d", "u", kernel=[2, 2], pads="same"),
        node("top_k", "u", "v j", k=2, axis=3),
        node("cast", "j", dtype="float16"),
    ),
]
NUMBERS = [0, 1, -1, 2, 3, 7, 1000, 2**31 - 1, 2**63, 0.5, -1e-9, 1e39, float("nan"), float("inf")]
ODD = [
    *NUMBERS,
    None,
    True,
    "",
    "same",
    "SAME",
    "int64",
    "bool",
    [],
    [0],
    [1, 1],
    [2, -1],
    [[1]],
    {},
    {"a": 1},
]


def written(save):
    content = io.BytesIO()
    save(content)
    return content.getvalue()


def torch_file(value, **settings):
    return written(lambda file: torch.save(value, file, **settings))


@functools.cache
def seeds():
    tensors = {key: torch.from_numpy(array) for key, array in SMALL.items()}
    return {
        "torch zip": torch_file(tensors),
        "legacy torch": torch_file(tensors, _use_new_zipfile_serialization=False),
        "pickle 2": pickle.dumps(SMALL, 2),
        "pickle 5": pickle.dumps(SMALL, 5),
        "npz": written(lambda file: np.savez(file, **SMALL)),
        "safetensors": safetensors.numpy.save(SMALL),
    }


detector = functools.cache(shapes.torch_model)


def mutated(rng, content):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8])
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.choice([length, len(data)])]
            case 1:
                data[at:at] = content[rng.randrange(len(content)) :][: 4 * length]
            case 2:
                data[at : at + length] = rng.choice([b"\0", b"\xff", b"9"]) * length
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def mutated_inside(rng, content, suffix):
    """The zip stays sound, so that its checksums do not hide the damage from the parser."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w") as new:
        chosen = rng.choice([name for name in old.namelist() if name.endswith(suffix)])
        for name in old.namelist():
            new.writestr(name, mutated(rng, old.read(name)) if name == chosen else old.read(name))
    return result.getvalue()


def odd_attribute(rng):
    modules = list(detector().modules())
    state = vars(rng.choice([*modules, *[modules[0]] * 10, *list(detector().model) * 5]))
    before = dict(state)
    public = [name for name in state if not name.startswith("_") and name != "training"]
    name = rng.choice([*public, *public, "_modules", "_parameters", "stride", "f"])
    state[name] = rng.choice([*ODD, torch.ones(2), (rng.choice(NUMBERS),) * 2])
    try:
        return torch_file(detector())
    finally:
        state.clear()
        state.update(before)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


def restructured(rng, graph):
    graph = json.loads(json.dumps(graph))
    entry = rng.choice(graph["nodes"])
    if rng.random() < 0.3:
        entry["op"] = rng.choice(sorted(OFFERED))
        expected = signature(entry["op"])
        entry["inputs"] = (entry["inputs"] * 5)[: expected.fewest_inputs]
        entry["attrs"] = {
            name: rng.choice([0, 1, 2] if field.annotation is int else [[1, 1], [1] * 4, [], "SAME", "int32"])
            for name, field in expected.attrs.model_fields.items()
            if field.is_required()
        }
        return graph
    for _ in range(rng.choice([1, 1, 2])):
        spots = list(places(graph))
        parent, key = rng.choice(spots)
        alike = [other[name] for other, name in spots if type(other[name]) is type(parent[key])]
        if rng.random() < 0.1:
            del parent[key]
        else:
            like = NUMBERS if isinstance(parent[key], int | float) else alike
            parent[key] = copy.deepcopy(rng.choice(rng.choice([ODD, like, like, alike])))
    return graph


@functools.cache
def detector_graph():
    return json.loads((ROOT / "examples/shapes/detector.json").read_text()), shapes.WEIGHTS.read_bytes()


# Each makes a model, and its weights if it is a graph.
KINDS = {
    **{
        name: lambda rng, name=name: (NET, mutated(rng, seeds()[name]))
        for name in ("torch zip", "legacy torch", "pickle 2", "pickle 5", "npz", "safetensors")
    },
    "pickle in the zip": lambda rng: (NET, mutated_inside(rng, seeds()["torch zip"], "data.pkl")),
    "array in the npz": lambda rng: (NET, mutated_inside(rng, seeds()["npz"], ".npy")),
    "graph": lambda rng: (restructured(rng, rng.choice(GRAPHS)), safetensors.numpy.save(ARRAYS)),
    "detector pickle": lambda rng: (mutated_inside(rng, torch_file(detector()), "data.pkl"), None),
    "detector attributes": lambda rng: (odd_attribute(rng), None),
    "detector graph": lambda rng: (restructured(rng, detector_graph()[0]), detector_graph()[1]),
}


@pytest.fixture(scope="module")
def attempt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    command = [sys.executable, "-m", "tests.frontends.checkpoints.fuzz_worker"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "plugins")])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def stored(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return str(folder / name)

    def run(model, weights, **options):
        case = [stored("model", model), None if weights is None else stored("weights", weights), options]
        print(json.dumps(case), file=worker.stdin, flush=True)
        reply = worker.stdout.readline()
        assert reply, f"the worker died on the files in {folder}"
        return json.loads(reply)

    with subprocess.Popen(command, env=environment, text=True, **pipes) as worker:
        yield run


def test_the_seeds_are_sound(attempt):
    cases = [(NET, content) for content in seeds().values()]
    cases += [(graph, safetensors.numpy.save(ARRAYS)) for graph in GRAPHS]
    cases += [(torch_file(detector()), None), detector_graph()]
    assert [attempt(*case) for case in cases] == ["accepted"] * len(cases)


@pytest.mark.parametrize("kind", KINDS)
def test_only_our_own_errors_escape(kind, attempt):
    outcomes, escaped = Counter(), {}
    for seed in range(max(CASES // SLOW, 1) if kind.startswith("detector") else CASES):
        rng = random.Random(f"{kind} {seed}")
        outcome = attempt(*KINDS[kind](rng), precision=rng.choice(["fp16", "fp32"]))
        outcomes[outcome] += 1
        if outcome not in ("accepted", "refused"):
            escaped.setdefault(outcome, seed)
    assert not escaped, "\n".join(f"seed {seed}: {trace}" for trace, seed in escaped.items())
    print(kind, dict(outcomes))
