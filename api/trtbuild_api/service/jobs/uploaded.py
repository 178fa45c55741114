"""Decide whether an uploaded bundle can be stored as it is. This runs its plan, so it is for a job's child process."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import trtbuild
from trtbuild import BuildOptions, Bundle, InputError, TrtbuildError
from trtbuild.core.bundle.files import read_manifest
from trtbuild.runtime.device.gpu import select_gpus
from trtbuild_api.service.targets import serves

_log = logging.getLogger("trtbuild.build")


def usable_bundle(
    upload: Path, options: Mapping[str, Any], given: Sequence[str], device: str, task: str, classes: int
) -> Bundle | None:
    """The bundle, if it is whole, it has the `given` options, and it loads. Otherwise the log says why not.

    `task` and `classes` are those of the model inside. No hash covers the manifest, which must agree with them.
    """
    try:
        bundle = Bundle.open(upload)
        manifest, asked = bundle.manifest, BuildOptions.parse(options, partial=True)
        if missing := sorted(read_manifest(upload).files.keys() - manifest.files.keys()):
            raise InputError(f"It lacks {', '.join(missing)}.")
        if (manifest.task, len(manifest.names)) != (task, classes) or not manifest.targets:
            raise InputError("The task, names or targets in its manifest do not fit the model.")
        target = "portable" if manifest.targets[1:] else manifest.targets[0]
        built = dict(manifest.options) | {"flavor": manifest.flavor, "target": target}
        if changed := [name for name in given if getattr(asked, name) != built[name]]:
            raise InputError(f"The request changes {', '.join(changed)}.")
        if not serves(asked.target, manifest.targets):
            raise InputError(f"It was built for {target}, not for {asked.target}.")
        usable = manifest.targets if asked.target == "portable" else [asked.target]
        if not (gpus := [gpu for gpu in select_gpus(device) if gpu.target in usable]):
            raise InputError("There is no GPU here to load its plan.")
        trtbuild.load(bundle, f"cuda:{gpus[0].index}").close()
    except TrtbuildError as error:
        _log.info("Rebuilding the bundle. %s", str(error).replace(str(upload), upload.name))
        return None
    _log.info("Taking the bundle as it is: its plan loads on %s", gpus[0].target)
    return bundle
