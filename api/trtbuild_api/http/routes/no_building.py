"""What a server of named bundles answers in place of the routes that need the store."""

from fastapi import APIRouter

from trtbuild_api.service.problems import NotFoundError

router = APIRouter(prefix="/v1", include_in_schema=False)
_METHODS = ["GET", "POST", "PUT", "DELETE"]


async def refuse() -> None:
    raise NotFoundError(
        "This server does not build, and has no store: it serves only the bundles that it was started with. "
        "For this route, run `trtbuild serve` with no bundle."
    )


for path in ("builds", "names", "evaluations", "prune", "workers", "graph.schema.json"):
    router.add_api_route(f"/{path}{{rest:path}}", refuse, methods=_METHODS)
for path in ("rebuild", "evaluations", "plan", "bundle", "exports/{format}"):
    router.add_api_route(f"/engines/{{ref}}/{path}", refuse, methods=_METHODS)
router.add_api_route("/engines/{ref}", refuse, methods=["DELETE"])
