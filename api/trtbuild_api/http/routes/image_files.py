"""The image files in a request: its body, multipart `image` files, or base64 in JSON."""

import base64
import functools
import math
import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import FormParser, parse_options_header

from trtbuild import InputError
from trtbuild.core.errors import LimitError
from trtbuild.core.files import MIB
from trtbuild_api.http.context import RequestContext
from trtbuild_api.http.routes.common import FILE
from trtbuild_api.service.inference.images import ImageFile
from trtbuild_api.service.inference.oip import MOST_JSON_BYTES
from trtbuild_api.service.problems import MalformedError
from trtbuild_api.service.settings import Limits

_HOW_TO_SEND = "With curl, write -F image=@photo.jpg, or --data-binary @photo.jpg."
_JSON_SHAPE = 'JSON must be {"image": "BASE64"} or {"image": ["BASE64", ...]}, with settings in the query.'
_SMALL_BYTES = 256 * 1024  # taking this much apart takes less than handing it to a thread
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def _exactly_one_field(schema: dict[str, Any]) -> None:
    """The same as `required`, which a comparison with an earlier document reads as a new demand on old clients."""
    schema["minProperties"] = len(schema.pop("required"))


class Base64Images(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra=_exactly_one_field)

    image: str | list[str] = Field(description="An image file in base64, or as a data URL. Or several.")


IMAGES_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["image"],
                "properties": {"image": {"type": "array", "items": FILE}},
            }
        },
        "application/octet-stream": {"schema": FILE},
        "application/json": {"schema": Base64Images.model_json_schema()},
    },
}


async def read_images(context: RequestContext) -> list[ImageFile]:
    body, content_type = await context.body(), context.headers.get(b"content-type", b"")
    start = body[:68].decode("utf-8-sig", "replace").lstrip()
    if not (_is_multipart(content_type) or start.startswith(("{", "["))):
        return [ImageFile(body, "The request body")]
    read = functools.partial(_images_in, body, content_type, context.service.settings)
    if len(body) <= _SMALL_BYTES:
        return read()
    context.admission.hold(2 * len(body))
    return await context.service.threads.run(read, is_long=len(body) > 16 * _SMALL_BYTES)


def _images_in(body: bytes, content_type: bytes, limits: Limits) -> list[ImageFile]:
    images = (
        _from_form(body, content_type, limits) if _is_multipart(content_type) else _from_json(body, limits)
    )
    if not images:
        raise InputError(f"The request has no image. {_HOW_TO_SEND}")
    limits.check("max_images", len(images), "The request has {} images")
    return images


def _is_multipart(content_type: bytes) -> bool:
    return content_type[:10].lower() == b"multipart/"


def _from_form(body: bytes, content_type: bytes, limits: Limits) -> list[ImageFile]:
    """Not by Starlette, whose parser runs on the event loop, and on threads that the store's routes share."""
    images: list[ImageFile] = []
    ended: list[bool] = []

    def check_field(part: Any) -> None:
        if part.field_name != b"image":
            raise InputError(
                f"{_text(part.field_name)!r} is not a field here: images go in `image`, and settings in the query."
            )

    def on_text(part: Any) -> None:
        check_field(part)
        raise InputError(f"image must be an uploaded file, not text. {_HOW_TO_SEND}")

    def on_file(part: Any) -> None:
        check_field(part)
        limits.check("max_images", len(images) + 1, "The request has at least {} images")
        images.append(
            ImageFile(part.file_object.getvalue(), f"Image {len(images)} ({_text(part.file_name)})")
        )

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    in_memory: Any = {"MAX_MEMORY_FILE_SIZE": math.inf}
    try:
        parser = FormParser(
            "multipart/form-data", on_text, on_file, lambda: ended.append(True), boundary, config=in_memory
        )
        try:
            for start in range(0, len(body), MIB):
                parser.write(body[start : start + MIB])
        finally:
            parser.parser = None  # a cycle, which would keep the images until a collection
    except FormParserError as error:
        raise MalformedError(f"The multipart body is malformed: {str(error)[:200]}.") from None
    if body and not ended:
        raise MalformedError("The multipart body is cut short: it lacks its last boundary.")
    return images


def _text(name: bytes | None) -> str:
    """Escaped, so that it cannot start a line in a client's output."""
    return repr((name or b"").decode(errors="replace")[:80])[1:-1]


def _from_json(body: bytes, limits: Limits) -> list[ImageFile]:
    if len(body) > MOST_JSON_BYTES:
        raise LimitError(f"The request has over {MOST_JSON_BYTES // MIB} MiB of JSON. {_HOW_TO_SEND}")
    # So many values, such as pixels as numbers, are costly to parse.
    if body.count(b",") > 2 * limits.max_images + 1000:
        raise InputError(_JSON_SHAPE)
    try:
        given = Base64Images.model_validate_json(body.decode("utf-8-sig")).image
    except (ValidationError, UnicodeDecodeError):
        raise InputError(_JSON_SHAPE) from None
    texts = [given] if isinstance(given, str) else given
    return [_from_base64(text, f"Image {index}") for index, text in enumerate(texts)]


def _from_base64(text: str, label: str) -> ImageFile:
    prefix = _DATA_URL.match(text)
    try:  # the `base64` command breaks lines
        letters = text[prefix.end() if prefix else 0 :].encode("ascii").translate(None, b" \r\n")
        return ImageFile(base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True), label)
    except ValueError:
        raise InputError(f"{label} is not base64. Send the file's content: no URL or path is read.") from None
