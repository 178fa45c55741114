"""API keys and their scopes."""

import hashlib
import hmac
import re

from trtbuild import InputError
from trtbuild_api.service.problems import ForbiddenError, UnauthorizedError

BUILD, INFER = frozenset({"build"}), frozenset({"infer"})
ANY_SCOPE = BUILD | INFER


class Keys:
    """A server's keys, from `KEY`, `KEY:infer` or `KEY:build+infer`, split by commas. Only their hashes are kept."""

    def __init__(self, text: str) -> None:
        self._scopes: list[tuple[bytes, frozenset[str]]] = []
        for position, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
            key, colon, scopes = entry.partition(":")
            granted = frozenset(scopes.split("+")) if colon else ANY_SCOPE
            if not re.fullmatch(r"[!-~]+", key) or not granted <= ANY_SCOPE:
                raise InputError(f"entry {position} is not KEY, KEY:build, KEY:infer or KEY:build+infer")
            self._scopes.append((hashlib.sha256(key.encode()).digest(), granted))
        self.are_required = bool(self._scopes)

    def check(self, authorization: bytes, accepted: frozenset[str]) -> None:
        """`authorization` must be `Bearer KEY`, and that key must have one of the `accepted` scopes."""
        scheme, _, token = authorization.partition(b" ")
        offered = hashlib.sha256(token.strip()).digest()  # equal lengths, so the time gives nothing away
        matches = [scopes for digest, scopes in self._scopes if hmac.compare_digest(digest, offered)]
        if scheme.lower() != b"bearer" or not matches:
            raise UnauthorizedError(
                "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            )
        if all(accepted.isdisjoint(scopes) for scopes in matches):
            raise ForbiddenError(f"This API key lacks the {min(accepted)} scope.")
