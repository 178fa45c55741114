"""What a video's file name, URL or camera number means to FFmpeg, and how to show it."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from trtbuild.core.errors import InputError

SUFFIXES = frozenset(
    ".3gp .asf .avi .flv .h264 .h265 .hevc .m2ts .m3u8 .m4v .mjpeg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts "  # noqa: SIM905
    ".webm .wmv .y4m".split()
)
_URL = re.compile(r"([a-z][a-z0-9+]+)://?(.*)", re.IGNORECASE | re.DOTALL)  # `Path` makes one slash of two
_LIVE_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "srt", "udp", "rtp", "tcp")
_SCHEMES = (*_LIVE_SCHEMES, "http", "https")
_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?)(?:[/?#][^@]*)?")
_CAMERA = re.compile(r"(?:/dev/video)?(\d{1,4})")
# None of these formats refers to another file, and no protocol is left to open one with.
_UPLOAD_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts",
    "codec_whitelist": "h264,hevc,vp8,vp9,libdav1d,mpeg4,mpeg2video,mjpeg,prores",
    "protocol_whitelist": "none",
}


class RefusedError(InputError):
    """The source is up, and waiting will not help: the password, the certificate or the content is wrong."""


@dataclass(frozen=True)
class Address:
    target: str | IO[bytes] = field(repr=False)
    label: str
    """For messages. It has no password."""
    is_live: bool | None = False
    """`None` for HTTP, which carries both files and cameras."""
    format: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    max_pixels: int | None = None
    scheme: str = ""
    """Of a URL."""

    @property
    def names_file(self) -> bool:
        """Whether a URL's path ends as a recording's does."""
        suffix = Path(re.split("[?#]", str(self.target))[0]).suffix.lower()
        return self.is_live is None and suffix in SUFFIXES - {".m3u8", ".mjpeg", ".flv", ".ts"}

    @classmethod
    def of(cls, source: int | str | os.PathLike[str]) -> "Address":
        text = str(source) if isinstance(source, int) else os.fspath(source)
        if isinstance(source, int) or not os.path.isfile(text):  # noqa: PTH113 - `Path` raises on a long URL
            if url := _URL.fullmatch(text.strip()):
                return cls._of_url(url[1].lower(), url[2])
            if camera := _CAMERA.fullmatch(text):
                return cls._of_camera(int(camera[1]))
            # Perhaps a URL that lacks its scheme, so what may be a password is left out.
            shown = re.sub(r"^.*:.*@", "...@", text, flags=re.DOTALL).partition("?")[0]
            raise InputError(f"{shown} is not a video file, a URL or a camera's number.")
        return cls(f"file:{Path(text).absolute()}", text)

    @classmethod
    def of_upload(cls, file: IO[bytes], max_pixels: int) -> "Address":
        padded = 2 * max_pixels + 65536  # decoders count their padding
        options = _UPLOAD_OPTIONS | {"max_pixels": str(padded)}
        return cls(file, "The video", options=options, max_pixels=max_pixels)

    @classmethod
    def _of_url(cls, scheme: str, rest: str) -> "Address":
        if scheme not in _SCHEMES:
            raise InputError(f"A video's URL must start with one of {', '.join(_SCHEMES)}.")
        # Cameras also take passwords in the path and the query, so only the host is shown.
        host = _HOST.fullmatch(rest)
        options = {"rtsp_transport": "tcp"} if scheme == "rtsp" else {}  # lost UDP packets smear the frames
        label = f"{scheme}://{host[1] if host else '...'}"
        if scheme == "rtmps" and re.match(r"[^/?#]*@", rest):
            raise InputError(
                f"{label} has a password before its host, which FFmpeg would send on a second connection without "
                "checking the certificate. Put it in the query, if the server takes that, or use rtsps."
            )
        return cls(
            f"{scheme}://{rest}", label, scheme in _LIVE_SCHEMES or None, options=options, scheme=scheme
        )

    @classmethod
    def _of_camera(cls, number: int) -> "Address":
        if sys.platform == "linux":
            return cls(f"/dev/video{number}", f"camera {number}", True, "v4l2")
        if sys.platform == "darwin":
            return cls(f"{number}:none", f"camera {number}", True, "avfoundation", {"framerate": "30"})
        raise InputError("Cameras open by number on Linux and macOS only. Give an iterable of its frames.")


def names_video(source: Any) -> bool:
    """Whether it is a camera's number, a URL, or a path with a video's suffix."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, int)
    text = os.fspath(source)
    if os.path.isdir(text):  # noqa: PTH112
        return False
    is_file = os.path.isfile(text)  # noqa: PTH113
    is_address = not is_file and bool(_URL.fullmatch(text.strip()) or _CAMERA.fullmatch(text))
    return is_address or Path(text).suffix.lower() in SUFFIXES
