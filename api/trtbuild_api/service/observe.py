"""Prometheus metrics, and logs as one JSON object a line."""

import asyncio
import json
import logging
import random
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, cast

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Metric,
    ProcessCollector,
    generate_latest,
)

from trtbuild_api.service.histogram import Histogram

_unwritten: list[str] = []
_quoted = json.encoder.encode_basestring_ascii
_PIPE_BYTES = 4096
_USABLE_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_OURS: dict[str, Any] = {"namespace": "trtbuild", "registry": REGISTRY}


def _histogram(name: str, about: str, *labels: str, bounds: Sequence[float] = _SECONDS) -> Histogram:
    return Histogram(f"trtbuild_{name}", about, labels, bounds, REGISTRY)


REQUESTS = _histogram("request_seconds", "Whole requests.", "method", "route", "status")
_BY_NAME = _histogram("inference_seconds", "Inference requests, by name.", "name", "status")
_STAGES = _histogram("stage_seconds", "Each stage of inference.", "stage")
DECODE, QUEUE, RUN, ENCODE = (_STAGES.labels(stage) for stage in ("decode", "queue", "run", "encode"))
BATCH_SIZE = _histogram("batch_size", "Images or rows in each run.", bounds=[2**n for n in range(9)]).labels()
QUEUE_DEPTH = Gauge(
    "queue_depth", "Requests admitted, items awaiting an engine, and builds.", ["queue"], **_OURS
)
BUILDS = Counter("builds", "Builds that have ended.", ["status"], **_OURS)
BUILD_SECONDS = _histogram(
    "build_seconds", "Builds that ran.", bounds=(1, 3, 10, 30, 100, 300, 1000)
).labels()
LOADED_ENGINES = Gauge("loaded_engines", "Engines in memory.", **_OURS)
LOADED_BYTES = Gauge("loaded_bytes", "Their estimated memory on each device.", **_OURS)


class NameTimers:
    """Times inference by the engine's name. The first `most` names get series of their own, and the rest share one."""

    def __init__(self, most: int) -> None:
        self._most, self._names = most, set[str]()

    def observe(self, name: str, status: int, seconds: float) -> None:
        if len(self._names) < self._most:
            self._names.add(name)
        _BY_NAME.labels(name if name in self._names else "(other)", status).observe(seconds)


def summed(metrics: Iterable[Metric]) -> list[Metric]:
    """Several processes' metrics as one's."""
    families: dict[str, tuple[Metric, dict[Any, Any]]] = {}
    for metric in metrics:
        samples = families.setdefault(
            metric.name, (Metric(metric.name, metric.documentation, metric.type), {})
        )[1]
        for sample in metric.samples:
            key = sample.name, *sample.labels.items()
            if earlier := samples.get(key):
                join: Any = min if sample.name.endswith(("_created", "_start_time_seconds")) else sum
                sample = sample._replace(value=join((earlier.value, sample.value)))
            samples[key] = sample
    for family, samples in families.values():
        family.samples = list(samples.values())
    return [family for family, _ in families.values()]


def exposition(metrics: Iterable[Metric]) -> bytes:
    whole = summed(metrics)
    return generate_latest(cast(Any, SimpleNamespace(collect=lambda: whole)))


def _entry(level: str, logger: str, message: str) -> dict[str, Any]:
    return {
        "time": round(time.time(), 3),
        "level": level,
        "logger": logger,
        "message": message,
        "request_id": request_id.get(),
    }


def name_request(given: bytes | None) -> bytes:
    """Set the id that this request has in the log: the client's, if it is usable."""
    own_id = given if given and _USABLE_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)
    request_id.set(own_id.decode())
    return own_id


def log_request(method: str, path: str, status: int, seconds: float) -> None:
    """Add a line to the access log. The lines of one turn of the event loop share a write, unlike `logging`'s."""
    if not _unwritten:
        asyncio.get_running_loop().call_soon(_write_requests)
    _unwritten.append(
        f'{{"time":{time.time():.3f},"level":"INFO","logger":"trtbuild_api.access","message":"request",'
        f'"request_id":"{request_id.get()}","method":{_quoted(method)},"path":{_quoted(path)},'
        f'"status":{status},"ms":{seconds * 1e3:.2f}}}\n'
    )


def _write_requests() -> None:
    """A pipe keeps each small write whole, so the lines of several processes do not mix."""
    lines, start = "".join(_unwritten), 0
    _unwritten.clear()
    with suppress(OSError):  # a full disk must not stop inference
        while start < len(lines):
            end = max(lines.rfind("\n", start, start + _PIPE_BYTES), lines.find("\n", start)) + 1
            sys.stderr.write(lines[start:end])
            start = end


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        extra = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(_entry(record.levelname, record.name, record.getMessage()) | extra)


def configure_logging() -> None:
    """Log as JSON to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("trtbuild_api", "uvicorn.error"):
        logging.getLogger(name).setLevel(logging.INFO)
