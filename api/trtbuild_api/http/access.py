"""Which scope each path needs and, for a server with no keys, protection from other sites' pages."""

import functools
import ipaddress
import re
from collections.abc import Mapping

from trtbuild_api.service.access import ANY_SCOPE, BUILD, INFER
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import ForbiddenError

_OPEN = re.compile(
    r"/(|healthz|readyz|docs|openapi\.json|web/.*|v2/health/(live|ready)|v1/graph\.schema\.json)"
)
_INFERENCE = re.compile(r"/v2(/.*)?|/v1/engines/[^/]+/(predict|video|stream)|/v1/(images|videos)/decode")
_METADATA = re.compile(r"/metrics|/v1/(names|engines)(/[^/]+)?")


def accepted_scopes(method: str, path: str) -> frozenset[str] | None:
    """Any one of these allows the request. `None` needs no key, and an unknown route needs `build`."""
    if _INFERENCE.fullmatch(path) and not _OPEN.fullmatch(path):
        return INFER
    if method in ("GET", "HEAD") and _OPEN.fullmatch(path):
        return None
    return ANY_SCOPE if method == "GET" and _METADATA.fullmatch(path) else BUILD


def check_access(service: InferenceService, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
    if service.keys.are_required:
        if accepted := accepted_scopes(method, path):
            service.keys.check(headers.get(b"authorization", b""), accepted)
    elif path not in ("/healthz", "/readyz"):
        _check_site(path, headers, service.settings.allowed_hosts)


def _check_site(path: str, headers: Mapping[bytes, bytes], allowed_hosts: str) -> None:
    host, origin = headers.get(b"host", b"localhost").lower(), headers.get(b"origin")
    if not _names_this_server(host, allowed_hosts):
        raise ForbiddenError(
            f"The host {host[:80].decode('latin-1')!r} is not allowed. "
            "Add it to TRTBUILD_ALLOWED_HOSTS, or set API keys."
        )
    is_foreign = origin is not None and origin.lower().partition(b"://")[2] != host
    # A browser sends no Origin with a plain GET, such as an image's. A link to the page is fine.
    is_embedded = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
    if is_foreign or (is_embedded and not _OPEN.fullmatch(path)):
        raise ForbiddenError(
            "A page on another site cannot use this server. Set API keys to allow other clients."
        )


@functools.lru_cache(256)
def _names_this_server(host: bytes, allowed_hosts: str) -> bool:
    """DNS rebinding needs a name of the attacker's own, so an address is safe."""
    name = re.sub(r":\d*$", "", host.decode("latin-1")).strip("[]")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        allowed = ["localhost", *filter(None, map(str.strip, allowed_hosts.lower().split(",")))]
        return name in allowed or name.endswith(".localhost")
    return True
