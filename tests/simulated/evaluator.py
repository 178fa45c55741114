"""Evaluate networks in another process, for one that has no torch. `Settings.evaluator` names its Python."""

import functools
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_turn = threading.Lock()


@functools.cache
def _worker(python):
    """It sees no GPU and none of this Python's settings, and ends when its input closes."""
    environment = {x: value for x, value in os.environ.items() if not x.startswith(("SIMULATED_", "PYTHON"))}
    environment["PYTHONPATH"] = os.pathsep.join([str(_ROOT), str(_ROOT / "plugins")])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([python, "-m", __name__], env=environment, **pipes)


def evaluate(python, network, inputs):
    """`network` is a pickled `NetworkRecord`, with no plugin layers."""
    with _turn:
        worker = _worker(python)
        pickle.dump((network, inputs), worker.stdin)
        worker.stdin.flush()
        answer = pickle.load(worker.stdout)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _serve():
    from trtbuild import VerificationError
    from trtbuild.builder.reference.network.readback import ReadBack

    read_back = functools.cache(lambda network: ReadBack(pickle.loads(network)))
    while sys.stdin.buffer.peek(1):
        network, inputs = pickle.load(sys.stdin.buffer)
        try:
            answer = read_back(network).infer(inputs)
        except VerificationError as error:
            answer = VerificationError(str(error))  # the other process lacks the builder's own subclasses
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
