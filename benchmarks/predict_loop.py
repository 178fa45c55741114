"""One side of `predict_overhead`. It uses only public names, so that the release runs it too.

For each number on stdin, it prints the CPU microseconds that each of so many calls took.
"""

import ctypes
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver

import trtbuild


def lend_to_pycuda() -> None:
    """The release allocates only through torch or pycuda, and neither can use the simulated driver."""

    def pinned(size: int, dtype: Any) -> Any:
        memory = (ctypes.c_uint8 * size).from_address(int(driver.cuMemAllocHost(size)[1]))
        return np.frombuffer(memoryview(memory), dtype)

    context = SimpleNamespace(push=lambda: None, pop=lambda: None)
    stand_in: Any = SimpleNamespace(
        init=lambda: None,
        Device=lambda index: SimpleNamespace(retain_primary_context=lambda: context),
        mem_alloc=lambda size: driver.cuMemAlloc(size)[1],
        pagelocked_empty=pinned,
        Error=MemoryError,
    )
    stand_in.driver = sys.modules["pycuda"] = sys.modules["pycuda.driver"] = stand_in


def drop_later_options(path: Path) -> None:
    """The release refuses a manifest with options that it does not know. Here they have their defaults."""
    manifest, known = json.loads(path.read_bytes()), trtbuild.BuildOptions.model_fields
    manifest["options"] = {name: value for name, value in manifest["options"].items() if name in known}
    path.write_text(json.dumps(manifest), "utf-8")


def main(bundle: str, code: str) -> None:
    if not trtbuild.__file__.startswith(code):
        sys.exit(f"trtbuild was imported from {trtbuild.__file__}, not from {code}.")
    image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    lend_to_pycuda()
    drop_later_options(Path(bundle, "manifest.json"))
    with trtbuild.load(bundle, "cuda", buffers="pycuda") as model:
        for calls in map(int, sys.stdin):
            start = time.process_time()
            for _ in range(calls):
                model.predict(image)
            print(1e6 * (time.process_time() - start) / calls, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
