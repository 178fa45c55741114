"""The service's settings, from flags and `TRTBUILD_*` variables."""

import ipaddress
import os
import sys
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from trtbuild import InputError
from trtbuild.core.errors import LimitError, listed
from trtbuild.runtime.device.gpu import check_device_name
from trtbuild_api.service.access import Keys

_SCHEMES = {
    "database_url": ("postgresql", "postgres", "postgresql+psycopg"),
    "storage_url": ("s3",),
    "broker_url": ("redis", "rediss", "valkey", "valkeys"),
}


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "trtbuild"


class Limits(BaseSettings):
    """The bounds on what a client may ask for. Megabytes are MiB."""

    model_config = SettingsConfigDict(env_prefix="TRTBUILD_", env_ignore_empty=True)

    max_upload_mb: PositiveInt = 2048
    max_expanded_mb: PositiveInt = 4096
    max_image_mb: PositiveInt = 256
    max_pixels: int = Field(80_000_000, ge=1, le=170_000_000)  # Pillow refuses more
    max_images: PositiveInt = 64
    max_video_mb: PositiveInt = 1024
    max_video_frames: PositiveInt = 108_000
    max_frame_mb: int = Field(16, ge=1, le=16)  # uvicorn refuses more
    max_streams: PositiveInt = 32
    max_tensor_mb: PositiveInt = 1024
    max_graph_nodes: PositiveInt = 20_000
    max_batch_pixels: PositiveInt = 128_000_000
    max_queued_builds: PositiveInt = 100
    max_build_seconds: PositiveFloat = 3600
    max_build_memory_mb: PositiveInt = 16384
    max_queued_requests: PositiveInt = 512
    max_queued_mb: PositiveInt = 2048
    max_decoded_pixels: PositiveInt = 256_000_000
    max_quiet_seconds: PositiveFloat = 60
    max_metric_names: PositiveInt = 100

    def describe(self, name: str) -> str:
        return f"the server's limit of {getattr(self, name):,.10g} (TRTBUILD_{name.upper()})"

    def check(self, name: str, amount: float, what: str) -> None:
        """Refuse an amount that is over the limit `name`. `what` starts the message, with a `{}` for the amount."""
        if amount > getattr(self, name):
            raise LimitError(f"{what.replace('{}', f'{amount:,.0f}')}, over {self.describe(name)}.")


class Settings(Limits):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    data_dir: Path = Field(default_factory=_default_data_dir)
    device: str = "auto"
    processes: int = Field(1, ge=1, le=64)
    parallel_builds: PositiveInt = 1
    run_uploaded_plans: bool = True
    memory_budget_mb: PositiveInt | None = None
    gpu_jpeg: bool = True
    drain_seconds: PositiveInt = 30
    access_log: bool = True
    api_keys: str = Field("", repr=False)
    allow_unauthenticated: bool = False
    allowed_hosts: str = ""
    database_url: str = Field("", repr=False)
    storage_url: str = Field("", repr=False)
    broker_url: str = Field("", repr=False)
    cache_mb: PositiveInt = 10240
    lease_seconds: float = Field(30, ge=1, le=86400)
    visibility_seconds: PositiveInt = 3600
    worker_wait_seconds: float = Field(600, gt=0, le=1e8)
    # The library reads these variables itself. Here, a wrong value stops the start.
    build_workspace_mb: PositiveInt | None = None
    self_check: Literal["on", "warn", "off"] = "on"

    @property
    def is_shared(self) -> bool:
        """Whether other processes may use the same store."""
        return bool(self.database_url and self.storage_url)

    def share(self, amount: int) -> int:
        """One process's part of what the whole server may have."""
        return -(-amount // self.processes)

    @field_validator("processes")
    @classmethod
    def _can_share_a_port(cls, count: int) -> int:
        if count > 1 and sys.platform != "linux":
            raise ValueError("more than 1 needs Linux")
        return count

    @field_validator(*_SCHEMES)
    @classmethod
    def _known_scheme(cls, url: str, field: ValidationInfo) -> str:
        schemes = _SCHEMES[field.field_name or ""]
        try:
            parts = urlsplit(url := url.strip())
            _ = parts.port
        except ValueError:  # its message would quote the password
            raise ValueError("it is not a URL; percent-encode a password's special characters") from None
        if url and parts.scheme not in schemes:
            raise ValueError(f"it must start with {schemes[0]}://")
        return url

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        return check_device_name(device)

    @field_validator("api_keys")
    @classmethod
    def _well_formed_keys(cls, keys: str) -> str:
        Keys(keys)
        return keys

    @classmethod
    def read(cls, **flags: Any) -> Self:
        """The settings of this environment, checked. Flags that are not `None` win over it."""
        try:
            settings = cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            faults = [f"TRTBUILD_{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors()]
            raise InputError(listed("Invalid settings", faults)) from None
        if settings.broker_url and not settings.is_shared:
            raise InputError(
                "TRTBUILD_BROKER_URL needs TRTBUILD_DATABASE_URL and TRTBUILD_STORAGE_URL, which workers share."
            )
        if not (
            _is_loopback(settings.host)
            or Keys(settings.api_keys).are_required
            or settings.allow_unauthenticated
        ):
            raise InputError(
                f"Listening on {settings.host!r} lets other machines in. Set TRTBUILD_API_KEYS, or "
                "TRTBUILD_ALLOW_UNAUTHENTICATED=true if something else keeps them out."
            )
        return settings


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
