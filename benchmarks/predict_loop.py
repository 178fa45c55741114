"""One side of `predict_overhead`. It uses only public names, so that the release runs it too.

For each number on stdin, it prints the CPU microseconds that each of so many calls took.
"""

import sys
import time

import numpy as np

import trtbuild


def main(bundle: str, code: str) -> None:
    if not trtbuild.__file__.startswith(code):
        sys.exit(f"trtbuild was imported from {trtbuild.__file__}, not from {code}.")
    image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    with trtbuild.load(bundle, "cuda") as model:
        for calls in map(int, sys.stdin):
            start = time.process_time()
            for _ in range(calls):
                model.predict(image)
            print(1e6 * (time.process_time() - start) / calls, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
