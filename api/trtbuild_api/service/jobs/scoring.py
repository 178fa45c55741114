"""Score an engine on an uploaded dataset, alone or against another, in a job's child process."""

import itertools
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
from trtbuild.evaluation.gate import Verdict, judge_reports
from trtbuild.evaluation.run import evaluate, shared_conf
from trtbuild.evaluation.scoring import Report
from trtbuild_api.output import describe_device, one_line
from trtbuild_api.service.jobs.dataset import find_data, reading_only, unpack, within
from trtbuild_api.service.jobs.folder import JobFolder
from trtbuild_api.service.schemas import ClassChange, Comparison, EvaluationOptions, Score

_PROGRESS_STEPS = 50
_log = logging.getLogger("trtbuild.progress")


def score_upload(job: JobFolder, order: Mapping[str, Any]) -> Score:
    """`order` has the user's `options`, the `device`, the `engine`'s folder, and any to score it `against`."""
    (upload,), options = job.uploads("dataset"), EvaluationOptions(**order["options"])
    # The readers look a little above a dataset for its class names, and must find empty folders there.
    folder = job.dataset / "a" / "b" / upload.name
    bundles = [Path(order[key]) for key in ("engine", "against") if key in order]
    manifests = list(map(read_manifest, bundles))
    conf = shared_conf(manifests[0], manifests[-1])
    about: dict[str, Any] = {}

    def tidied(text: str) -> str:
        text = text.replace(f"{folder.parent}/", "")
        for bundle in bundles:
            text = text.replace(str(bundle), "BUNDLE")
        for flag in ("split", "images", "strict"):
            text = text.replace(f"--{flag}", f"the field `{flag}`")
        return text.replace(f"{job.path}/", "")

    def report_on(turn: int, bundle: Path) -> Report:
        @contextmanager
        def start(opened: trtbuild.Bundle, _: str) -> Iterator[Any]:
            confinement.close()  # the labels are read, and `track` checks the images' paths
            with trtbuild.load(opened, order["device"]) as model:
                ran_on = describe_device(model.device, model.manifest)
                if not turn:
                    about.update(device=model.device, ran_on=ran_on, padding=model.manifest.padding)
                _log.info("Running %son %s", f"{options.against} " if turn else "", ran_on)
                yield lambda images, **thresholds: model.predict(images, size=options.size, **thresholds)

        def track(examples: Sequence[Any]) -> Iterator[Any]:
            for example in examples:
                within(folder, example.image)
            count = len(examples)
            for done, example in enumerate(examples, 1):
                yield example
                if done * _PROGRESS_STEPS // count > (done - 1) * _PROGRESS_STEPS // count:
                    fraction = (turn + done / count) / len(bundles)
                    _log.info("%d of %d images", done, count, extra={"fraction": fraction})

        warnings: list[str] = []
        has_boxes = task_for(manifests[turn]).has_boxes
        with ExitStack() as confinement:
            confinement.enter_context(reading_only(job.dataset, bundle))
            report = evaluate(
                bundle,
                within(folder, options.data) if options.data else find_data(folder, options.split, has_boxes),
                start,
                split=options.split,
                images=within(folder, options.images) if options.images else None,
                strict=options.strict,
                comparing="against" in order,
                thresholds={"conf": conf},
                warn=warnings.append,
                track=track,
            )
        report.notes[:0] = warnings
        return report

    _log.info("Unpacking %s", upload.name)
    try:
        unpack(upload, folder)
        os.chdir(folder)  # the readers look in the working folder too
        report, *baselines = itertools.starmap(report_on, enumerate(bundles))
    except InputError as error:
        raise type(error)(tidied(str(error))) from error
    if conf:
        report.notes.append(f"Both engines are scored at conf={conf:g}, since one of them can go no lower.")
    for other in baselines:
        for own, theirs in ((report.notes, other.notes), (report.skipped, other.skipped)):
            known = set(own)
            own += [f"For {options.against}: {remark}" for remark in theirs if remark not in known]
    notes, skipped = ([one_line(tidied(x)) for x in texts] for texts in (report.notes, report.skipped))
    for remark in notes + skipped:
        logging.getLogger("trtbuild.evaluation").warning("%s", remark)
    verdict = judge_reports(report, baselines[0] if baselines else None)
    return Score(
        metric=f"{verdict.metric}.{verdict.figure}",
        value=verdict.score,
        metrics=report.metrics(),
        images=report.images,
        notes=notes,
        skipped=skipped,
        comparison=_comparison(verdict),
        served_comparison=_comparison(verdict.served),
        **about,
    )


def _comparison(verdict: Verdict | None) -> Comparison | None:
    if verdict is None or verdict.baseline is None:
        return None
    classes = [
        ClassChange(name=x.name, value=x.score, baseline=x.baseline, change=x.score - x.baseline)
        for x in verdict.classes
    ]
    classes.sort(key=lambda x: x.change)
    return Comparison(baseline=verdict.baseline, change=verdict.score - verdict.baseline, classes=classes)
