"""PostgreSQL, Valkey and an S3 server (MinIO) on loopback, for the length of a block."""

import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import httpx
import psutil

PASSWORD = "not-a-secret-4417"
AWS_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "trtbuild",
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def program(name: str) -> str:
    if found := shutil.which(name, path=os.environ.get("TRTBUILD_TEST_SERVICES") or None):
        return found
    raise FileNotFoundError(
        f"{name} is missing. Install conda-forge's postgresql, valkey-server and minio-server, "
        "and put their bin folder on PATH or in TRTBUILD_TEST_SERVICES."
    )


def kill_family(process: subprocess.Popen[bytes]) -> None:
    """`kill -9` a process and all that it started, as if their machine had lost power."""
    if process.poll() is not None:
        return
    process.send_signal(signal.SIGSTOP)  # so that it starts no more
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)


@contextmanager
def frozen(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Stop a process and all that it started. Their connections stay open, and nothing answers on them."""
    first = psutil.Process(process.pid)
    first.suspend()
    family = first.children(recursive=True)
    try:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.suspend()
        yield
    finally:
        for member in (*family, first):
            with suppress(psutil.NoSuchProcess):
                member.resume()


@contextmanager
def tethered(command: Sequence[str], log: IO[Any], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends with the block, or with this process, however that ends."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
    )
    watch = ["sh", "-c", f"read _; kill -9 -{process.pid}"]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0) as watcher:
        try:
            yield process
        finally:
            watcher.kill()
            kill_family(process)


@contextmanager
def reserved_port() -> Iterator[int]:
    """Below the ports that the kernel hands out, so it stays free while its server is down."""
    while True:
        port = random.SystemRandom().randrange(12_000, 30_000)
        # The UDP port of the same number is the mark that keeps other runs away.
        with socket.socket(type=socket.SOCK_DGRAM) as mark:
            try:
                mark.bind(("127.0.0.1", port))
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield port
            return


class Service:
    programs: ClassVar[tuple[str, ...]]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(self._temporary_folder()))
            self.port = stack.enter_context(reserved_port())
            self._log = stack.enter_context((self.folder / "log").open("a"))
            self._running = stack.enter_context(ExitStack())
            self._numbers = itertools.count()
            self._prepare()
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> None:
        """On the same port and data as before."""
        self.process = self._running.enter_context(tethered(self._command(), self._log, **self._options()))
        self._wait_until(self._answers)

    def kill(self) -> None:
        self._running.close()

    @contextmanager
    def down(self) -> Iterator[None]:
        self.kill()
        try:
            yield
        finally:
            self.start()

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 180
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"{type(self).__name__} did not start:\n{Path(self._log.name).read_text()}"
                )
            time.sleep(0.05)

    def _temporary_folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()

    def _prepare(self) -> None:
        pass

    def _options(self) -> dict[str, Any]:
        return {"cwd": self.folder}

    def _command(self) -> list[str]:
        raise NotImplementedError

    def _answers(self) -> bool:
        raise NotImplementedError


class Postgres(Service):
    programs = ("initdb", "postgres")
    NOBODY = 65534

    def __init__(self, *, fsync: bool = False) -> None:
        """What was written outlives a killed process even without `fsync`."""
        self._fsync = fsync

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGQUIT)  # SIGKILL would leave its shared memory behind
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        super().__exit__()

    def url(self, database: str) -> str:
        return f"postgresql://trtbuild:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def fresh_url(self) -> str:
        import psycopg

        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _temporary_folder(self) -> tempfile.TemporaryDirectory[str]:
        # PostgreSQL refuses to run as root, and root's own TMPDIR may be closed to others.
        return tempfile.TemporaryDirectory(dir="/tmp" if os.geteuid() == 0 else None)

    def _options(self) -> dict[str, Any]:
        other = {"user": self.NOBODY, "group": self.NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        return super()._options() | other

    def _prepare(self) -> None:
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            for path in (self.folder, self.folder / "password"):
                os.chown(path, self.NOBODY, self.NOBODY)
        flags = "-D data -U trtbuild --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        done = subprocess.run(
            [program("initdb"), *flags.split()], capture_output=True, text=True, **self._options()
        )
        if done.returncode:
            raise RuntimeError(f"initdb failed:\n{done.stderr}")

    def _command(self) -> list[str]:
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "dynamic_shared_memory_type": "mmap",
            "fsync": self._fsync,
        }
        return [program("postgres"), "-D", "data", *(f"--{key}={value}" for key, value in settings.items())]

    def _answers(self) -> bool:
        import psycopg

        with suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
            return True
        return False


class Valkey(Service):
    """Saves nothing, so a kill loses every message."""

    programs = ("valkey-server",)

    def fresh_url(self) -> str:
        return f"valkey://:{PASSWORD}@127.0.0.1:{self.port}/{next(self._numbers)}"

    def _command(self) -> list[str]:
        flags = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --databases 256"
        return [program("valkey-server"), *flags.split(), "--save", ""]

    def _answers(self) -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"AUTH {PASSWORD}\r\n".encode())
            return connection.recv(3) == b"+OK"
        return False


class S3(Service):
    """Its clients need `AWS_SETTINGS` in their environment."""

    programs = ("minio",)

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def fresh_url(self) -> str:
        """A bucket that does not exist yet."""
        return f"s3://test-{next(self._numbers)}/store?endpoint={self.endpoint}"

    def _options(self) -> dict[str, Any]:
        environment = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": AWS_SETTINGS["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": AWS_SETTINGS["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        return super()._options() | {"env": environment}

    def _command(self) -> list[str]:
        return [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"]

    def _answers(self) -> bool:
        with suppress(httpx.TransportError):
            # It is healthy a moment before it stops answering 503 and starts turning strangers away.
            answers = [
                httpx.get(self.endpoint + path, trust_env=False) for path in ("/minio/health/cluster", "/")
            ]
            return [answer.status_code for answer in answers] == [200, 403]
        return False
