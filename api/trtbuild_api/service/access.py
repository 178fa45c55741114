"""Who may do what: API keys, and with none, protection from other sites' pages."""

import functools
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping

from starlette.exceptions import HTTPException

from trtbuild import InputError

BUILD, INFER = "build", "infer"
_ANY = frozenset({BUILD, INFER})
_OPEN = re.compile(
    r"/(|healthz|readyz|docs|openapi\.json|web/.*|v2/health/(live|ready)|v1/graph\.schema\.json)"
)
_INFERENCE = re.compile(r"/v2(/.*)?|/v1/engines/[^/]+/(predict|video|stream)|/v1/images/decode")
_METADATA = re.compile(r"/metrics|/v1/(names|engines)(/[^/]+)?")


def parse_keys(text: str) -> list[tuple[bytes, frozenset[str]]]:
    """`KEY`, `KEY:infer` or `KEY:build+infer`, split by commas. Returns each key's hash and its scopes."""
    keys = []
    for position, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
        key, colon, scopes = entry.partition(":")
        granted = frozenset(scopes.split("+")) if colon else _ANY
        if not re.fullmatch(r"[!-~]+", key) or not granted <= _ANY:
            raise InputError(f"entry {position} is not KEY, KEY:build, KEY:infer or KEY:build+infer")
        keys.append((hashlib.sha256(key.encode()).digest(), granted))
    return keys


def accepted_scopes(method: str, path: str) -> frozenset[str] | None:
    """Any one of these allows the request. `None` needs no key, and an unknown route needs `build`."""
    if _INFERENCE.fullmatch(path) and not _OPEN.fullmatch(path):
        return frozenset({INFER})
    if method in ("GET", "HEAD") and _OPEN.fullmatch(path):
        return None
    return _ANY if method == "GET" and _METADATA.fullmatch(path) else frozenset({BUILD})


@functools.lru_cache(256)
def _names_this_server(host: str, allowed: frozenset[str]) -> bool:
    """DNS rebinding needs a name of the attacker's own, so an address is safe."""
    name = re.sub(r":\d*$", "", host).strip("[]")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in allowed or name == "localhost" or name.endswith(".localhost")
    return True


class Access:
    def __init__(self, keys: str, allowed_hosts: str) -> None:
        self._keys = parse_keys(keys)
        self._hosts = frozenset(name.strip().lower() for name in allowed_hosts.split(",") if name.strip())

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        if not self._keys:
            self._check_site(path, headers)
        elif (accepted := accepted_scopes(method, path)) is not None:
            self._check_key(headers.get(b"authorization", b""), accepted)

    def _check_key(self, authorization: bytes, accepted: frozenset[str]) -> None:
        scheme, _, token = authorization.partition(b" ")
        offered = hashlib.sha256(token.strip()).digest()  # equal lengths, so the time gives nothing away
        matches = [scopes for digest, scopes in self._keys if hmac.compare_digest(digest, offered)]
        if scheme.lower() != b"bearer" or not matches:
            detail = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if all(accepted.isdisjoint(scopes) for scopes in matches):
            raise HTTPException(403, f"This API key lacks the {min(accepted)} scope.")

    def _check_site(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        if path in ("/healthz", "/readyz"):
            return
        host, origin = headers.get(b"host", b"localhost").decode("latin-1").lower(), headers.get(b"origin")
        if not _names_this_server(host, self._hosts):
            raise HTTPException(
                403,
                f"The host {host[:80]!r} is not allowed. Add it to TRTBUILD_ALLOWED_HOSTS, or set API keys.",
            )
        foreign = origin is not None and origin.decode("latin-1").lower().partition("://")[2] != host
        # A browser sends no Origin with a plain GET, such as an image's. A link to the page is fine.
        embedded = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site") and not _OPEN.fullmatch(
            path
        )
        if foreign or embedded:
            raise HTTPException(
                403, "A page on another site cannot use this server. Set API keys to allow other clients."
            )
