"""`trtbuild bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from trtbuild import Bundle
from trtbuild_api.cli.flags import AsJson, BundlePath, Device
from trtbuild_api.output import describe_device, say


def bench(
    bundle: BundlePath,
    batch: Annotated[int, typer.Option(min=1, help="Images in each run.")] = 1,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each stage.")] = 50,
    image: Annotated[Path | None, typer.Option(help="The image to use. Default: 640x480 noise.")] = None,
    as_json: AsJson = False,
    device: Device = "auto",
) -> None:
    """Measure how fast a bundle runs.

    It times the bare engine on a GPU, `infer` on host tensors, and `predict` on decoded images.
    """
    from trtbuild.timing import time_stages

    opened = Bundle.open(bundle)
    manifest = opened.manifest
    device, stages = time_stages(opened, device, batch, runs, image)
    if as_json:
        print(json.dumps({"device": device, "batch": batch, "runs": runs, "stages": stages}))
        return
    runner = describe_device(device, manifest)
    say(f"{runner}, batch {batch}, {runs} runs")
    for stage, figures in stages.items():
        say("{:<8} median {:8.3f} ms   p99 {:8.3f} ms   {:8.1f} a second".format(stage, *figures.values()))
