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

    max_upload_mb: PositiveInt = Field(2048, description="A build request.")
    max_expanded_mb: PositiveInt = Field(4096, description="What an uploaded zip expands to.")
    max_image_mb: PositiveInt = Field(256, description="A predict request.")
    # Pillow refuses more than the upper bound.
    max_pixels: int = Field(80_000_000, ge=1, le=170_000_000, description="Each image or frame.")
    max_images: PositiveInt = Field(64, description="Images in one request.")
    max_video_mb: PositiveInt = Field(1024, description="An uploaded video.")
    max_video_frames: PositiveInt = Field(
        108_000, description="A video's frames. Its answer then ends with an error."
    )
    max_frame_mb: PositiveInt = Field(
        16, description="A WebSocket message. A larger one closes the connection."
    )
    max_streams: PositiveInt = Field(32, description="Videos and WebSockets in progress.")
    max_tensor_mb: PositiveInt = Field(
        1024, description="A /v2 request, of which 64 may be JSON, and each tensor of a model."
    )
    max_graph_nodes: PositiveInt = Field(20_000, description="Nodes in a model.")
    max_batch_pixels: PositiveInt = Field(
        128_000_000, description="A detector's max_batch times its max_size."
    )
    max_queued_builds: PositiveInt = Field(100, description="Builds waiting or being uploaded.")
    max_build_seconds: PositiveFloat = Field(3600, description="Each build's time.")
    max_build_memory_mb: PositiveInt = Field(16384, description="Each build's resident memory.")
    max_queued_requests: PositiveInt = Field(512, description="Inference requests in progress.")
    max_queued_mb: PositiveInt = Field(
        2048, description="Memory for all requests in progress. A lone request always fits."
    )
    max_decoded_pixels: PositiveInt = Field(
        256_000_000, description="Large images being decoded at once, and one request's maps or crops."
    )
    max_quiet_seconds: PositiveFloat = Field(
        60, description="How long a client may stall, sending or reading."
    )
    max_metric_names: PositiveInt = Field(
        100, description="Names with metrics of their own, in each process."
    )

    def describe(self, name: str) -> str:
        return f"the server's limit of {getattr(self, name):,.10g} (TRTBUILD_{name.upper()})"

    def check(self, name: str, amount: float, what: str) -> None:
        """Refuse an amount that is over the limit `name`. `what` starts the message, with a `{}` for the amount."""
        if amount > getattr(self, name):
            raise LimitError(f"{what.replace('{}', f'{amount:,.0f}')}, over {self.describe(name)}.")


class Settings(Limits):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port.")
    grpc_port: int | None = Field(
        None, ge=0, le=65535, description="Also serve gRPC on this port. 0 picks a free one."
    )
    data_dir: Path = Field(
        default_factory=_default_data_dir,
        description="The store. In a cluster, only scratch space. Default: ~/.local/share/trtbuild.",
    )
    device: str = Field(
        "auto", description="auto and cuda use every GPU, cuda:1 uses one, and cpu none. cuda requires a GPU."
    )
    processes: int = Field(1, ge=1, le=64, description="Processes that run inference. Several need Linux.")
    parallel_builds: PositiveInt = Field(1, description="Builds that run at once.")
    run_uploaded_plans: bool = Field(
        True, description="Run an uploaded bundle's own plan. false rebuilds it."
    )
    memory_budget_mb: PositiveInt | None = Field(
        None, description="For loaded engines, on each device. Default: half a GPU's, or 4096 on the CPU."
    )
    gpu_jpeg: bool = Field(True, description="Decode JPEG with nvJPEG.")
    drain_seconds: PositiveInt = Field(30, description="How long requests may run after SIGTERM.")
    access_log: bool = Field(True, description="Log each request.")
    api_keys: str = Field(
        "", repr=False, description="Keys, split by commas. KEY:infer or KEY:build has one scope."
    )
    allow_unauthenticated: bool = Field(False, description="Listen beyond loopback without keys.")
    allowed_hosts: str = Field("", description="Host names to accept when there are no keys.")
    database_url: str = Field("", repr=False, description="A postgresql:// URL. Default: SQLite.")
    storage_url: str = Field(
        "",
        repr=False,
        description="s3://bucket/prefix, with optional endpoint and region. Default: the data folder.",
    )
    broker_url: str = Field(
        "",
        repr=False,
        description="valkey:// or redis://; valkeys:// or rediss:// for TLS. Without it, each replica builds.",
    )
    cache_mb: PositiveInt = Field(10240, description="Bundles that a replica keeps on its disk.")
    lease_seconds: float = Field(
        30, ge=1, le=86400, description="A worker or build that is silent this long is taken as dead."
    )
    visibility_seconds: PositiveInt = Field(3600, description="The broker's visibility timeout.")
    worker_wait_seconds: float = Field(
        600, gt=0, le=1e8, description="A queued build fails after this long with no worker for it."
    )
    # The library reads these variables itself. Here, a wrong value stops the start.
    build_workspace_mb: PositiveInt | None = Field(
        None,
        description="TensorRT's workspace in any build. Default: a third of the GPU's, or unbounded with rtx.",
    )
    self_check: Literal["on", "warn", "off"] = Field(
        "on",
        description="on refuses an engine that fails its self-check, warn serves it, and off skips the check.",
    )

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
