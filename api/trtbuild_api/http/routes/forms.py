"""What a client sends to start a job: files and options, and for a build a name and tags."""

import json
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from fastapi import Request
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import UploadFile

from trtbuild import BuildOptions, InputError
from trtbuild.core.aliases import in_place_of
from trtbuild_api.http.context import BODY_LIMIT, UPLOAD_LIMIT
from trtbuild_api.http.routes.common import FILE
from trtbuild_api.http.routes.spool import spooled_form
from trtbuild_api.service.ids import check_name, check_tags
from trtbuild_api.service.schemas import EvaluationOptions
from trtbuild_api.service.store.builds import About

FILE_FIELDS = {
    "model": FILE
    | {"description": "A checkpoint, a state dict, graph JSON, TensorFlow, ONNX, or a bundle's zip."},
    "weights": FILE | {"description": "The tensors for graph JSON."},
    "calibration": {
        "type": "array",
        "items": FILE,
        "description": "Images, or .npy or .npz tensors, to verify on and to calibrate INT8 and FP8. Or a zip.",
    },
}
_NAME = {
    "name": {"type": "string", "description": "Points at this build once it succeeds."},
    "force": {"type": "boolean", "description": "Override the name's protection and its gate."},
    "expected_build_id": {
        "type": "string",
        "description": "Move the name only from this build. `none` expects a new name.",
    },
    "tags": {"type": "string", "description": "Your own labels for the build, split by commas."},
}
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_MOST_JSON_BYTES, _MOST_TARGETS = 1 << 20, 16


class BuildRequest(NamedTuple):
    """The arguments of `Intake.submit`."""

    uploads: dict[str, list[UploadFile]]
    variants: list[BuildOptions]
    """The options, once for each target."""
    name: str | None
    about: About


def _as_text(properties: dict[str, Any]) -> dict[str, Any]:
    """A form holds text, and leaves out what is not set."""
    texts = {}
    for name, schema in properties.items():
        kind = schema.get("anyOf", [{}])[0]
        texts[name] = {k: v for k, v in schema.items() if v is not None and k != "anyOf"} | (
            {"type": "string"} if kind.get("type") in ("array", "object") else kind
        )
    return texts


_DATASET_FORM = {
    "type": "object",
    "required": ["dataset"],
    "properties": {"dataset": FILE | {"description": "A zip of any dataset that `trtbuild eval` reads."}}
    | _as_text(EvaluationOptions.model_json_schema()["properties"]),
}
DATASET_BODY = {
    BODY_LIMIT: UPLOAD_LIMIT,
    "requestBody": {"required": True, "content": {_FORMS[0]: {"schema": _DATASET_FORM}}},
}


def request_body(file_fields: Iterable[str]) -> dict[str, Any]:
    """For OpenAPI. With no file to send, JSON does too."""
    options = BuildOptions.model_json_schema()["properties"]
    options["target"]["description"] += " Several, split by commas, give one engine each."
    options["names"]["description"] = "Class names, split by commas or lines. Default: the checkpoint's."
    files = {name: FILE_FIELDS[name] for name in file_fields}
    form: dict[str, Any] = {"type": "object", "properties": files | _NAME | _as_text(options)}
    content = {_FORMS[0]: {"schema": form}}
    if "model" in files:
        form["required"] = ["model"]
    else:
        content["application/json"] = {"schema": {"type": "object", "properties": _NAME | options}}
    return {BODY_LIMIT: UPLOAD_LIMIT, "requestBody": {"required": "model" in files, "content": content}}


@asynccontextmanager
async def read_build_request(request: Request, file_fields: Sequence[str]) -> AsyncIterator[BuildRequest]:
    if "model" in file_fields or request.headers.get("content-type", "").lower().startswith(_FORMS):
        async with spooled_form(request) as form:
            yield _build_request(form.multi_items(), file_fields)
    else:
        yield _build_request((await _json_object(request)).items(), file_fields)


