"""What the client raises. Every class is a `ClientError`."""

from trtbuild_client.records import Job


class ClientError(Exception):
    pass


class TransportError(ClientError, ConnectionError):
    """The server could not be reached, or its answer was cut off."""


class ConnectError(TransportError):
    """No connection was made, so the server has not seen the request."""


class TimeLimitError(ClientError, TimeoutError):
    """The server was silent for too long, or a job did not end in time."""


class AnswerError(ClientError):
    """The answer is not what the service sends."""


class JobError(ClientError):
    """A build or an evaluation failed or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        cause = f": {self.job.error}" if self.job.error else "."
        return f"{self.job.id} ended as {self.job.status}{cause}"


class ServiceError(ClientError):
    """The server answered with an error. `request_id` finds the request in its log."""

    def __init__(
        self, status: int, detail: str, request_id: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(status, detail)
        self.status, self.detail, self.request_id, self.retry_after = status, detail, request_id, retry_after

    def __str__(self) -> str:
        return f"{self.detail} (HTTP {self.status})"


class AccessError(ServiceError):
    """401 or 403: the key is missing or wrong, or lacks the scope."""


class NotFoundError(ServiceError):
    """404."""


class ConflictError(ServiceError):
    """409, as when a name's protection or gate refuses a move."""


class LimitError(ServiceError):
    """413: the request is past one of the server's limits."""


class InputError(ServiceError):
    """400, 415 or 422: a file or an option cannot be used."""


class OverloadError(ServiceError):
    """429: a queue is full."""


class UnavailableError(ServiceError):
    """503: something that the service rests on is down."""


_BY_STATUS: dict[int, type[ServiceError]] = {
    400: InputError,
    401: AccessError,
    403: AccessError,
    404: NotFoundError,
    409: ConflictError,
    413: LimitError,
    415: InputError,
    422: InputError,
    429: OverloadError,
    503: UnavailableError,
}


def error_for(
    status: int, detail: str, request_id: str | None = None, retry_after: float | None = None
) -> ServiceError:
    return _BY_STATUS.get(status, ServiceError)(status, detail, request_id, retry_after)
