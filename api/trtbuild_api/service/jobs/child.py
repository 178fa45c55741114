"""The child process: `python -m trtbuild_api.service.jobs.child ACTION FOLDER UPLOADS`.

Uploads are parsed, and TensorRT builds, only here, so that a crash takes nothing else with it.
"""

import gc
import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

import trtbuild
from trtbuild import TrtbuildError, facade
from trtbuild_api.service.jobs.dataset import check_archive
from trtbuild_api.service.jobs.folder import JobFolder
from trtbuild_api.service.settings import Limits


class _EventWriter(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps({"message": record.getMessage(), "fraction": getattr(record, "fraction", None)})


def _exit_with_parent() -> None:
    """The server holds our standard input open for as long as it lives."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _report_to(job: JobFolder) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    events = _EventWriter(job.events)
    for name in ("trtbuild.build", "trtbuild.progress"):
        logging.getLogger(name).addHandler(events)


def _on_model(action: str, job: JobFolder, options: dict[str, Any]) -> None:
    (model,), calibration = job.uploads("model"), job.uploads("calibration") or None
    weights = next(iter(job.uploads("weights")), None)
    if action == "check":
        # The parent's environment is ours too.
        facade.check_build(Limits(), model, weights, calibration, options)
    else:
        _report_to(job)
        trtbuild.build(model, weights=weights, calibration=calibration, **options).save(job.bundle)


def _on_dataset(action: str, job: JobFolder, order: dict[str, Any]) -> None:
    if action == "check":
        check_archive(job.uploads("dataset")[0], Limits())
    else:
        from trtbuild_api.service.jobs.scoring import score_upload

        _report_to(job)
        job.score.write_text(score_upload(job, order).model_dump_json())


def main(action: str, job: JobFolder) -> int:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if not (job.uploads("model") or job.uploads("dataset")):
        sys.exit("The build's uploads are gone from the store.")
    try:
        (_on_model if job.uploads("model") else _on_dataset)(
            action, job, json.loads(job.options.read_bytes())
        )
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
    status = main(sys.argv[1], JobFolder(*map(Path, sys.argv[2:])))
    gc.freeze()
    sys.exit(status)
