"""Many clients, each with its own image, while their engine's name is rebuilt."""

import json
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from examples.shapes.drawing import draw_scene
from tests.support.load import drive, post
from tests.support.running import SHAPES, trtbuild_server
from trtbuild.core.images.draw import encode_jpeg

ROUTE = "/v1/engines/live/predict"


@dataclass(frozen=True)
class Report:
    statuses: dict[int, int]
    answers_by_engine: list[int]
    wrong_answers: int
    mean_batch: float
    resident_mb: list[int]
    """After each quarter of the time."""


def boxes(answer: Any) -> Any:
    return np.array(
        sorted(found["box"] for found in answer["results"][0]["detections"] if found["score"] > 0.6)
    ).reshape(-1, 4)


def is_own(found: Any, expected: Any) -> bool:
    """Batch sizes round differently, so a pixel is allowed. Another client's shapes lie far further off."""
    everything = np.array([entry["box"] for entry in found["results"][0]["detections"]]).reshape(-1, 4)
    return all((np.abs(everything - box).max(axis=1) < 3).any() for box in expected)


def soak(clients: int = 64, seconds: float = 60) -> Report:
    # One size for all, so that only the detections tell the answers apart.
    scenes = (
        encode_jpeg(draw_scene(np.random.default_rng(seed), 240, 320)[0]) for seed in range(10 * clients)
    )
    options: dict[str, Any] = {"name": "live", "size": 160, "max_batch": 4, "verify": False}
    engines: Counter[str] = Counter()
    statuses: Counter[int] = Counter()
    pictures: list[bytes] = []
    resident: list[int] = []
    expected, wrong = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        trtbuild_server(folder) as server,
        ThreadPoolExecutor(1) as builder,
    ):
        server.submit(SHAPES.read_bytes(), **options)
        while len(pictures) < clients:
            if len(alone := boxes(server.http.post(ROUTE, content=(picture := next(scenes))).json())):
                pictures.append(post(ROUTE, picture, "image/jpeg"))
                expected.append(alone)

        def check(client: int, body: bytes) -> None:
            answer = json.loads(body)
            engines[answer["engine_id"]] += 1
            if not is_own(answer, expected[client]):
                wrong.append(client)

        rebuild = builder.submit(server.submit, SHAPES.read_bytes(), **options, max_det=100)
        deadline = time.monotonic() + seconds + 120
        while len(resident) < 4 or (len(engines) < 2 and time.monotonic() < deadline):
            statuses += drive(server.port, pictures, seconds / 4, check).statuses
            resident.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        rebuild.result()
        metrics = dict(line.rpartition(" ")[::2] for line in server.http.get("/metrics").text.splitlines())
    mean_batch = float(metrics["trtbuild_batch_size_sum"]) / float(metrics["trtbuild_batch_size_count"])
    return Report(dict(statuses), list(engines.values()), len(wrong), round(mean_batch, 2), resident)
