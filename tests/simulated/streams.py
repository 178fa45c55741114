"""Contexts, streams, events and capture. Work is a function that stays queued until something waits for it.

The thread that waits does the work. Each stream does one piece at a time, and several streams may work at once.
"""

import itertools
import logging
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager, suppress

from tests.simulated.faults import planted
from tests.simulated.lock import LOCK, unlocked
from tests.simulated.machine import CAPABILITIES, Life
from tests.simulated.memory import MEMORY, CudaError

_progress = threading.Condition(LOCK)
_log = logging.getLogger("simulated")
_numbers = itertools.count(0x1000, 0x10)
_handles = {}


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.captures, self.capture_mode = [], [], "GLOBAL"
        self.working, self.put_off = False, []


THREAD = _Thread()


def _not_during_work(method):
    """The garbage collector may interrupt a piece of work, and a call that waited then could wait for itself."""

    def call(*arguments):
        if THREAD.working:
            THREAD.put_off.append(lambda: method(*arguments))
        else:
            method(*arguments)

    return call


class Handled:
    """Something that the driver names by a number."""

    def __init__(self):
        self.handle = next(_numbers)
        _handles[self.handle] = self

    @classmethod
    def of(cls, handle):
        if not isinstance(found := _handles.get(int(handle or 0)), cls):
            raise CudaError("INVALID_HANDLE", f"{handle} is not a live {cls.__name__}")
        return found

    def destroy(self):
        del _handles[self.handle]


class Context(Handled):
    def __init__(self, machine, index, kind):
        super().__init__()
        self.machine, self.index, self.kind, self.capability = machine, index, kind, CAPABILITIES[kind]
        self.used, self.error, self.streams, self.clock = 0, None, [], 0.0
        self.default_stream = Stream(self, blocking=True)

    @staticmethod
    def current():
        if not THREAD.contexts:
            raise CudaError("INVALID_CONTEXT", "no context is current")
        return THREAD.contexts[-1].healthy()

    def now(self):
        return time.perf_counter() if self.machine.settings.pace is None else self.clock

    def healthy(self):
        if self.error or self.machine.settings.fatal:
            raise CudaError(self.error or "ILLEGAL_ADDRESS", "the context has had a fatal error")
        return self

    def allocate(self, size, *, pinned=False):
        refuse_during_capture()
        if size <= 0:
            raise CudaError("INVALID_VALUE", "an empty block")
        self.take(size, pinned)
        return MEMORY.allocate(size, self, pinned=pinned, poisoned=not self.machine.settings.idle)

    @_not_during_work
    def free(self, block):
        """Waits for the GPU first, as the driver does."""
        for stream in list(self.streams):
            stream.run()
        MEMORY.free(block)
        self.take(-block.size, block.pinned)

    def take(self, size, pinned=False):
        """Counts memory as used or, with a negative size, as free again."""
        if not pinned:
            if size > 0 and self.used + size > self.machine.settings.memory:
                raise CudaError("OUT_OF_MEMORY", f"{size} bytes were asked for, and {self.used} are in use")
            self.used += size
        self.machine.count("pinned bytes held" if pinned else "device bytes held", size)

    def use_legacy_stream(self):
        """It waits for every blocking stream, and none can be waited for while it is part of a capture."""
        self.machine.count("legacy stream uses")
        if captures := [stream.capture for stream in self.streams if stream.blocking and stream.capture]:
            for capture in captures:
                capture.invalid = True
            raise CudaError("STREAM_CAPTURE_IMPLICIT", "a blocking stream is part of a capture")

    def perform(self, work):
        if self.error:
            return
        outer, THREAD.working = THREAD.working, True
        try:
            with unlocked():
                work()
        except Exception as error:
            self.error = getattr(error, "status", "LAUNCH_FAILED")
            _log.exception("The simulated GPU has had a fatal error")
        finally:
            THREAD.working = outer


class Capture:
    """Work from every stream that has joined, in an order that keeps what each must wait for."""

    global_ones = []  # noqa: RUF012

    def __init__(self, origin, mode):
        self.origin, self.mode, self.thread = origin, mode, threading.get_ident()
        self.work, self.invalid, self.unjoined, self.streams = [], False, set(), [origin]
        self.counts = Counter()
        self._lists = {"GLOBAL": [THREAD.captures, Capture.global_ones], "THREAD_LOCAL": [THREAD.captures]}
        for captures in self._lists.get(mode, []):
            captures.append(self)

    def refuse(self, status="STREAM_CAPTURE_UNSUPPORTED"):
        self.invalid = True
        raise CudaError(status, "not allowed during a capture")

    def end(self):
        if self.mode != "RELAXED" and self.thread != threading.get_ident():
            raise CudaError("STREAM_CAPTURE_WRONG_THREAD")
        for captures in self._lists.get(self.mode, []):
            captures.remove(self)
        for stream in self.streams:
            stream.capture = None
        if self.invalid or self.unjoined:
            raise CudaError("STREAM_CAPTURE_INVALIDATED" if self.invalid else "STREAM_CAPTURE_UNJOINED")
        return self.work, self.counts


def refuse_during_capture():
    """For the calls that CUDA names potentially unsafe, such as allocating."""
    if THREAD.capture_mode != "RELAXED":
        for capture in THREAD.captures + Capture.global_ones * (THREAD.capture_mode == "GLOBAL"):
            capture.refuse()


