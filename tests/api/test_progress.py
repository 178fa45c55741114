"""TensorRT's progress monitor reaches the event stream and the terminal."""

import os
import pty
import re
import subprocess
from contextlib import ExitStack, suppress

from tests.support import shapes
from tests.support.events import parse_events
from tests.support.server import COMMAND, Server


def test_the_event_stream_carries_fractions(tmp_path):
    with Server(tmp_path) as server, ExitStack() as held:
        child = held.enter_context(server.building())
        build, text = server.submit(wait=False).json(), ""
        child()
        with server.http.stream("GET", f"/v1/builds/{build['id']}/events") as stream:
            for chunk in stream.iter_text():
                held.close()  # the stream has seen the build running, so it may end
                text += chunk
    assert stream.headers["content-type"].startswith("text/event-stream")
    events = parse_events(text)
    fractions = [data["fraction"] for _, data in events if data.get("fraction") is not None]
    assert fractions and fractions == sorted(fractions) and 0 <= fractions[0] <= fractions[-1] <= 1
    statuses = [data["status"] for kind, data in events if kind == "status"]
    assert "running" in statuses and events[-1][1]["status"] == "succeeded"


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    output, shown = tmp_path / "shapes.trt", b""
    command = [*COMMAND, "build", shapes.WEIGHTS, "-o", output, "--size", str(shapes.SIZE), "--no-verify"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=environment, text=True
    ) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", 0) as terminal, suppress(OSError):  # EIO once the command has ended
            while chunk := terminal.read(4096):
                shown += chunk
        printed = process.stdout.read()
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())
    assert process.returncode == 0, text
    assert re.search(r"━ +\d+% \d:\d\d:\d\d \w", text), text  # only the monitor gives a percentage
    assert printed == f"{output}\n"
