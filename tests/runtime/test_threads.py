"""A session's threads, in the programs that `ThreadPoolExecutor` fails."""

import subprocess
import sys

import pytest

import trtbuild
from tests.support import shapes

SCRIPT = """
import os, signal, threading
from trtbuild.runtime.threads import Threads

def use(label):
    threads.start(lambda: print(label, flush=True))
    threads.wait()

threads = Threads(2, "test")
use("parent")
if not os.fork():
    signal.alarm(60)
    use("child")
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), use("after main"))).start()
"""


def test_they_work_after_a_fork_and_after_the_main_thread_has_ended():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.stdout == "parent\nchild\nafter main\n", done.stderr


@pytest.mark.gpu
def test_closing_a_model_during_predict_says_so(bundle):
    model, file = trtbuild.load(bundle, "cuda"), shapes.encode(shapes.scene(0)[0])

    def files():
        yield file
        model.close()

    with pytest.raises(trtbuild.InputError, match="closed"):
        model.predict(files())
