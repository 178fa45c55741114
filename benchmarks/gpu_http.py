"""COCO JPEGs over HTTP to YOLOv8n in FP16 on a GPU, against its bare engine at batch 1."""

import functools
import os
import tempfile
from collections.abc import Iterator

import trtbuild
from benchmarks import wrk
from benchmarks.common import Ratio, medians_in_turn, photos, weights
from tests.support.running import Running, trtbuild_server
from trtbuild.timing import time_stages

CLIENTS = 64


def rate(server: Running) -> float:
    url = f"http://127.0.0.1:{server.port}/v1/engines/yolo/predict"
    return wrk.rate(url, ["Content-Type: image/jpeg"], photos()[:CLIENTS], CLIENTS)


def measure() -> Iterator[Ratio]:
    _, stages = time_stages(trtbuild.build(weights(), verify=False), "cuda:0", 1, 20, None)
    bare = 1e3 / stages["engine"]["median_ms"]
    rates: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for count in (n for n in (1, 2, 4) if n <= len(os.sched_getaffinity(0))):
            with trtbuild_server(folder, device="cuda:0", processes=str(count)) as server:
                if not rates:
                    model = weights().read_bytes()
                    server.submit(model, name="yolo", max_batch=8, input="uint8", verify=False)
                server.http.get("/v2/models/yolo/ready").raise_for_status()
                (rates[count],) = medians_in_turn(functools.partial(rate, server), rounds=3)
                server.process.terminate()
                server.process.wait()
            yield Ratio(f"with --processes {count}", "images/s", rates[count], bare)
    yield Ratio("JPEGs over HTTP, to the bare engine", "images/s", max(rates.values()), bare, at_least=0.8)
