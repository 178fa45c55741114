"""A client for the trtbuild service. It needs no torch, TensorRT or trtbuild."""

from trtbuild_client.clients import AsyncClient, Client, Stream
from trtbuild_client.errors import (
    AccessError,
    AnswerError,
    ClientError,
    ConflictError,
    ConnectError,
    InputError,
    JobError,
    LimitError,
    NotFoundError,
    OverloadError,
    ServiceError,
    TimeLimitError,
    TransportError,
    UnavailableError,
)
from trtbuild_client.frames import AsyncStream
from trtbuild_client.progress import Progress
from trtbuild_client.records import Build, Engine, Evaluation, Gate, MovedName, Name, PastMove, Pruned, Score
from trtbuild_client.results import Result

__all__ = [
    "AccessError",
    "AnswerError",
    "AsyncClient",
    "AsyncStream",
    "Build",
    "Client",
    "ClientError",
    "ConflictError",
    "ConnectError",
    "Engine",
    "Evaluation",
    "Gate",
    "InputError",
    "JobError",
    "LimitError",
    "MovedName",
    "Name",
    "NotFoundError",
    "OverloadError",
    "PastMove",
    "Progress",
    "Pruned",
    "Result",
    "Score",
    "ServiceError",
    "Stream",
    "TimeLimitError",
    "TransportError",
    "UnavailableError",
]
