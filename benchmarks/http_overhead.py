"""What surrounds the engine: a one-op model at /v2 on the CPU, against Triton's Python backend on the same cores.

Both batch up to 32 rows. Ours has its access log and metrics on, and Triton has neither.
"""

import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import wrk
from benchmarks.common import Ratio, medians_in_turn
from tests.support import triton
from tests.support.load import drive, post
from tests.support.running import MODEL, WIDTH, Running, trtbuild_server

CLIENTS, MAX_BATCH = 64, 32
BODY = json.dumps(
    {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [0.5] * WIDTH}]}
).encode()
_RELU = '[pb.Tensor("y", np.maximum(pb.get_input_tensor_by_name(request, "x").as_numpy(), 0))]'


def add_relu(folder: Path, instances: int) -> None:
    triton.add_python_model(folder, _RELU)
    (folder / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: {MAX_BATCH} dynamic_batching {{ }}\n'
        f'input {{ name: "x" data_type: TYPE_FP32 dims: [{WIDTH}] }}\n'
        f'output {{ name: "y" data_type: TYPE_FP32 dims: [{WIDTH}] }}\n'
        f"instance_group {{ kind: KIND_CPU count: {instances} }}\n"
    )


def rate(server: Running, model: str, body: Path, costs: list[float]) -> float:
    """Also adds the server's CPU time for each request to `costs`, in microseconds."""
    before, seconds = server.cpu_seconds(), 2
    url = f"http://127.0.0.1:{server.port}/v2/models/{model}/infer"
    per_second = wrk.rate(url, "application/json", [body], CLIENTS, seconds)
    costs.append(1e6 * (server.cpu_seconds() - before) / (per_second * seconds))
    return per_second


def lone_ms(server: Running) -> float:
    return drive(server.port, [post("/v2/models/relu/infer", BODY, "application/json")], 0.3).median_ms


def measure() -> Iterator[Ratio]:
    if not triton.is_installed():
        sys.exit(triton.MISSING)
    cores = min(len(os.sched_getaffinity(0)), 4)
    with tempfile.TemporaryDirectory() as name:
        (body := Path(name, "body.json")).write_bytes(BODY)
        add_relu(Path(name, "models/relu"), 1)
        add_relu(Path(name, "models/relus"), cores)
        with (
            trtbuild_server(f"{name}/one", device="cpu") as one,
            trtbuild_server(f"{name}/several", device="cpu", processes=str(cores)) as several,
            triton.triton_server(Path(name, "models")) as peer,
        ):
            for ours in (one, several):
                ours.submit(MODEL, name="relu", max_batch=MAX_BATCH, target="portable", verify=False)
                ours.http.get("/v2/models/relu/ready").raise_for_status()
            routes = [(one, "relu"), (several, "relu"), (peer, "relu"), (peer, "relus")]
            costs: list[list[float]] = [[] for _ in routes]
            loads = [functools.partial(rate, *x, body, own) for x, own in zip(routes, costs, strict=True)]
            rates = medians_in_turn(*loads, rounds=3)
            lone = medians_in_turn(*(functools.partial(lone_ms, x) for x in (one, peer)), rounds=3)
    best = max(rates[2:])
    yield Ratio(f"{cores} processes, to Triton's best", "requests/s", rates[1], best, at_least=0.6)
    yield Ratio("one process, to Triton's best", "requests/s", rates[0], best)
    yield Ratio("CPU time for a request, in one process", "µs", min(costs[0]), min(costs[2] + costs[3]))
    yield Ratio("a lone request", "ms", *lone)
