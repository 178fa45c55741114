"""The web page, and the interactive reference."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

router = APIRouter(tags=["page"], include_in_schema=False)
_FOLDER = Path(__file__).parents[1] / "web"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".png": "image/png", ".svg": "image/svg+xml"}
_SWAGGER = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")
_POLICY = (
    "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)


@router.get("/")
def page() -> FileResponse:
    return FileResponse(
        _FOLDER / "index.html", headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    )


@router.get("/web/{name}")
def asset(name: str) -> FileResponse:
    own = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
    path = Path(str(files("fastapi_offline") / "static" / name)) if name in _SWAGGER else own.get(name)
    if path is None:
        raise HTTPException(404)
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})


@router.get("/docs")
def reference() -> HTMLResponse:
    script, style, icon = (f"web/{name}" for name in _SWAGGER)
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="trtbuild",
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url=icon,
        swagger_ui_parameters={"validatorUrl": None},  # which is another site
    )
