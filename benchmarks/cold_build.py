"""A new process from checkpoint to plan on disk, against the ONNX route at its fastest, with the same TensorRT-RTX."""

import compileall
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import trtbuild
import trtbuild_api
import trtbuild_plugins
from benchmarks.common import Ratio, weights

ROUNDS = 7


def cost(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak resident MB."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def measure(rounds: int = ROUNDS) -> Iterator[Ratio]:
    print(
        "  Ours: an FP16 plan with NMS. Peer: Ultralytics' FP32 export with simplify=False, then the parser and"
    )
    print(
        "  builder, for an FP32 plan with no NMS and no check. Both: a new process, TensorRT-RTX's portable"
    )
    print(f"  targets, and each library's default threads. Medians of {rounds} turns, after one to warm up.")
    # As pip does, and has done for the peer. Python itself will not under PYTHONDONTWRITEBYTECODE.
    for package in (trtbuild, trtbuild_api, trtbuild_plugins):
        compileall.compile_dir(package.__path__[0], quiet=1)
    # A child's peak memory starts from its parent's, so the parent is a new, small process.
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as parent:
        flags = ("--target", "portable", "--nms", "native")
        ours = ("trtbuild_api", "build", weights(), "-o", f"{folder}/bundle", *flags)
        commands = [(*ours, "--no-verify"), ours, ("benchmarks.onnx_route", weights(), f"{folder}/plan")]
        turns = [[parent.submit(cost, *x).result() for x in commands] for _ in range(rounds + 1)][1:]
    unverified, verified, peer = np.median(turns, axis=0).tolist()
    yield Ratio("time, unverified", "s", unverified[0], peer[0], at_most=0.35)
    yield Ratio("peak memory, unverified", "MB", unverified[1], peer[1], at_most=0.5)
    yield Ratio("time, verified (the default)", "s", verified[0], peer[0])
    yield Ratio("peak memory, verified", "MB", verified[1], peer[1])
