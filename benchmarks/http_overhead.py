"""What surrounds the engine: one-op models at /v2 on the CPU, against Triton's Python backend on the same cores.

Both batch. Ours has its default settings, with its access log and metrics on, and Triton has neither.
"""

import functools
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import wrk
from benchmarks.common import Ratio, medians_in_turn
from tests.support import triton
from tests.support.load import drive, post
from tests.support.running import WIDTH, Running, trtbuild_server

BODY = json.dumps(
    {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [0.5] * WIDTH}]}
).encode()
_IMAGE, _SECONDS = [3, 640, 640], 2
_X = 'pb.get_input_tensor_by_name(request, "x").as_numpy()'


class Load(NamedTuple):
    what: str
    clients: int
    max_batch: int
    x: list[int]
    y: list[int]
    node: dict[str, Any]
    in_numpy: str
    at_least: float


_RELU, _MEAN = (
    ({"op": "relu"}, f"np.maximum({_X}, 0)"),
    ({"op": "reduce_mean", "attrs": {"axis": 3}}, f"{_X}.mean(3)"),
)
LOADS = {
    "small": Load("64 clients, small JSON", 64, 32, [WIDTH], [WIDTH], *_RELU, 0.6),
    "both": Load("8 clients, 4.9 MB each way", 8, 8, _IMAGE, _IMAGE, *_RELU, 1),
    "in": Load("8 clients, 4.9 MB in and 8 kB out", 8, 8, _IMAGE, _IMAGE[:2], *_MEAN, 1),
}


def add_to_triton(folder: Path, load: Load, instances: int) -> None:
    triton.add_python_model(folder, f'[pb.Tensor("y", {load.in_numpy})]')
    (folder / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: {load.max_batch} dynamic_batching {{ }}\n'
        f'input {{ name: "x" data_type: TYPE_FP32 dims: {load.x} }}\n'
        f'output {{ name: "y" data_type: TYPE_FP32 dims: {load.y} }}\n'
        f"instance_group {{ kind: KIND_CPU count: {instances} }}\n"
    )


def add_to_ours(server: Running, name: str, load: Load) -> None:
    graph = {
        "format": 1,
        "inputs": [{"name": "x", "shape": [-1, *load.x]}],
        "nodes": [load.node | {"inputs": ["x"], "outputs": ["y"]}],
        "outputs": ["y"],
    }
    server.submit(
        json.dumps(graph).encode(), name=name, max_batch=load.max_batch, target="portable", verify=False
    )
    server.http.get(f"/v2/models/{name}/ready").raise_for_status()


def request_of(load: Load) -> tuple[str, bytes]:
    """Its header and body."""
    if load.x == [WIDTH]:
        return "Content-Type: application/json", BODY
    tensor = np.random.default_rng(0).standard_normal(math.prod(load.x), np.float32).tobytes()
    x = {
        "name": "x",
        "datatype": "FP32",
        "shape": [1, *load.x],
        "parameters": {"binary_data_size": len(tensor)},
    }
    text = json.dumps({"inputs": [x], "parameters": {"binary_data_output": True}}).encode()
    return f"Inference-Header-Content-Length: {len(text)}", text + tensor


def rate(header: str, body: Path, clients: int, server: Running, model: str, costs: list[float]) -> float:
    """Also adds the server's CPU time for each request to `costs`, in microseconds."""
    before, url = server.cpu_seconds(), f"http://127.0.0.1:{server.port}/v2/models/{model}/infer"
    per_second = wrk.rate(url, [header], [body], clients, _SECONDS)
    costs.append(1e6 * (server.cpu_seconds() - before) / (per_second * _SECONDS))
    return per_second


def lone_ms(server: Running) -> float:
    return drive(server.port, [post("/v2/models/small/infer", BODY, "application/json")], 0.3).median_ms


def measure() -> Iterator[Ratio]:
    if not triton.is_installed():
        sys.exit(triton.MISSING)
    cores = min(len(os.sched_getaffinity(0)), 4)
    with tempfile.TemporaryDirectory() as folder:
        for name, load in LOADS.items():
            add_to_triton(Path(folder, "models", name), load, 1)
            add_to_triton(Path(folder, "models", f"{name}-several"), load, cores)
        with (
            trtbuild_server(f"{folder}/data", device="cpu") as ours,
            triton.triton_server(Path(folder, "models")) as peer,
        ):
            for name, load in LOADS.items():
                add_to_ours(ours, name, load)
                header, content = request_of(load)
                (body := Path(folder, "body")).write_bytes(content)
                costs: list[list[float]] = [[], [], []]
                routes = zip((ours, peer, peer), (name, name, f"{name}-several"), costs, strict=True)
                turns = (functools.partial(rate, header, body, load.clients, *route) for route in routes)
                own_rate, *others = medians_in_turn(*turns, rounds=3)
                yield Ratio(load.what, "requests/s", own_rate, max(others), at_least=load.at_least)
                yield Ratio("  CPU time for a request", "µs", min(costs[0]), min(costs[1] + costs[2]))
            lone = medians_in_turn(*(functools.partial(lone_ms, x) for x in (ours, peer)), rounds=3)
    yield Ratio("a lone request", "ms", *lone)
