"""What the host does for a warm `predict`, against the release. The simulated device is idle, so it needs no GPU."""

import functools
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import trtbuild
from benchmarks.common import Ratio, medians_in_turn
from examples.shapes.train import WEIGHTS
from tests.simulated.machine import Machine
from tests.simulated.switch import plugged_in

ROOT, RELEASE = Path(__file__).parents[1], "e521778"
_WAITS = "cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize"
_ALLOCATIONS = "cuMemAlloc", "cuMemAllocHost", "cuMemHostAlloc"
_OTHER_LAUNCHES = "cuLaunchKernel", "cuMemcpyAsync", "cuMemsetD8Async", "execute_async_v3"


def _microseconds(child: subprocess.Popen[str], calls: int) -> float:
    assert child.stdin and child.stdout
    print(calls, file=child.stdin, flush=True)
    return float(child.stdout.readline())


def measure() -> Iterator[Ratio]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        archive = subprocess.check_output(["git", "archive", RELEASE, "trtbuild", "plugins"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "release", filter="data")
        machine: Any = Machine(folder / "machine")  # type: ignore[no-untyped-call]
        children = []
        machine.change(idle=True)
        # The simulated builder needs today's code. The release reads this bundle rightly, but for its number.
        with plugged_in(machine):
            bundle = trtbuild.build(WEIGHTS, size=640, rect=False, verify=False).save(folder / "bundle")
        manifest = bundle / "manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"format": 2}))
        for code in (ROOT, folder / "release"):
            variables = os.environ | machine.environment | {"TRTBUILD_CACHE_DIR": str(folder / "cache")}
            variables["TRTBUILD_SELF_CHECK"] = "off"  # an idle device computes nothing
            variables["PYTHONPATH"] = os.pathsep.join(
                [str(code), str(code / "plugins"), variables["PYTHONPATH"]]
            )
            command = [
                sys.executable,
                "-P",
                str(ROOT / "benchmarks/predict_loop.py"),
                str(bundle),
                str(code),
            ]
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
            )
            children.append(stack.enter_context(child))
        ours, released = medians_in_turn(
            *(functools.partial(_microseconds, x, 200) for x in children), rounds=15
        )
        before = machine.counts()
        _microseconds(children[0], 1)
        work = machine.counts() - before
    for what, names, wanted in (
        ("graph launches", ("cuGraphLaunch",), 1),
        ("other launches and copies", _OTHER_LAUNCHES, 0),
        ("waits", _WAITS, 1),
        ("allocations", _ALLOCATIONS, 0),
    ):
        if (count := sum(work[name] for name in names)) != wanted:
            sys.exit(f"A warm predict made {count} {what}, and should make {wanted}.")
        print(f"  {what} for each call: {count}")
    yield Ratio("a 640x480 image, to the release", "us of CPU", ours, released, at_most=1)
