"""A load generator light enough to share two cores with the server: raw HTTP/1.1 over kept-alive sockets."""

import asyncio
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import uvloop

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@dataclass
class Outcome:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)

    @property
    def per_second(self) -> float:
        return self.statuses[200] / self.seconds

    @property
    def median_ms(self) -> float:
        return 1e3 * statistics.median(self.latencies)


def post(path: str, body: bytes, content_type: str) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def drive(
    port: int,
    requests: Sequence[bytes],
    seconds: float,
    on_answer: Callable[[int, bytes], None] | None = None,
) -> Outcome:
    """One client for each request, sending it again as soon as it is answered. `on_answer` gets each 200."""
    outcome, start = Outcome(), time.perf_counter()

    async def client(index: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < start + seconds:
            writer.write(requests[index])
            head = await reader.readuntil(b"\r\n\r\n")
            length = _LENGTH.search(head)
            body, status = await reader.readexactly(int(length[1]) if length else 0), int(head[9:12])
            outcome.latencies.append(time.perf_counter() - sent)
            outcome.statuses[status] += 1
            if on_answer and status == 200:
                on_answer(index, body)
        writer.close()

    async def everyone() -> None:
        await asyncio.wait_for(asyncio.gather(*map(client, range(len(requests)))), seconds + 300)

    uvloop.run(everyone())
    outcome.seconds = time.perf_counter() - start
    return outcome
