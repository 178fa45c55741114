"""Score an engine on an uploaded dataset, in a job's child process."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import trtbuild
from trtbuild import InputError
from trtbuild.core.bundle.files import read_manifest
from trtbuild.core.tasks import task_for
from trtbuild.evaluation.gate import main_figure
from trtbuild.evaluation.run import evaluate
from trtbuild_api.output import describe_device, one_line
from trtbuild_api.service.jobs.dataset import find_data, reading_only, unpack, within
from trtbuild_api.service.jobs.folder import JobFolder
from trtbuild_api.service.schemas import EvaluationOptions, Score

_PROGRESS_STEPS = 50
_log = logging.getLogger("trtbuild.progress")


def score_upload(job: JobFolder, order: Mapping[str, Any]) -> Score:
    """`order` has the user's `options`, the `engine`'s folder and the `device`."""
    (upload,), options = job.uploads("dataset"), EvaluationOptions(**order["options"])
    # The readers look a little above a dataset for its class names, and must find empty folders there.
    folder, bundle = job.dataset / "a" / "b" / upload.name, Path(order["engine"])
    about: dict[str, Any] = {}
    notes: list[str] = []

    def tidied(text: str) -> str:
        text = text.replace(f"{folder.parent}/", "").replace(str(bundle), "BUNDLE")
        for flag in ("split", "images", "strict"):
            text = text.replace(f"--{flag}", f"the field `{flag}`")
        return text.replace(f"{job.path}/", "")

    @contextmanager
    def start(opened: trtbuild.Bundle, _: str) -> Iterator[Any]:
        confinement.close()  # the labels are read, and `track` checks the images' paths
        with trtbuild.load(opened, order["device"]) as model:
            about.update(device=model.device, ran_on=describe_device(model.device, model.manifest.options))
            about.update(padding=model.manifest.padding)
            _log.info("Running on %s", about["ran_on"])
            yield lambda images, **thresholds: model.predict(images, size=options.size, **thresholds)

    def track(examples: Sequence[Any]) -> Iterator[Any]:
        for example in examples:
            within(folder, example.image)
        for done, example in enumerate(examples, 1):
            yield example
            if done * _PROGRESS_STEPS // len(examples) > (done - 1) * _PROGRESS_STEPS // len(examples):
                _log.info("%d of %d images", done, len(examples), extra={"fraction": done / len(examples)})

    _log.info("Unpacking %s", upload.name)
    try:
        unpack(upload, folder)
        has_boxes = task_for(read_manifest(bundle)).has_boxes
        os.chdir(folder)  # the readers look in the working folder too
        with ExitStack() as confinement:
            confinement.enter_context(reading_only(job.dataset, bundle))
            report = evaluate(
                bundle,
                within(folder, options.data) if options.data else find_data(folder, options.split, has_boxes),
                start,
                split=options.split,
                images=within(folder, options.images) if options.images else None,
                strict=options.strict,
                warn=notes.append,
                track=track,
            )
    except InputError as error:
        raise type(error)(tidied(str(error))) from error
    notes, skipped = (
        [one_line(tidied(x)) for x in texts] for texts in (notes + report.notes, report.skipped)
    )
    for remark in notes + skipped:
        logging.getLogger("trtbuild.evaluation").warning("%s", remark)
    *_, (kind, figures) = (metrics := report.metrics()).items()  # the task's own comes after `box`
    figure = main_figure(figures)
    return Score(
        metric=f"{kind}.{figure}",
        value=figures[figure],
        metrics=metrics,
        images=report.images,
        notes=notes,
        skipped=skipped,
        **about,
    )
