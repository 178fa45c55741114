"""The query parameters that narrow a list."""

from typing import Annotated

from fastapi import Query

from trtbuild_api.service.schemas import Status

ByName = Annotated[
    str | None, Query(description="Builds that were submitted under this name, or have had it.")
]
ByTags = Annotated[list[str] | None, Query(description="Builds with this tag. Repeat it to ask for several.")]
ByStatus = Annotated[Status | None, Query()]
ByHash = Annotated[str | None, Query(pattern="^[0-9a-f]{64}$", description="As `sha256sum` prints it.")]
Target = Annotated[str | None, Query(description="Picks among a name's engines, as in `sm89`.")]
