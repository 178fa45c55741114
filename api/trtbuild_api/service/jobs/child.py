"""A job's child process: `python -m trtbuild_api.service.jobs.child FOLDER UPLOADS`.

Uploads are parsed, and TensorRT builds, only here, so that a crash takes nothing else with it. The process checks the
uploads, says so, and waits for a line on its standard input before it does the job.
"""

import gc
import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from trtbuild import TrtbuildError
from trtbuild.runtime.tensorrt.flavors import each_warning_once
from trtbuild_api.service.jobs.dataset import check_archive
from trtbuild_api.service.jobs.folder import AS_UPLOADED, EXPORT, UNCHECKED, JobFolder
from trtbuild_api.service.settings import Limits

_may_go_on = threading.Event()


class _EventWriter(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps({"message": record.getMessage(), "fraction": getattr(record, "fraction", None)})


def _listen_to_parent() -> None:
    """The server holds our standard input open for as long as it lives."""
    while os.read(sys.stdin.fileno(), 1):
        _may_go_on.set()
    os._exit(1)


def _wait_for_turn(job: JobFolder) -> None:
    job.checked.touch()
    _may_go_on.wait()


@each_warning_once()
def _build(job: JobFolder, order: dict[str, Any]) -> None:
    from trtbuild.builder.exports import EXPORTS
    from trtbuild.builder.exports.rebuild import build_export
    from trtbuild.builder.limits import check_build
    from trtbuild.builder.stages import build_prepared, prepare

    (model,), calibration = job.uploads("model"), job.uploads("calibration") or None
    weights, options = next(iter(job.uploads("weights")), None), order["options"]
    is_unchecked, given = options.pop(UNCHECKED, False), options.pop(AS_UPLOADED, None)
    export = options.pop(EXPORT, None)
    # The parent's environment, which holds the limits, is ours too.
    prepared = check_build(Limits(), model, weights, calibration, options) if is_unchecked else None
    _wait_for_turn(job)
    prepared = prepared or prepare(model, weights, calibration, options)
    if given is not None:
        from trtbuild_api.service.jobs.uploaded import usable_bundle

        task, classes = prepared.source.task, len(prepared.source.options.names or ())
        if bundle := usable_bundle(model, options, given, order["device"], task, classes):
            bundle.save(job.bundle)
            job.as_uploaded.touch()
            return
    (build_export(prepared, EXPORTS[export]) if export else build_prepared(prepared)).save(job.bundle)


def _evaluate(job: JobFolder, order: dict[str, Any]) -> None:
    check_archive(job.uploads("dataset")[0], Limits())
    _wait_for_turn(job)
    from trtbuild_api.service.jobs.scoring import score_upload

    job.score.write_text(score_upload(job, order).model_dump_json())


def main(job: JobFolder) -> int:
    threading.Thread(target=_listen_to_parent, daemon=True).start()
    if not (job.uploads("model") or job.uploads("dataset")):
        sys.exit("The build's uploads are gone from the store.")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    events = _EventWriter(job.events)
    for name in ("trtbuild.build", "trtbuild.progress"):
        logging.getLogger(name).addHandler(events)
    try:
        (_build if job.uploads("model") else _evaluate)(job, json.loads(job.order.read_bytes()))
    except TrtbuildError as error:
        message = str(error).replace(str(job.bundle), "the bundle")
        for upload in job.uploads("*"):  # the client knows its files by name, not by our path
            message = message.replace(str(upload), upload.name)
        print(message, file=sys.stderr)
        job.failure.write_text(json.dumps({"kind": type(error).__name__, "message": message}))
        return 2
    return 0


if __name__ == "__main__":
    # Importing torch makes a million objects and no garbage. Searching them for cycles would double its time.
    gc.set_threshold(200_000)
    status = main(JobFolder(*map(Path, sys.argv[1:])))
    gc.freeze()
    sys.exit(status)
