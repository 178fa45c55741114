"""The parent of a server's processes. It answers nothing, so nothing that a request does can stop it.

uvicorn's own leaves its workers running when it is killed, kills one that is only busy, and misses a stuck event loop.
"""

import ctypes
import dataclasses
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trtbuild_api.http.processes.link import ABSENT, FIRST, STARTING, Peers
from trtbuild_api.http.server import bind
from trtbuild_api.service.settings import Settings

_CHECK_SECONDS, _RESTART_SECONDS, _CLOSE_SECONDS, _HUNG_SECONDS = 0.1, 1, 5, 10
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_log = logging.getLogger("trtbuild_api")


def fork_processes(
    settings: Settings, listeners: Sequence[socket.socket]
) -> tuple[Peers, list[socket.socket]]:
    """Returns in each new process, with its own sockets for the ports of `listeners`. The caller's process exits.

    Call it before a thread is started or a GPU is used. The supervisor keeps every socket open, so connections wait
    for a process that is being replaced.
    """
    peers, ports = Peers(settings.processes), [x.getsockname()[1] for x in listeners]
    joined = [[bind(settings, port, joining=True) for port in ports] for _ in range(1, settings.processes)]
    sockets = [[*own, inbox] for own, inbox in zip([listeners, *joined], peers.inboxes, strict=True)]
    peers.number = _Supervisor(settings, peers, sockets).run()
    own = sockets.pop(peers.number)
    _close(sockets)
    return peers, own[:-1]


@dataclasses.dataclass
class _Child:
    pid: int
    beats: int = STARTING
    silent_seconds: float = 0
    """Idle time since its last beat. Counted in checks, because the whole machine may have been paused."""


class _Supervisor:
    def __init__(self, settings: Settings, peers: Peers, sockets: Sequence[Sequence[socket.socket]]) -> None:
        self._settings, self._beats, self._sockets = settings, peers.beats, sockets
        self._pid = peers.supervisor_pid
        self._children: dict[int, _Child] = {}
        self._start_at = dict.fromkeys(range(settings.processes), 0.0)
        self._is_stopping, self._exit_status = False, 0

    def run(self) -> int:
        """In a new process, its number."""
        for kind in _STOP_SIGNALS:
            signal.signal(kind, self._begin_stopping)
        while not self._is_stopping:
            for number, due in self._start_at.items():
                # What stops every process from starting is then reported once.
                is_turn = number == FIRST or self._beats[FIRST] > STARTING
                if (
                    number not in self._children
                    and is_turn
                    and time.monotonic() >= due
                    and self._fork(number)
                ):
                    return number
            self._check()
        self._stop()
        sys.exit(self._exit_status)

    def _begin_stopping(self, *_: object) -> None:
        self._is_stopping = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends everything at once

    def _fork(self, number: int) -> bool:
        """Whether this is the new process."""
        self._beats[number] = STARTING
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until the child has its own handlers
        if pid := os.fork():
            self._children[number] = _Child(pid)
        else:
            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_NAME, b"trtbuild-%d" % number)
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != self._pid:
                os._exit(1)
            os.setsid()  # so that Ctrl-C reaches the supervisor alone
            for kind in _STOP_SIGNALS:  # uvicorn raises the signal again once it has stopped
                signal.signal(kind, lambda *_: self._beats[number] > STARTING or sys.exit())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        return not pid

    def _stop(self) -> None:
        _close(self._sockets)
        for _, child in sorted(self._children.items()):
            os.kill(child.pid, signal.SIGTERM)
        deadline = time.monotonic() + self._settings.drain_seconds + _CLOSE_SECONDS
        while self._children:
            self._check()
            for number, child in self._children.items():
                if number != FIRST and time.monotonic() > deadline:  # the first waits for them
                    os.kill(child.pid, signal.SIGKILL)

    def _check(self) -> None:
        time.sleep(_CHECK_SECONDS)
        for number, child in list(self._children.items()):
            has_ended, status = os.waitpid(child.pid, os.WNOHANG)
            if has_ended:
                self._note_end(number, os.waitstatus_to_exitcode(status))
            elif child.silent_seconds < _HUNG_SECONDS:
                if child.beats != self._beats[number]:
                    child.beats, child.silent_seconds = self._beats[number], 0
                elif not _is_working(child):
                    # Work does not reset it, or a thread that polls would hide a stuck event loop.
                    child.silent_seconds += _CHECK_SECONDS
                if child.silent_seconds >= _HUNG_SECONDS:
                    _log.error("Process %d has done nothing for %g s, and is killed", number, _HUNG_SECONDS)
                    os.kill(child.pid, signal.SIGKILL)

    def _note_end(self, number: int, status: int) -> None:
        was_hung = self._children.pop(number).silent_seconds >= _HUNG_SECONDS
        has_served, self._beats[number] = self._beats[number] > STARTING, ABSENT
        if self._is_stopping:
            if number == FIRST and status:  # which is negative if it was killed
                self._exit_status = 1
        elif has_served or was_hung:
            _log.error("Process %d ended with status %d, and will be started again", number, status)
            self._start_at[number] = time.monotonic() + _RESTART_SECONDS
        else:  # another try would fail too, while its connections waited
            _log.error("Process %d could not start, and ended with status %d", number, status)
            self._is_stopping, self._exit_status = True, 1


def _is_working(child: _Child) -> bool:
    """Whether a process with a silent event loop is only busy: one of its threads wants a core, or the disk."""
    states = set[str]()
    for thread in Path(f"/proc/{child.pid}/task").iterdir():
        with suppress(OSError, IndexError):
            states.add((thread / "stat").read_bytes().rpartition(b") ")[2].decode()[0])
    if child.beats == STARTING:  # it has no event loop yet, and may be waiting for a database
        return "T" not in states
    return bool(states & {"R", "D"})


def _close(sockets: Sequence[Sequence[socket.socket]]) -> None:
    for own in sockets:
        for listener in own:
            listener.close()
