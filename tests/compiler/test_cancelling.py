"""Ctrl-C while TensorRT builds."""

import subprocess
import sys

from tests.support import shapes

# The first report of progress comes from inside TensorRT's builder.
INTERRUPTED = """
import logging, signal
from trtbuild_api.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
logging.getLogger("trtbuild.progress").addFilter(lambda record: signal.raise_signal(signal.SIGINT))
main()
"""


def test_the_command_says_cancelled_and_writes_nothing(tmp_path):
    arguments = ["build", shapes.WEIGHTS, "-o", tmp_path / "bundle", "--no-verify"]
    ended = subprocess.run([sys.executable, "-c", INTERRUPTED, *arguments], capture_output=True, text=True)
    assert ended.returncode == 130
    assert [line.split()[0] for line in ended.stderr.splitlines()] == ["Reading", "Building", "Cancelled."]
    assert not list(tmp_path.iterdir())
