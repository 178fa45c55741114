"""What surrounds the engine: a trivial one at /v2 on the CPU, with every default on, the access log included."""

import functools
import json
import tempfile
from collections.abc import Iterator

from benchmarks.common import Ratio, medians_in_turn
from tests.support.load import drive, post
from tests.support.running import MODEL, WIDTH, started, trtbuild_server

CLIENTS = 64
BODY = json.dumps(
    {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, WIDTH], "data": [0.5] * WIDTH}]}
).encode()


def rate(port: int, path: str) -> float:
    return drive(port, [post(path, BODY, "application/json")] * CLIENTS, 2).per_second


def lone_ms(port: int, path: str) -> float:
    return drive(port, [post(path, BODY, "application/json")], 0.5).median_ms


def measure() -> Iterator[Ratio]:
    with (
        tempfile.TemporaryDirectory() as folder,
        trtbuild_server(folder, device="cpu") as ours,
        started("benchmarks.peers", "bare") as bare,
        started("benchmarks.peer_litserve") as litserve,
    ):
        ours.submit(MODEL, name="relu", max_batch=32, target="portable", verify=False)
        ours.http.get("/v2/models/relu/ready").raise_for_status()
        routes = [(ours.port, "/v2/models/relu/infer"), (bare.port, "/predict"), (litserve.port, "/predict")]
        rates = medians_in_turn(*(functools.partial(rate, *route) for route in routes), rounds=5)
        our_ms, bare_ms = medians_in_turn(
            *(functools.partial(lone_ms, *route) for route in routes[:2]), rounds=5
        )
    yield Ratio("to a bare FastAPI route", "requests/s", rates[0], rates[1], at_least=0.5)
    yield Ratio("to LitServe", "requests/s", rates[0], rates[2], at_least=1.5)
    yield Ratio("a lone request, to the bare route's plus 1 ms", "ms", our_ms, bare_ms + 1, at_most=1)
