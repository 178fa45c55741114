"""Admission control: how many requests, bytes and streams one process takes on at a time."""

from trtbuild.core.files import MIB
from trtbuild_api.service.problems import OverloadError
from trtbuild_api.service.settings import Settings


class Capacity:
    """What is in use, and how much may be."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.requests = self.bytes = self.streams = 0
        self.most_requests = settings.share(settings.max_queued_requests)
        self.most_bytes = settings.share(settings.max_queued_mb * MIB)


class Admission:
    """One request's part of the capacity. It grows as the request goes on, and `release` gives all of it back."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._requests = self._bytes = self._streams = 0
        self.engine_name: str | None = None
        """What the request ran, for the metrics."""

    def enter_queue(self) -> None:
        """Count it among the inference requests in progress. Call it before reading the body."""
        if (capacity := self._capacity).requests >= capacity.most_requests:
            limit = capacity.settings.describe("max_queued_requests")
            raise OverloadError(f"The requests in progress have reached {limit}.")
        self._requests += 1
        capacity.requests += 1

    def open_stream(self) -> None:
        if (capacity := self._capacity).streams >= capacity.settings.max_streams:
            raise OverloadError(
                f"The streams in progress have reached {capacity.settings.describe('max_streams')}."
            )
        self._streams += 1
        capacity.streams += 1

    def hold(self, size: int, *, or_refuse: bool = True) -> None:
        """Count memory against the budget. A request that is alone always fits."""
        capacity = self._capacity
        self._bytes += size
        capacity.bytes += size
        if or_refuse and size and self._bytes < capacity.bytes > capacity.most_bytes:
            raise OverloadError(
                f"Requests in progress hold more MiB than {capacity.settings.describe('max_queued_mb')}."
            )

    def release_memory(self) -> None:
        """For one that lasts, between its messages."""
        self._capacity.bytes -= self._bytes
        self._bytes = 0

    def release(self) -> None:
        capacity = self._capacity
        capacity.requests -= self._requests
        capacity.bytes -= self._bytes
        capacity.streams -= self._streams