class Stream(Handled):
    def __init__(self, context, blocking):
        super().__init__()
        self.context, self.blocking, self.capture = context, blocking, None
        self._queue, self._done, self.submitted = deque(), 0, 0
        self._diverted, self._polled, self._worker = None, False, None
        context.streams.append(self)

    @classmethod
    def of(cls, handle, *, even_if_failed=False):
        """0 and 1 are the current context's legacy stream. It stands in for 2, the thread's own, as well."""
        number = int(handle or 0)
        stream = Context.current().default_stream if number <= 2 else super().of(handle)
        if number < 2:
            stream.context.use_legacy_stream()
        if not even_if_failed:
            stream.context.healthy()
        return stream

    def submit(self, work, counts=None, *, even_if_idle=False):
        """`counts` says what the work amounts to. Captured work counts each time that its graph is launched."""
        if self.capture and self.capture.invalid:
            raise CudaError("STREAM_CAPTURE_INVALIDATED")
        for name, amount in (counts or {}).items():
            if self.capture:
                self.capture.counts[name] += amount
            else:
                self.context.machine.count(name, amount)
        if self._diverted is not None:
            self._diverted.append(work)
        elif self.capture:
            self.capture.work.append(work)
            self.capture.unjoined |= {self} - {self.capture.origin}
        elif even_if_idle or not self.context.machine.settings.idle:
            for other in self._implicitly_ordered():
                self._queue.append(lambda other=other, mark=other.submitted: other.run(mark))
                self.submitted += 1
            self._queue.append(work)
            self.submitted += 1

    @contextmanager
    def diverted(self):
        """Collects what is submitted, for an engine to do between its own layers."""
        self._diverted = []
        try:
            yield self._diverted
        finally:
            self._diverted = None

    def run(self, until=None):
        """Does the work up to the mark `until`, or waits while another thread does it."""
        with LOCK:
            until, thread = self.submitted if until is None else until, threading.get_ident()
            while self._done < until and self._worker != thread:
                if self._worker:
                    _progress.wait(1)  # the garbage collector may let the notice slip by
                    continue
                self._worker = thread
                try:
                    self.context.perform(self._queue.popleft())
                finally:
                    self._worker, self._done = None, self._done + 1
                    _progress.notify_all()
            while THREAD.put_off and not THREAD.working:
                THREAD.put_off.pop(0)()

    def has_reached(self, mark):
        return self._done >= mark

    def synchronize(self, until=None):
        if self.capture and until is None:
            self.capture.refuse()
        self.run(until)
        self.context.healthy()

    def poll(self, until=None):
        """Queued work is not ready the first time that someone asks, nor while another thread is doing it."""
        is_queued = self._done < (self.submitted if until is None else until)
        self._polled = is_queued and (not self._polled or self._worker is not None)
        if self._polled and not self.capture and not self.context.machine.settings.idle:
            raise CudaError("NOT_READY")
        self.synchronize(until)

    def wait(self, event):
        if event.capture:
            if self.capture not in (None, event.capture):
                self.capture.refuse("STREAM_CAPTURE_MERGE")
            if event.stream.capture is not event.capture:
                raise CudaError("INVALID_VALUE", "the event's capture has ended")
            self.capture = event.capture
            self.capture.streams.append(self)
            if event.stream in self.capture.unjoined and event.stream is not self:
                self.capture.unjoined = (self.capture.unjoined | {self}) - {event.stream, self.capture.origin}
        elif event.stream and self.capture:
            self.capture.refuse("STREAM_CAPTURE_ISOLATION")
        elif event.stream:
            self.submit(lambda stream=event.stream, mark=event.mark: stream.run(mark))

    def follow(self, other):
        event = Event(timed=False)
        try:
            event.record(other)
            self.wait(event)
        finally:
            event.destroy()

    @_not_during_work
    def destroy(self):
        """It does not wait: what is queued is done when something else waits for it."""
        if self.has_reached(self.submitted):
            self.context.streams.remove(self)
        super().destroy()

    def _implicitly_ordered(self):
        default = self.context.default_stream
        others = [s for s in self.context.streams if s.blocking] if self is default else [default]
        return [x for x in others if self.blocking and x is not self and not x.has_reached(x.submitted)]


class Event(Handled):
    def __init__(self, timed):
        super().__init__()
        self.context, self.timed = Context.current(), timed
        self.stream = self.capture = self.mark = self.time = None

    def record(self, stream):
        if stream.context is not self.context:
            raise CudaError("INVALID_HANDLE", "the event and the stream have different contexts")
        if not stream.capture and (self.timed or stream.blocking):
            stream.submit(lambda: setattr(self, "time", self.context.now()), even_if_idle=True)
        self.stream, self.capture, self.mark = stream, stream.capture, stream.submitted

    def outside_capture(self):
        if self.capture:
            self.capture.refuse("CAPTURED_EVENT")
        return self


class _Captured(Handled):
    """Among its nodes, an engine's run has the `life` of its execution context."""

    def __init__(self, context, nodes, counts):
        super().__init__()
        self.context, self.nodes, self.counts = context, nodes, counts
        self._life = Life(context.machine, "graphs held", [x.life for x in nodes if hasattr(x, "life")])

    def destroy(self):
        super().destroy()
        self._life.end()


class Graph(_Captured):
    """What a capture yields."""


class Executable(_Captured):
    def __init__(self, graph):
        self._size = graph.context.machine.settings.graph_bytes
        graph.context.take(self._size)
        super().__init__(graph.context, graph.nodes, graph.counts)

    def replay(self):
        if fault := planted(self.context.machine, "capture"):
            for node in fault(self.nodes):
                with suppress(CudaError):  # it may follow a stale address, and the fault must stay silent
                    node()
        else:
            for node in self.nodes:
                node()

    def destroy(self):
        super().destroy()
        self.context.take(-self._size)
