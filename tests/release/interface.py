"""The public interface as a set of one-line facts, found without naming any internal module.

A later commit may add facts, but lose none. A fact with `REQUIRES` is the reverse: it may go, but a function,
command or route that was released may not gain one.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer.main
from pydantic_settings import BaseSettings

import trtbuild
import trtbuild_api
import trtbuild_client
import trtbuild_plugins
from trtbuild_api.cli import app

REQUIRES = " requires "
METHODS = {
    "Bundle": "__init__ files open save",
    "Model": "__enter__ __exit__ close infer predict stream",
    "Result": "__init__ __len__ crops draw filter from_dict to_coco to_dict to_supervision to_yolo",
}
PACKAGES = (trtbuild, trtbuild_client, trtbuild_plugins)


def describe(openapi):
    """Each fact is `subject: statement`."""
    parts = [_python(), _options(), _command("trtbuild", typer.main.get_command(app)), _variables()]
    return {fact for part in (*parts, _routes(openapi)) for fact in part}


def breaks(released, present):
    """How `present` would break a program written against `released`."""
    subjects = {fact.partition(": ")[0] for fact in released}
    lost = [f"lost {fact}" for fact in released - present if REQUIRES not in fact]
    demands = [fact for fact in present - released if REQUIRES in fact]
    return sorted(lost + [f"new {fact}" for fact in demands if fact.partition(": ")[0] in subjects])


def _python():
    for package in PACKAGES:
        for name in package.__all__:
            under_test, value = f"{package.__name__}.{name}", getattr(package, name)
            yield f"{under_test}: exists"
            if inspect.isfunction(value):
                yield from _signature(under_test, value)
            elif inspect.isclass(value) and issubclass(value, Exception):
                bases = [b.__name__ for b in value.__mro__[1:] if b.__module__ == "builtins" or _is_public(b)]
                yield from (f"{under_test}: is a {base}" for base in bases)
            elif package is trtbuild_client:
                yield from _members(under_test, value)
    for owner, names in METHODS.items():
        for name in names.split():
            yield from _signature(f"trtbuild.{owner}.{name}", getattr(getattr(trtbuild, owner), name))
    for kind in (trtbuild.Bundle, trtbuild.Result):
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        for name in {*dir(kind), *fields}:
            if not name.startswith("_"):
                yield f"trtbuild.{kind.__name__}: has {name}"


def _is_public(kind):
    return any(kind.__name__ in package.__all__ for package in PACKAGES)


def _members(under_test, kind):
    """Those that the client defines, and not those that pydantic lends it."""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("trtbuild_client")):
        for name in {*vars(base), *inspect.get_annotations(base)}:
            if name.startswith(("_", "model_")) and not (name == "__init__" and "Client" in kind.__name__):
                continue
            yield f"{under_test}: has {name}"
            if inspect.isfunction(member := getattr(kind, name, None)):
                yield from _signature(f"{under_test}.{name}", member)


def _signature(under_test, function):
    yield f"{under_test}: exists"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        name = parameter.name
        if name.startswith("_") or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{under_test}: takes any keyword"
            continue
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{under_test}: takes {name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{under_test}: takes {name} at position {position}"
        if parameter.default is parameter.empty:
            yield f"{under_test}:{REQUIRES}{name}"
        else:
            yield f"{under_test}: {name} defaults to {parameter.default!r}"


def _options():
    defaults, schema = trtbuild.BuildOptions(), trtbuild.BuildOptions.model_json_schema()
    for name, field in schema["properties"].items():
        yield f"option {name}: defaults to {getattr(defaults, name)!r}"
        for variant in _variants(field, schema):
            yield from (f"option {name}: may be {choice!r}" for choice in variant.get("enum", ()))


def _command(under_test, command):
    yield f"{under_test}: exists"
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        flags = [*parameter.opts, *parameter.secondary_opts]
        for name in [f"argument {arguments.index(parameter)}"] if is_argument else flags:
            yield f"{under_test}: takes {name}{' with no value' if getattr(parameter, 'is_flag', False) else ''}"
            if parameter.multiple or parameter.nargs == -1:
                yield f"{under_test}: takes {name} many times"
            if parameter.required:
                yield f"{under_test}:{REQUIRES}{name}"
            elif parameter.default is not None:
                yield f"{under_test}: {name} defaults to {parameter.default!r}"
            if parameter.envvar:
                yield f"{under_test}: {name} comes from {parameter.envvar}"
    for name, child in getattr(command, "commands", {}).items():
        yield from _command(f"{under_test} {name}", child)


def _variables():
    """Those that the source names in a string of their own, and the fields of any settings class."""
    for package in (trtbuild, trtbuild_api, trtbuild_plugins):
        root = Path(package.__file__).parent
        for path in root.rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            yield from (f"{name}: exists" for name in re.findall(r'"(TRTBUILD_[A-Z0-9_]+)"', source))
            if "Settings" in source and "pydantic" in source:
                parts = path.relative_to(root.parent).with_suffix("").parts
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    yield from _settings(BaseSettings)


def _settings(kind):
    if kind.model_config["env_prefix"] == "TRTBUILD_":
        for name, field in kind.model_fields.items():
            yield f"TRTBUILD_{name.upper()}: exists"
            if field.default_factory is None:
                yield f"TRTBUILD_{name.upper()}: defaults to {field.default!r}"
    for child in kind.__subclasses__():
        yield from _settings(child)


def _routes(openapi):
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            under_test = f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            yield f"{under_test}: exists"
            yield from (f"{under_test}:{statement}" for statement in _operation(operation, openapi))


def _operation(operation, openapi):
    for parameter in operation.get("parameters", ()):
        if parameter["in"] != "path":
            name = f"{parameter['in']} {parameter['name']}"
            yield f" takes {name}"
            if parameter.get("required"):
                yield f"{REQUIRES}{name}"
            elif "default" in parameter["schema"]:
                yield f" {name} defaults to {parameter['schema']['default']!r}"
    for media, body in operation.get("requestBody", {}).get("content", {}).items():
        yield f" takes {media}"
        for variant in _variants(body.get("schema", {}), openapi):
            yield from (f" takes {media} with {name}" for name in variant.get("properties", ()))
            yield from (f"{REQUIRES}{name} in {media}" for name in variant.get("required", ()))
    for status, response in operation["responses"].items():
        if status.startswith("2"):
            yield f" answers {status}"
            yield from (f" answers {status} with the header {name}" for name in response.get("headers", ()))
            for media, body in response.get("content", {}).items():
                yield f" answers {status} as {media}"
                yield from (f" answers {status} with {x}" for x in _fields(body.get("schema", {}), openapi))


def _fields(schema, document, path=""):
    """Each field's path and type. A manifest's own fields are held by the recorded manifests."""
    for variant in _variants(schema, document):
        if path and variant.get("type", "null") != "null":
            yield f"{path} ({variant['type']})"
        if path.endswith(".manifest") or path.count(".") > 6:  # the second ends a schema that holds itself
            continue
        for name, field in variant.get("properties", {}).items():
            yield from _fields(field, document, f"{path}.{name}")
        if "items" in variant:
            yield from _fields(variant["items"], document, f"{path}[]")


def _variants(schema, document):
    if "$ref" in schema:
        target = document
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return _variants(target, document)
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in schema.get(key, ())]
    return [schema, *(variant for choice in choices for variant in _variants(choice, document))]
