"""COCO JPEGs over HTTP to YOLOv8n in FP16 on a GPU, against Ultralytics behind FastAPI."""

import functools
import tempfile
from collections.abc import Iterator

from benchmarks.common import Ratio, medians_in_turn, photos, weights
from tests.support.load import drive, post
from tests.support.running import started, trtbuild_server

CLIENTS = 32


def rate(port: int, path: str) -> float:
    outcome = drive(port, [post(path, photo.read_bytes(), "image/jpeg") for photo in photos()[:CLIENTS]], 2)
    if set(outcome.statuses) != {200}:
        raise RuntimeError(f"{path} answered {dict(outcome.statuses)}")
    return outcome.per_second


def measure() -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder, trtbuild_server(folder, device="cuda:0") as ours:
        ours.submit(weights().read_bytes(), name="yolo", max_batch=4, input="uint8", verify=False)
        ours.http.get("/v2/models/yolo/ready").raise_for_status()
        with started("benchmarks.peers", "ultralytics") as peer:
            routes = [(ours.port, "/v1/engines/yolo/predict"), (peer.port, "/predict")]
            our_rate, peer_rate = medians_in_turn(
                *(functools.partial(rate, *route) for route in routes), rounds=3
            )
    yield Ratio("JPEG over HTTP", "requests/s", our_rate, peer_rate, at_least=3)
