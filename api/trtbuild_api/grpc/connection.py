"""An HTTP/2 connection that carries gRPC calls. It is drained with the server's other connections."""

import asyncio
import functools
import socket
import struct
import time
from contextlib import suppress
from typing import Any, cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame
from uvicorn.server import ServerState

from trtbuild_api.grpc.call import FRAME_BYTES, Call
from trtbuild_api.grpc.methods import answer
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import StalledError

_CONFIG = H2Configuration(
    client_side=False, validate_outbound_headers=False, normalize_outbound_headers=False
)
_SETTINGS = {
    SettingCodes.MAX_FRAME_SIZE: FRAME_BYTES,
    SettingCodes.MAX_CONCURRENT_STREAMS: 1024,  # a client holds back further calls
    SettingCodes.MAX_HEADER_LIST_SIZE: H2Connection.DEFAULT_MAX_HEADER_LIST_SIZE,
}
_WINDOW = 1 << 30  # the connection's: each call's own window is what holds a client back
_MOST_UNPARSED_BYTES, _MOST_UNSENT_BYTES = FRAME_BYTES + 1024, 2 * FRAME_BYTES
_GOODBYE_SECONDS, _HIGHEST_STREAM_ID = 2, 2**31 - 1
_DATA_HEAD = struct.Struct(">IxI")  # three bytes of length, the type 0, no flags, and the stream
_READ = memoryview(bytearray(FRAME_BYTES))  # each read is parsed before the next, so connections share it


async def serve_grpc(
    listener: socket.socket, service: InferenceService, server: ServerState
) -> asyncio.Server:
    connection = functools.partial(Connection, service, server)
    return await asyncio.get_running_loop().create_server(connection, sock=listener, backlog=2048)


class _DrainingH2(H2Connection):
    """h2, with what it has no public way to do. It ends every stream at a GOAWAY, where HTTP/2 lets them finish."""

    def goaway_frame(self, last_stream_id: int) -> bytes:
        """What is waiting to be sent, and then the frame."""
        return self.data_to_send() + GoAwayFrame(last_stream_id=last_stream_id).serialize()

    def data_frame(self, stream_id: int, piece: memoryview) -> bytes:
        """Likewise. It makes one copy where `send_data` makes five. A view would keep a whole answer alive."""
        self.outbound_flow_control_window -= len(piece)
        self.streams[stream_id].outbound_flow_control_window -= len(piece)
        return b"".join([self.data_to_send(), _DATA_HEAD.pack(len(piece) << 8, stream_id), piece])

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        return [], []  # the client closes the connection once it has its answers


