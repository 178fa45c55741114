"""Reading and writing video. Only the modules `decoding` and `writing` import PyAV."""

from importlib.util import find_spec

from trtbuild.core.errors import InputError


def require_extra(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{purpose} needs the video extra. Run: pip install 'trtbuild[video]'")