@asynccontextmanager
async def read_dataset(request: Request) -> AsyncIterator[tuple[UploadFile, EvaluationOptions]]:
    async with spooled_form(request) as form:
        uploads, fields = _sorted(form.multi_items(), ["dataset"])
        if len(uploads["dataset"]) != 1:
            raise InputError(
                "Send one zip in the multipart field `dataset`. With curl, write -F dataset=@val.zip."
            )
        try:
            options = EvaluationOptions.model_validate(fields)
        except ValidationError as error:
            faults = (
                f"{str(fault['loc'][0])[:80]!r}: {fault['msg']}." for fault in error.errors() if fault["loc"]
            )
            known = f"The fields are dataset, {', '.join(EvaluationOptions.model_fields)}."
            ours = EvaluationOptions.model_fields
            advice = filter(None, (in_place_of(name, ours) for name in fields if name not in ours))
            raise InputError(" ".join([*faults, *advice, known])) from None
        yield uploads["dataset"][0], options


async def _json_object(request: Request) -> dict[str, Any]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_JSON_BYTES:
            raise InputError("The options are over 1 MiB of JSON. Send images as multipart files.")
    try:
        fields = json.loads(body or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is neither a form nor JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InputError('The JSON must be an object of options, such as {"size": 320}.')
    return fields


def _sorted(
    items: Iterable[tuple[str, Any]], file_fields: Sequence[str]
) -> tuple[dict[str, list[UploadFile]], dict[str, Any]]:
    """Files and other fields. An empty field counts as left out, which is how a browser sends one."""
    uploads: dict[str, list[UploadFile]] = {field: [] for field in file_fields}
    fields: dict[str, Any] = {}
    for field, value in items:
        if value in ("", None) or (isinstance(value, UploadFile) and not value.filename and not value.size):
            continue
        if field in uploads and isinstance(value, UploadFile):
            uploads[field].append(value)
        elif field in uploads:
            raise InputError(
                f"{field} must be an uploaded file, not text. With curl, write -F {field}=@FILE."
            )
        elif isinstance(value, UploadFile):
            raise InputError(f"{field[:80]!r} is not a file field. Files go in {', '.join(file_fields)}.")
        elif field in ("target", "tags"):
            fields.setdefault(field, []).extend(value if isinstance(value, list) else str(value).split(","))
        elif field not in fields:
            fields[field] = value
        elif fields[field] != value:
            raise InputError(f"{field[:80]!r} is given twice, with different values.")
    return uploads, fields


def _build_request(items: Iterable[tuple[str, Any]], file_fields: Sequence[str]) -> BuildRequest:
    uploads, fields = _sorted(items, file_fields)
    targets, tags = fields.pop("target", []), check_tags(fields.pop("tags", []))
    try:
        force = TypeAdapter(bool).validate_python(fields.pop("force", False))
    except ValidationError:
        raise InputError("force must be true or false.") from None
    if "model" in uploads and len(uploads["model"]) != 1:
        raise InputError("Send one file in the multipart field `model`. With curl, write -F model=@best.pt.")
    if len(uploads.get("weights", ())) > 1:
        raise InputError("Send at most one file in `weights`.")
    name = check_name(str(fields.pop("name"))) if "name" in fields else None
    expected = str(fields.pop("expected_build_id")) if "expected_build_id" in fields else None
    if expected and not name:
        raise InputError("expected_build_id says where a name must be. Give the `name` too.")
    distinct: list[str | None] = list(dict.fromkeys(str(target).strip() for target in targets))
    if len(distinct) > _MOST_TARGETS:
        raise InputError(f"A build can have up to {_MOST_TARGETS} targets, not {len(distinct)}.")
    # Options may lean on a bundle's. The check of the upload refuses those that have nothing to lean on.
    variants = [
        BuildOptions.parse(fields | {"target": target}, partial=True) for target in distinct or [None]
    ]
    return BuildRequest(uploads, variants, name, About(tags, force, replaces=expected))
