"""A Prometheus histogram. prometheus_client's own walks its buckets in Python, a sixth of a small request's work."""

import bisect
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector


class Series:
    """The counts for one set of labels. Any thread may call it."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0
        self._lock, self._created = threading.Lock(), time.time()

    def observe(self, amount: float) -> None:
        with self._lock:
            self._counts[bisect.bisect_left(self._bounds, amount)] += 1
            self._sum += amount

    @contextmanager
    def time(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.observe(time.perf_counter() - started)

    def add_to(self, metric: Metric, labels: dict[str, str]) -> None:
        with self._lock:
            counts, total = list(itertools.accumulate(self._counts)), self._sum
        for bound, count in zip([*(str(float(x)) for x in self._bounds), "+Inf"], counts, strict=True):
            metric.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, count)
        for suffix, value in {"count": counts[-1], "sum": total, "created": self._created}.items():
            metric.add_sample(f"{metric.name}_{suffix}", labels, value)


class Histogram(Collector):
    def __init__(
        self,
        name: str,
        about: str,
        labels: Sequence[str],
        bounds: Sequence[float],
        registry: CollectorRegistry,
    ) -> None:
        self._name, self._about, self._labels, self._bounds = name, about, labels, bounds
        self._series: dict[tuple[object, ...], Series] = {}
        registry.register(self)

    def labels(self, *values: object) -> Series:
        return self._series.get(values) or self._series.setdefault(values, Series(self._bounds))

    def collect(self) -> list[Metric]:
        metric = Metric(self._name, self._about, "histogram")
        for values, series in self._series.copy().items():
            series.add_to(metric, dict(zip(self._labels, map(str, values), strict=True)))
        return [metric]
