"""`http_overhead`'s models over gRPC, against Triton's gRPC.

The clients are grpcio's, each with a connection of its own. They share the servers' cores, so they send a message
that is already serialised, and parse only the first answer.
"""

import functools
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks.common import Ratio
from benchmarks.http_overhead import LOADS, SECONDS, Load, compare, servers
from tests.support.running import Running
from tests.support.services import reserved_port

_AT_LEAST = {"both": 0.8, "in": 0.8, "small": None}
_CHANNEL = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def rate(ports: Mapping[int, int], load: Load, server: Running, model: str) -> float:
    """`ports` has each server's gRPC port, by its HTTP port."""
    x = np.random.default_rng(0).standard_normal((1, *load.x), np.float32)
    message = service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": "x", "datatype": "FP32", "shape": x.shape}],
        raw_input_contents=[x.tobytes()],
    ).SerializeToString()

    def client(_: int) -> int:
        with grpc.insecure_channel(f"127.0.0.1:{ports[server.port]}", _CHANNEL) as channel:
            infer, count = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer"), 1
            (y,) = service_pb2.ModelInferResponse.FromString(infer(message)).outputs
            if y.shape != [1, *load.y]:
                raise RuntimeError(f"{model} answered with the shape {y.shape}")
            while time.perf_counter() - started < SECONDS:
                infer(message)
                count += 1
            return count

    started = time.perf_counter()
    with ThreadPoolExecutor(load.clients) as threads:
        return sum(threads.map(client, range(load.clients))) / (time.perf_counter() - started)


def measure() -> Iterator[Ratio]:
    with (
        reserved_port() as own_port,
        reserved_port() as peer_port,
        servers(_AT_LEAST, (own_port, peer_port)) as (ours, peer),
    ):
        ports = {ours.port: own_port, peer.port: peer_port}
        for name, at_least in _AT_LEAST.items():
            yield from compare(name, ours, peer, functools.partial(rate, ports, LOADS[name]), at_least)