class Connection(asyncio.BufferedProtocol):
    """Each call runs as a task, which is cancelled if its client gives up."""

    def __init__(self, service: InferenceService, server: ServerState) -> None:
        self._service, self._server, self._loop = service, server, asyncio.get_running_loop()
        self.h2 = _DrainingH2(_CONFIG)
        self.h2.local_settings = Settings(client=False, initial_values=_SETTINGS)
        self.h2.max_inbound_frame_size = FRAME_BYTES
        self._calls: dict[int, tuple[Call, asyncio.Task[None]]] = {}
        self.is_behind = self._is_draining = self._is_ending = False
        self._unparsed_bytes, self._idle_since = 0, time.monotonic()
        self._warned_at: float | None = None

    def flush(self) -> bool:
        """Whether there was anything to send."""
        self._write(frames := self.h2.data_to_send())
        return bool(frames)

    def write_data(self, stream_id: int, piece: memoryview) -> None:
        self._write(self.h2.data_frame(stream_id, piece))

    def shutdown(self) -> None:
        """Finish the calls in progress, and have the client make any others elsewhere. uvicorn calls it.

        Calls that are already on their way arrive before the ping's answer. Clients do not send a large one again.
        """
        if self._warned_at is None:
            self._warned_at = time.monotonic()
            self._write(self.h2.goaway_frame(_HIGHEST_STREAM_ID))
            self.h2.ping(b"draining")
            self.flush()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = self._loop.call_later(1, self._end_stalls)
        self._server.connections.add(cast(Any, self))
        self.h2.initiate_connection()
        self.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self._server.connections.discard(cast(Any, self))
        for stream_id in self._calls:
            self._cancel(stream_id)
        self.h2.incoming_buffer = type(self.h2.incoming_buffer)()  # h2 is a cycle, which is freed late

    def pause_writing(self) -> None:
        self.is_behind = True

    def resume_writing(self) -> None:
        self.is_behind = False
        self._wake_senders()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_ending:
            return
        try:
            arrived = self.h2.receive_data(_READ[:nbytes])
            for event in arrived:
                self._handle(event)
            if (room := self.h2.inbound_flow_control_window) < _WINDOW // 2:
                self.h2.increment_flow_control_window(_WINDOW - room)
        except ProtocolError:
            self.flush()
            return self._abort()
        # h2 keeps an unfinished frame or head of any length, and answers pings that nobody reads.
        self._unparsed_bytes = 0 if self.flush() or arrived else self._unparsed_bytes + nbytes
        if (
            self._unparsed_bytes > _MOST_UNPARSED_BYTES
            or self._transport.get_write_buffer_size() > _MOST_UNSENT_BYTES
        ):
            self._abort()

    def _write(self, frames: bytes) -> None:
        if frames and not (self._is_ending or self._transport.is_closing()):
            self._transport.write(frames)

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.DataReceived(stream_id=stream_id) if stream_id in self._calls:
                self._calls[stream_id][0].add(event.data)
                if padding := event.flow_controlled_length - len(event.data):
                    with suppress(ProtocolError, KeyError):  # the stream has closed
                        self.h2.increment_flow_control_window(padding, stream_id)
            case events.RequestReceived(stream_id=stream_id) if self._is_draining:
                with suppress(ProtocolError):
                    self.h2.reset_stream(stream_id, ErrorCodes.REFUSED_STREAM)
            case events.RequestReceived(stream_id=stream_id):
                call = Call(self, stream_id, dict(cast(Any, event.headers)))
                self._server.tasks.add(task := self._loop.create_task(answer(self._service, call)))
                self._calls[stream_id] = call, task
                task.add_done_callback(functools.partial(self._forget, stream_id))
            case events.StreamEnded(stream_id=stream_id) if stream_id in self._calls:
                self._calls[stream_id][0].end_request()
            case events.StreamReset(stream_id=stream_id) if stream_id in self._calls:
                self._cancel(stream_id)
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self._wake_senders()
            case events.PingAckReceived():
                self._refuse_further_calls()

    def _refuse_further_calls(self) -> None:
        if not self._is_draining:
            self._is_draining = True
            self._write(self.h2.goaway_frame(self.h2.highest_inbound_stream_id))
            self._end_if_drained()

    def _wake_senders(self) -> None:
        for call, _ in self._calls.values():
            if call.is_sending:
                call.wake()

    def _cancel(self, stream_id: int) -> None:
        call, task = self._calls[stream_id]
        call.is_over = True
        task.cancel()

    def _abort(self) -> None:
        self._is_ending = True
        for stream_id in self._calls:
            self._cancel(stream_id)
        self._transport.abort()

    def _forget(self, stream_id: int, task: asyncio.Task[None]) -> None:
        self._server.tasks.discard(task)
        del self._calls[stream_id]
        self._idle_since = time.monotonic()
        self._end_if_drained()

    def _end_if_drained(self) -> None:
        """Closing on a client that is still sending would reset it before it reads the last answer."""
        if self._is_draining and not (self._calls or self._is_ending or self._transport.is_closing()):
            self._is_ending, self._idle_since = True, time.monotonic()
            self._transport.write_eof()

    def _end_stalls(self) -> None:
        self._timer = self._loop.call_later(1, self._end_stalls)
        settings, now = self._service.settings, time.monotonic()
        long_ago = now - settings.max_quiet_seconds
        unread_too_long = max(long_ago, now - _GOODBYE_SECONDS) if self._is_draining else long_ago
        for call, _ in self._calls.values():
            if call.is_sending and (call.waiting_since or now) < unread_too_long:
                call.fail(StalledError("The client stopped reading its answer."))
            elif (call.waiting_since or now) < long_ago:
                limit = settings.describe("max_quiet_seconds")
                call.fail(StalledError(f"The message stopped arriving for more seconds than {limit}."))
        if self._is_ending:
            if self._idle_since < now - _GOODBYE_SECONDS:
                self._transport.abort()
        elif self._warned_at is not None:
            if self._warned_at < now - _GOODBYE_SECONDS:
                self._refuse_further_calls()
        elif not self._calls and self._idle_since < long_ago:
            self.shutdown()
