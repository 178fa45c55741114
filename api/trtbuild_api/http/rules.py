"""Which route a request is for, and what that route allows."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import parse_qsl

from fastapi import APIRouter
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query
from fastapi.routing import APIRoute

from trtbuild import InputError
from trtbuild_api.http.routes.bodies import BODY_LIMITS, INFERENCE
from trtbuild_api.http.routes.no_building import refuse

_UPLOAD_LIMIT = "max_upload_mb"
_LONGEST_REMEMBERED = 256


@dataclass(frozen=True, slots=True)
class Rule:
    route: APIRoute | None = None
    limit: str | None = None
    """The setting that bounds the body, if that is not 1 MiB."""
    queries: tuple[str, ...] | None = None
    """`None` takes any: links to a page often carry some."""
    is_inference: bool = False
    is_upload: bool = False
    """Its body goes to disk."""

    @classmethod
    def of(cls, route: APIRoute) -> "Rule":
        extra = route.openapi_extra or {}
        is_form = "multipart/form-data" in extra.get("requestBody", {}).get("content", {})
        limit = BODY_LIMITS.get(route.endpoint, _UPLOAD_LIMIT if is_form else None)
        queries = [x.alias for x in get_flat_params(route.dependant) if isinstance(x.field_info, Query)]
        queries += [x["name"] for x in extra.get("parameters", ()) if x["in"] == "query"]
        checked = None if "page" in route.tags else tuple(queries)
        if route.endpoint is refuse:
            limit, checked = _UPLOAD_LIMIT, None
        return cls(route, limit, checked, route.endpoint in INFERENCE, limit == _UPLOAD_LIMIT)

    def check_query(self, query: bytes) -> None:
        if self.queries is None:
            return
        for name, _ in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
            if name not in self.queries:
                advice = " Send options and the name as form fields." * self.is_upload
                raise InputError(
                    f"{name[:80]!r} is not a query parameter. "
                    f"This route takes {', '.join(self.queries) or 'none'}.{advice}"
                )


class Rules:
    def __init__(self, routers: Iterable[APIRouter]) -> None:
        routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
        self._rules = [(route, Rule.of(route)) for route in routes]
        self._remembered = functools.lru_cache(4096)(self._search)

    def find(self, method: str, path: str) -> tuple[Rule, dict[str, str]]:
        """The rule, and the path's parameters."""
        return (self._remembered if len(path) <= _LONGEST_REMEMBERED else self._search)(method, path)

    def _search(self, method: str, path: str) -> tuple[Rule, dict[str, str]]:
        for route, rule in self._rules:
            if method in (route.methods or ()) and (found := route.path_regex.match(path)):
                return rule, found.groupdict()
        return Rule(), {}
