"""TensorRT's progress monitor, as log records that carry a `fraction`."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trtbuild.builder.compiler.network import Network

_log = logging.getLogger("trtbuild.progress")
_QUIET_SECONDS = 0.1


@contextmanager
def monitored(net: Network, config: Any, deadline: float, *, reports: bool) -> Iterator[None]:
    """Around a build. Ctrl-C ends it at its next step, and is raised here.

    TensorRT swallows what its callbacks raise, so the signal is only noted while it runs.
    """
    interrupted = threading.Event()
    config.progress_monitor = net.keep(_monitor(net.trt, interrupted, deadline, reports))
    takes_signal = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if takes_signal:
        signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield
    finally:
        if takes_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt


def _monitor(trt: Any, interrupted: threading.Event, deadline: float, reports: bool) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.phases: dict[str, list[int]] = {}
            """Steps done and steps in all, for each open phase, outermost first."""
            self.fraction = self.reported_at = 0.0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phases[name] = [0, max(steps, 1)]
            self.report(name)

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.phases:
                self.phases[name][0] = min(step + 1, self.phases[name][1])
            self.report(name)
            return not interrupted.is_set() and time.monotonic() < deadline

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

        def report(self, name: str) -> None:
            fraction = 0.0
            for done, steps in reversed(self.phases.values()):  # an inner phase fills one step of its parent
                fraction = min((done + fraction) / steps, 1)
            self.fraction = max(self.fraction, fraction)
            if reports and time.monotonic() - self.reported_at >= _QUIET_SECONDS:
                self.reported_at = time.monotonic()
                _log.info("%s", name, extra={"fraction": round(self.fraction, 3)})

    return Monitor()
