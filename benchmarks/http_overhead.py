"""What surrounds the engine: one-op models at /v2 on the CPU, against Triton's Python backend on the same cores.

Both batch. Ours has its default settings, with its access log and metrics on, and Triton has neither.
"""

import functools
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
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
_IMAGE, SECONDS = [3, 640, 640], 2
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
    "small": Load("64 clients, small tensors", 64, 32, [WIDTH], [WIDTH], *_RELU, 0.6),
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


def rate(load: Load, server: Running, model: str) -> float:
    (header, content), url = request_of(load), f"http://127.0.0.1:{server.port}/v2/models/{model}/infer"
    with tempfile.TemporaryDirectory() as folder:
        (body := Path(folder, "body")).write_bytes(content)
        return wrk.rate(url, [header], [body], load.clients, SECONDS)


def lone_ms(server: Running) -> float:
    return drive(server.port, [post("/v2/models/small/infer", BODY, "application/json")], 0.3).median_ms


@contextmanager
def servers(names: Collection[str], grpc_ports: Sequence[int] = ()) -> Iterator[tuple[Running, Running]]:
    """Ours and Triton, with those loads' models. Triton also has each with an instance for every core."""
    if not triton.is_installed():
        sys.exit(triton.MISSING)
    cores = min(len(os.sched_getaffinity(0)), 4)
    own_port, peer_port = grpc_ports or ("", None)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            add_to_triton(Path(folder, "models", name), LOADS[name], 1)
            add_to_triton(Path(folder, "models", f"{name}-several"), LOADS[name], cores)
        with (
            trtbuild_server(f"{folder}/data", device="cpu", grpc_port=str(own_port)) as ours,
            triton.triton_server(Path(folder, "models"), grpc_port=peer_port) as peer,
        ):
            for name in names:
                add_to_ours(ours, name, LOADS[name])
            yield ours, peer


def compare(
    name: str, ours: Running, peer: Running, rate: Callable[[Running, str], float], at_least: float | None
) -> Iterator[Ratio]:
    """`rate` loads a server's model for `SECONDS`. Triton is given the better of its two models."""

    def turn(server: Running, model: str, costs: list[float]) -> float:
        before, per_second = server.cpu_seconds(), rate(server, model)
        costs.append(1e6 * (server.cpu_seconds() - before) / (per_second * SECONDS))
        return per_second

    costs: list[list[float]] = [[], [], []]
    routes = zip((ours, peer, peer), (name, name, f"{name}-several"), costs, strict=True)
    own_rate, *others = medians_in_turn(*(functools.partial(turn, *route) for route in routes), rounds=3)
    yield Ratio(LOADS[name].what, "requests/s", own_rate, max(others), at_least=at_least)
    yield Ratio("  CPU time for a request", "µs", min(costs[0]), min(costs[1] + costs[2]))


def measure() -> Iterator[Ratio]:
    with servers(LOADS) as (ours, peer):
        for name, load in LOADS.items():
            yield from compare(name, ours, peer, functools.partial(rate, load), load.at_least)
        lone = medians_in_turn(*(functools.partial(lone_ms, x) for x in (ours, peer)), rounds=3)
    yield Ratio("a lone request", "ms", *lone)
