"""Load from wrk, which costs so little that it can share the server's cores."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_SCRIPT = """
local requests, sent = {}, 0
function init(arguments)
  for i = 1, #arguments do
    local body = assert(io.open(arguments[i], "rb")):read("*a")
    requests[i] = wrk.format("POST", nil, nil, body)
  end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
"""


def rate(url: str, headers: Sequence[str], bodies: Sequence[Path], clients: int, seconds: int = 2) -> float:
    """Answers a second. Each client sends the next of the `bodies` as soon as it is answered."""
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk: apt-get install wrk.")
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_SCRIPT)
        script.flush()
        command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=60s", f"-s{script.name}"]
        report = subprocess.check_output([*command, *(f"-H{x}" for x in headers), url, *bodies], text=True)
    found = re.search(r"Requests/sec:\s*(\S+)", report)
    if not found or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"{url} did not answer every request:\n{report}")
    return float(found[1])
