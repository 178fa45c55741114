"""Adds a bundle to a model repository. Nothing that is there already is replaced."""

import re
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from trtbuild.builder.exports.common import Exported, caveats, rebuild_advice, unloadable
from trtbuild.builder.exports.triton.config import (
    CONFIG,
    LABELS,
    config_text,
    labels_file,
    plan_entry,
    plan_name,
    sections,
)
from trtbuild.core.bundle.files import Bundle, source_name
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import InputError
from trtbuild.core.files import read_bytes, write_file, write_folder
from trtbuild_plugins.ops import OPERATORS

_ANOTHER_NAME = "Export it as another model with --name."
Exports = dict[Path, Manifest]
"""Each plan that a model holds, and the manifest beside it."""


def export_to_triton(path: Path, repository: Path, name: str, version: int | None) -> Exported:
    """With no `version`, the next one."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", name, re.ASCII):
        raise InputError(
            f"{name[:140]!r} cannot name a model. Give --name up to 128 letters, digits, dots, dashes and "
            "underscores, starting with a letter or a digit."
        )
    bundle = Bundle.open(path)
    _check_loadable(bundle.manifest, path)
    config, model = config_text(bundle.manifest), repository / name
    if repository.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{repository} is inside the bundle. Choose another folder for the repository.")
    try:
        model.mkdir(parents=True, exist_ok=True)
        with FileLock(repository / ".trtbuild.lock"):
            return _add(bundle, config, model, version)
    except OSError as error:
        raise InputError(f"Cannot write {model}: {error.strerror}.") from error


def _check_loadable(manifest: Manifest, path: Path) -> None:
    cause = unloadable(manifest, "Triton")
    if not cause and (ours := [name for name in manifest.plugins if name in OPERATORS]):
        cause = f"This plan needs Python plugins ({', '.join(ours)}), which Triton cannot load"
    if cause:
        raise InputError(f"{cause}. {rebuild_advice(manifest, path, 'Triton')}")


def _add(bundle: Bundle, config: str, model: Path, version: int | None) -> Exported:
    manifest, (target,) = bundle.manifest, bundle.manifest.targets
    versions = [int(path.name) for path in model.iterdir() if re.fullmatch(r"[1-9][0-9]*", path.name)]
    latest = max(versions, default=0)
    version = version or latest + 1
    plan, earlier = model / str(version) / plan_name(target), _exports(model)
    if not earlier and (versions or (model / CONFIG).exists() or (model / LABELS).exists()):
        raise InputError(f"{model} holds a model with no exported plan to compare with. {_ANOTHER_NAME}")
    _check_fits(manifest, plan, earlier)

    targets = sorted({target, *(old.targets[0] for old in earlier.values())})
    if earlier:  # Triton may be polling, so the config must know of the plan before it appears
        _describe(model, manifest, config, targets)
    files = {
        plan.with_suffix(".json").name: manifest.model_dump_json(indent=2).encode(),
        plan.name: bundle.plan,
    }
    if plan.parent.exists():
        for name, content in files.items():
            write_file(plan.with_name(name), content)
    else:
        write_folder(plan.parent, files)
    if not earlier:  # last, so that an export that is cut short leaves no config without a plan
        _describe(model, manifest, config, targets)

    notes = list(caveats(manifest, "Triton"))
    if manifest.plan_is_head:
        notes.append(
            "With nms=kernel, Triton gives the head's raw tensors, and does not batch. nms=auto gives detections."
        )
    if lacking := [other for other in targets if not plan.with_name(plan_name(other)).exists()]:
        notes.append(
            f"Version {version} has no plan for {', '.join(lacking)}. Add one with --version {version}."
        )
    if version < latest:
        notes.append(
            f"Triton serves only the highest version, {latest}, unless version_policy says otherwise."
        )
    return Exported(plan, notes)


def _exports(model: Path) -> Exports:
    exports = {}
    for path in sorted(model.glob("[1-9]*/model.sm*.json")):
        try:
            exports[path.with_suffix(".plan")] = Manifest.model_validate_json(read_bytes(path))
        except ValidationError:
            raise InputError(f"{path} is damaged. Restore it or remove it.") from None
    return exports


def _check_fits(manifest: Manifest, plan: Path, earlier: Exports) -> None:
    if plan.exists():
        raise InputError(f"{plan} exists. Leave out --version to add a new version.")
    wanted = sections(manifest)
    for other, old in earlier.items():
        if changed := [what for what, text in sections(old).items() if text != wanted[what]]:
            raise InputError(
                f"This bundle differs from {other} in its {' and '.join(changed)}, and a model's versions "
                f"share one {CONFIG}. {_ANOTHER_NAME}"
            )
        same_weights = old.files[source_name(old)] == manifest.files[source_name(manifest)]
        if other.parent == plan.parent and not same_weights:
            raise InputError(f"{other} has other weights. Leave out --version to add a new version.")


def _describe(model: Path, manifest: Manifest, config: str, targets: list[str]) -> None:
    """A config that is there may have been edited, so it only ever gains lines."""
    if manifest.names and not (model / LABELS).exists():
        write_file(model / LABELS, labels_file(manifest))
    path = (model / CONFIG).resolve()
    content = read_bytes(path) if path.exists() else config.encode()
    settings = re.sub(rb"(?m)^\s*#.*", b"", content)
    if missing := [plan_entry(target) for target in targets if plan_name(target).encode() not in settings]:
        write_file(path, content.removesuffix(b"\n") + b"\n" + "".join(missing).encode())
